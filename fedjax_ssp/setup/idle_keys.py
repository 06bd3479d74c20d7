"""Warns of keys that are set but change nothing in a run."""

import logging

from fedjax_ssp.config import Config, flatten
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.experiment import Experiment

_ROUNDS = ("fedavg", "fedprox", "scaffold", "fednova")
_READERS = {
    **dict.fromkeys(("extra_scale", "max_extra_steps", "judge", "judge_examples", "extra_weight"), ("nowait_ssp",)),
    **dict.fromkeys(("server_optimizer", "server_optimizer_options", "over_selection", "deadline"), _ROUNDS),
    "drift_correction": ("nowait_ssp",),
    "threshold": ("nowait_ssp", "ssp"),
    "server_momentum": ("nowait_ssp", "ssp", "asp"),
    "buffer": ("fedbuff", "ca2fl"),
    "mixing": ("fedasync",),
    "proximal": ("fedprox",),
    "fill_round": ("fednova",),
}
_SYNTHETIC_FLEET = ("distribution", "spread", "slowest_step_seconds", "download_mbps", "upload_mbps", "latency_seconds")
_log = logging.getLogger(__name__)


def warn_of_idle_keys(experiment: Experiment) -> None:
    config, reasons = experiment.config, dict[str, str]()
    if experiment.own.method is None and (name := config.method.name) in METHODS:
        reasons |= {
            f"method.{key}": f"it is for {', '.join(some)}" for key, some in _READERS.items() if name not in some
        }
    if config.fleet.table:
        reasons |= {f"fleet.{key}": "fleet.table describes the devices" for key in _SYNTHETIC_FLEET}
    if experiment.federation.data_names_devices:
        reasons["data.partition"] = "the data names its devices"
    elif config.data.partition != "dirichlet":
        reasons["data.alpha"] = "it is for the dirichlet partition"
    encoding = experiment.task.objective.encoding
    if not encoding.table:
        reasons["data.categories"] = "it is for a table's features"
    if not encoding.text_column:
        reasons["data.text_column"] = "it is for tables"
        reasons["data.max_tokens"] = "it is for data.text_column"
    if config.model.pretrained:
        reasons["model.name"] = "model.pretrained is the model"
    else:
        reasons["model.lora_rank"] = "it is for model.pretrained"
    given, defaults = flatten(config), flatten(Config())
    for key, reason in reasons.items():
        if given[key] != defaults[key]:
            _log.warning("%s has no effect: %s.", key, reason)
