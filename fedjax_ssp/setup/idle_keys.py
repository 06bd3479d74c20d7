"""Refuses idle keys: those that were given another value than their default, and that a command would not obey.

`refusals.py` has the one check. Each command gives it the keys that it would not obey, with the reasons. This file has
the reasons for training. `docs/reference/idle-keys.md` lists the keys that a command ignores for the sake of another.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from fedjax_ssp.config import SYNTHETIC_FLEET, Config, given_keys, load_config
from fedjax_ssp.methods import METHODS
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.fitting import Earlier
from fedjax_ssp.setup.idle_data_keys import Reasons, because
from fedjax_ssp.setup.idle_transform_keys import idle_transform_keys
from fedjax_ssp.setup.methods import keys_read_by
from fedjax_ssp.setup.refusals import changed_among, refuse
from fedjax_ssp.setup.user_code import UserCode

_READ = {name: keys_read_by(recipe) for name, recipe in METHODS.items()}
# The built-in methods that read each key of `[method]` which not all do.
READERS = {key: [name for name in _READ if key in _READ[name]] for key in sorted(set().union(*_READ.values()))}
# The built-in models that read each key of their architecture.
_MODEL_READERS = {
    "model.hidden": ("mlp",),
    "model.depth": ("resnet", "transformer", "vit", "char_transformer"),
    "model.width": ("resnet", "transformer", "vit", "char_transformer"),
    "model.heads": ("transformer", "vit"),
    "model.norm": ("resnet",),
}


def refuse_keys(config: Config, reasons: Reasons, earlier: Earlier = None) -> None:
    """Raise an error that names each idle key among `reasons`. `earlier` is the run that is being resumed."""
    refuse(idle_among(config, reasons, earlier))


def idle_among(config: Config, reasons: Reasons, earlier: Earlier = None) -> Reasons:
    """Return the reasons of those keys that have another value than their default.

    A key may keep the value with which a resumed run began, because such a run refuses any change to it.
    """
    accepted: list[Mapping[str, Any]] = []
    if recipe := METHODS.get(config.method.name):
        accepted += recipe.all_defaults
    if earlier:
        accepted.append(earlier["keys"])
    return changed_among(config, reasons, accepted)


def refuse_idle_keys(experiment: Experiment, earlier: Earlier = None) -> None:
    """Refuse the keys that this run would not obey."""
    reasons = idle_in_training(experiment.config, experiment.user_code) | experiment.federation.idle_data_keys
    refuse_keys(experiment.config, reasons, earlier)


def idle_in_training(config: Config, user_code: UserCode) -> Reasons:
    """Return the keys that training would not obey on any data. `config` must have its method's defaults."""
    pace = user_code.pace(config)
    reasons = _model_keys(config) | _fleet_keys(config) | idle_transform_keys(config, pace)
    reasons["data.by"] = "it is for describe and evaluate"
    if not pace.rounds:
        reasons["method.partial_work"] = "it is for the methods that work in rounds"
    if not config.local.schedule:
        reasons["local.schedule_options"] = "it is for local.schedule"
    if config.fleet.concurrency in (None, config.data.devices):
        reasons["method.over_selection"] = "every device is at work already; see fleet.concurrency"
    if user_code.method is None and (name := config.method.name) in METHODS:
        for key, readers in READERS.items():
            if name not in readers:
                reasons[f"method.{key}"] = f"it is for {', '.join(readers)}, and the method is {name}"
    return reasons


def without_keys(config: Config, keys: Iterable[str]) -> Config:
    """Return the config as if these keys had not been given."""
    keys = set(keys)
    return load_config(None, {key: value for key, value in given_keys(config).items() if key not in keys})


def _model_keys(config: Config) -> Reasons:
    model = config.model
    reasons: Reasons = {}
    for key, readers in _MODEL_READERS.items():
        if model.name not in readers:
            reasons[key] = f"it is for {', '.join(readers)}, and the model is {model.name}"
    if ":" not in model.name:
        reasons["model.options"] = "it is for a model factory of your own"
    if not model.pretrained:
        return reasons | because("it is for model.pretrained", "model.tuning", "model.lora_rank", "model.lora_targets")
    reasons |= because("model.pretrained is the model", "model.name", "model.options", *_MODEL_READERS)
    if model.tuning == "full":
        reasons |= because("model.tuning = full has no adapters", "model.lora_rank", "model.lora_targets")
    elif not model.lora_rank:
        reasons |= because("model.lora_rank = 0 has no adapters", "model.tuning", "model.lora_targets")
    return reasons


def _fleet_keys(config: Config) -> Reasons:
    if config.fleet.table:
        return because("fleet.table describes the devices", *SYNTHETIC_FLEET)
    if config.fleet.distribution != "two_tier":
        return {"fleet.slow_share": "it is for fleet.distribution = two_tier"}
    return {}
