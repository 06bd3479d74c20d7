"""The keys of a run with the user's own trainers: those that are refused, and those that follow the trainers."""

import logging
from collections.abc import Mapping
from typing import Any

import jax

from fedjax_ssp.config import KEYS, Config, given_keys, with_keys
from fedjax_ssp.config.sections.model import OWN_TRAINER
from fedjax_ssp.errors import InputError
from fedjax_ssp.setup.defaults import recipe_of
from fedjax_ssp.setup.links import LONG_JOB
from fedjax_ssp.setup.refusals import changed_among, refuse
from fedjax_ssp.setup.stop import DEFAULT_UPDATES
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.trainers.description import Description, Part

_REASONS = {
    "data": "your own trainer (model.trainer) reads its data itself",
    "model": "your own trainer (model.trainer) is the model",
    "local": "your own trainer (model.trainer) takes its steps itself",
    "eval": "your own trainer (model.trainer) scores the model itself",
    "runtime": "your own trainer (model.trainer) places its work itself",
}
_OBEYED = {
    *("data.devices", "model.trainer", "local.steps", "local.epochs", "local.batch_size"),
    *("eval.every", "eval.keep", "eval.tensorboard"),
    *("runtime.engine", "runtime.min_sites", "runtime.sites", "runtime.timeout", "runtime.module_folder"),
}
# A run's own config.toml has these.
_FILLED_IN = {"data.standardise": False, "data.validation_share": 0.0, "runtime.executor": "serial"}
_NOTES: dict[Part, str] = {
    "evaluate": "scores are missing",
    "get_state": "a run that is resumed will not go on exactly as it would have",
}
_log = logging.getLogger(__name__)


def for_simulated_trainers(config: Config, data: Any, user_code: UserCode) -> Config:
    """Return the config with `model.trainer` set, and refuse what cannot go with trainers in the simulator."""
    others = {"data": data} | user_code._replace(method=None, trainers=None)._asdict()
    if beside := [name for name, value in others.items() if value is not None]:
        raise InputError(f"{beside[0]}: would have no effect, since your own trainers have their own")
    if config.runtime.engine != "simulator":
        raise InputError(
            f"runtime.engine: your own trainer (model.trainer) runs in the simulator, or by serve and join, and not "
            f"under {config.runtime.engine}"
        )
    if jax.process_count() > 1:
        raise InputError("model.trainer: your own trainers run in one process only")
    if given_keys(config).get("runtime.executor", "serial") != "serial":
        raise InputError("runtime.executor: your own trainers (model.trainer) run one at a time, so it must be serial")
    if config.runtime.sites:
        refuse({"runtime.sites": "each of your own trainers (model.trainer) takes part"})
    if user_code.trainers is None and ":" not in (config.model.trainer or ""):
        raise InputError("model.trainer: name a package.module:factory, or pass trainers= from Python")
    if user_code.trainers is not None and config.model.trainer not in (None, OWN_TRAINER):
        raise InputError("model.trainer: would have no effect beside trainers=")
    refuse_keys_beside_trainers(config)
    return with_keys(config, {"model.trainer": config.model.trainer or OWN_TRAINER, "runtime.executor": "serial"})


def refuse_keys_beside_trainers(config: Config) -> None:
    """Refuse the keys that are about a Flax model, its data and its steps."""
    reasons = {key: _REASONS[section] for key in KEYS if (section := key.partition(".")[0]) in _REASONS}
    idle = {key: reason for key, reason in reasons.items() if key not in _OBEYED}
    if config.faults.devices and config.faults.kind == "labels":
        idle["faults.kind"] = _REASONS["data"]
    refuse(changed_among(config, idle, [_FILLED_IN]))


def keys_for_trainers(
    as_given: Config, config: Config, user_code: UserCode, described: Mapping[str, Description]
) -> dict[str, Any]:
    """Return the defaults that these trainers call for. Say what they cannot do, or refuse it if a key asks for it.

    `config` has the method's defaults, and `described` is by the trainers' titles.
    """

    def lacking(part: Part) -> str | None:
        titles = [title for title, description in described.items() if part not in description.parts]
        if len(titles) == len(described):
            return f"No trainer has {part}"
        return f"{titles[0]} has no {part}" if titles else None

    changes: list[tuple[str, Any, str, str]] = []
    if config.method.steer and (why := lacking("scale_learning_rate")):
        changes.append(("method.steer", False, why, "the learning rate is not steered"))
    elif config.method.steer is True and (why := lacking("loss")):
        changes.append(("method.steer", "sizes", why, "the rate is steered by the sizes of the steps alone"))
    if _compares(config, user_code) and (why := lacking("loss")):
        changes.append(("method.judge", "none", why, "extra work is kept without the loss comparison"))

    keys = {key: value for key, value, *_ in changes}
    is_fixed_by_method = "method.judge" in keys and _compares(with_keys(config, keys), user_code)
    for key, value, why, outcome in changes:
        if key in given_keys(as_given) or is_fixed_by_method:
            raise InputError(f"{key}: {why}, which this needs. Add it, or set this key to {str(value).lower()}.")
        _log.warning("%s, so %s.", why, outcome)
    for part, outcome in _NOTES.items():
        if why := lacking(part):
            _log.warning("%s, so %s.", why, outcome)
    if not (as_given.stop.time or as_given.stop.updates or as_given.stop.goals()):
        _log.warning(
            "No stop is given, so the run takes %s updates and saves its last model. On few examples that overfits: "
            "set stop.updates.",
            f"{DEFAULT_UPDATES:,}",
        )
    steps = {description.steps_per_job for description in described.values()}
    if len(steps) == 1 and None not in steps and not (as_given.local.steps or as_given.local.epochs):
        keys["local.steps"] = max(filter(None, steps))
    # A trainer that sets its own length of a job takes long steps, such as whole epochs.
    is_long = config.local.epochs or (config.local.steps or 0) >= LONG_JOB
    is_steered = keys.get("method.steer", config.method.steer)
    safer: dict[str, Any] = {}
    if (any(steps) or (is_long and not is_steered)) and (recipe := recipe_of(as_given, user_code)):
        safer |= recipe.for_few_long_jobs
    if not is_steered and config.method.whiten > 1:  # whitened steps diverge unless steering holds them back
        safer["method.whiten"] = 1.0
    return keys | {key: value for key, value in safer.items() if key not in given_keys(as_given)}


def needed_parts(config: Config, user_code: UserCode) -> list[Part]:
    """Return the optional parts without which a trainer cannot take part under this config."""
    needs: dict[Part, Any] = {
        "loss": config.method.steer is True or _compares(config, user_code),
        "scale_learning_rate": config.method.steer,
    }
    return [part for part, is_needed in needs.items() if is_needed]


def _compares(config: Config, user_code: UserCode) -> bool:
    pace = user_code.pace(config)
    return bool(pace.max_extra_steps) and pace.judge == "device"
