"""Warns of keys that are set but change nothing in a run."""

import logging

from fedjax_ssp.config import Config, flatten
from fedjax_ssp.data.dataset import TOKEN_FORMS
from fedjax_ssp.features import unread_keys
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.defaults import method_defaults
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.methods import keys_read_by

_READ = {name: keys_read_by(recipe) for name, recipe in METHODS.items()}
# The built-in methods that read each key of `[method]` which not all do.
READERS = {key: [name for name in _READ if key in _READ[name]] for key in sorted(set().union(*_READ.values()))}
_SYNTHETIC_FLEET = ("distribution", "spread", "slowest_step_seconds", "download_mbps", "upload_mbps", "latency_seconds")
_log = logging.getLogger(__name__)


def warn_of_idle_keys(experiment: Experiment) -> None:
    config, reasons = experiment.config, dict[str, str]()
    if experiment.own.method is None and (name := config.method.name) in METHODS:
        reasons |= {
            f"method.{key}": f"it is for {', '.join(some)}" for key, some in READERS.items() if name not in some
        }
    reasons |= unread_keys(config)
    if config.fleet.table:
        reasons |= {f"fleet.{key}": "fleet.table describes the devices" for key in _SYNTHETIC_FLEET}
    if experiment.federation.data_names_devices:
        reasons["data.partition"] = "the data names its devices"
    elif config.data.partition != "dirichlet":
        reasons["data.alpha"] = "it is for the dirichlet partition"
    encoding = experiment.task.objective.encoding
    if not encoding.table:
        reasons["data.categories"] = "it is for a table's features"
    if not (encoding.text_column or encoding.form in TOKEN_FORMS):
        reasons |= dict.fromkeys(("data.text_column", "data.max_tokens", "data.tokenizer"), "the data is no text")
    if encoding.form not in ("text", "tokens"):
        reasons["data.max_test_windows"] = "it is for packed text"
    if encoding.form != "tokens":
        reasons["data.token_type"] = "it is for .bin files"
    if encoding.form != "images" or config.model.pretrained:
        reasons["data.image_size"] = "it is for image files, and a model that is not pretrained"
    if config.model.pretrained or config.model.name not in ("transformer", "vit"):
        reasons["model.heads"] = "it is for the transformer and the vit"
    if config.model.pretrained:
        reasons["model.name"] = "model.pretrained is the model"
    else:
        reasons["model.tuning"] = "it is for model.pretrained"
    if not config.model.pretrained or config.model.tuning == "full":
        reasons |= dict.fromkeys(("model.lora_rank", "model.lora_targets"), "it is for adapters on model.pretrained")
    given, defaults = flatten(config), flatten(Config()) | method_defaults(config, experiment.own)
    for key, reason in reasons.items():
        if given[key] != defaults[key]:
            _log.warning("%s has no effect: %s.", key, reason)
