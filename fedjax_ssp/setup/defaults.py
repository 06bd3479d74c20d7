"""The defaults that depend on the method and the model."""

from typing import Any

from fedjax_ssp.config import SYNTHETIC_FLEET, Config, flatten, given_keys, with_keys
from fedjax_ssp.features import SPANS, charges_steps, unread_keys
from fedjax_ssp.methods import METHODS, BuiltIn
from fedjax_ssp.methods.fedavg import adaptive_defaults
from fedjax_ssp.models.defaults import model_defaults
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.setup.conflicts import conflict_in
from fedjax_ssp.setup.user_code import UserCode

_GIVE_WAY_TO = {
    "method.offer_every": "method.max_extra_steps",  # which is for extra work that is saved up
    "method.whiten": "method.orthogonalise",  # the two were chosen together
    "method.balance": "fleet.concurrency",  # random turns are fair already
    "local.steps": "local.epochs",
}
_EXTRA_WORK = ("max_extra_steps", "offer_every")


def _is_built_in(config: Config, own: UserCode) -> bool:
    return own.method is None and config.method.name in METHODS


def _recipe(config: Config, own: UserCode) -> BuiltIn | None:
    """Return the built-in method that the config names, or that the user's method is built on."""
    if _is_built_in(config, own):
        return METHODS[config.method.name]
    own.pace(config)  # refuses a method that is none
    return METHODS.get(own.method_factory(config)(config.method).built_on or "")


def method_defaults(config: Config, own: UserCode) -> dict[str, Any]:
    recipe = _recipe(config, own)
    wanted = dict(recipe.defaults) if recipe else {}
    if (of_model := model_defaults(config, own.model)) and recipe:
        wanted |= recipe.for_transformers
    if recipe and config.fleet.availability:
        wanted |= recipe.when_devices_come_and_go
    if recipe and charges_steps(config) and not _asks_for_extra_work(config):
        wanted |= recipe.under_a_budget
    if not wanted and own.pace(config).rounds:
        wanted = adaptive_defaults(config.method.server_optimizer)
    taken: dict[str, Any] = {}
    for key, value in _beside_own_optimizer(wanted | of_model, config, own).items():
        if not is_ruled_out(config, key, value, beside=taken, own=own):
            taken[key] = value
    if recipe and not _is_built_in(config, own):
        # An idle key is refused unless it is a default of `method.name`, which names no built-in method here.
        filled = with_keys(config, taken | given_keys(config))
        idle = unread_keys(filled, own.pace(filled))
        return {key: value for key, value in taken.items() if key not in idle}
    return taken


def _beside_own_optimizer(wanted: dict[str, Any], config: Config, own: UserCode) -> dict[str, Any]:
    """A default rate is one for AdamW, and would leave plain SGD standing still."""
    if own.optimizer is not None:
        unwanted = ["local.optimizer", *["local.learning_rate"] * (not callable(own.optimizer))]
    else:
        unwanted = ["local.learning_rate"] * (given_keys(config).get("local.optimizer") == "sgd")
    return {key: value for key, value in wanted.items() if key not in unwanted}


def _asks_for_extra_work(config: Config) -> bool:
    return any(key in config.method.model_fields_set and getattr(config.method, key) for key in _EXTRA_WORK)


def is_ruled_out(
    config: Config, key: str, value: Any, beside: dict[str, Any] | None = None, own: UserCode | None = None
) -> bool:
    """Whether the config's other keys, and the defaults `beside` it, leave no room for this value."""
    if value == flatten(Config())[key]:
        return False
    given = {key: one for key, one in given_keys(config).items() if one is not None}
    if _GIVE_WAY_TO.get(key) in given:
        return True
    trial = with_keys(config, {name: one for name, one in (beside or {}).items() if name not in given} | {key: value})
    method = (own or UserCode()).method_factory(trial)(trial.method)
    return conflict_in(trial, method, trial.method.name) is not None


def with_method_defaults(config: Config, own: UserCode, earlier: dict[str, Any] | None) -> Config:
    """A continued run keeps its method, and the values with which it began."""
    given = [key for key, value in given_keys(config).items() if value is not None]
    if earlier and own.method is None and "method.name" not in given:
        config = _with_earlier_method(config, earlier["keys"].get("method.name"))
    defaults = method_defaults(config, own)
    if earlier and earlier["keys"].get("method.name") == (None if own.method else config.method.name):
        began_with = flatten(Config()) | earlier["keys"]
        recipe = _recipe(config, own)
        defaults = {key: began_with[key] for key in (*defaults, *(recipe.keys_with_defaults if recipe else ()))}
    if earlier and config.fleet.table:  # an older run may have recorded these beside its table
        defaults |= {key: earlier["keys"][key] for key in SYNTHETIC_FLEET if key in earlier["keys"]}
    return with_keys(config, {key: value for key, value in defaults.items() if key not in given})


def _with_earlier_method(config: Config, name: str | None) -> Config:
    """Only a built-in one, since a folder must not name code to run."""
    return with_keys(config, {"method.name": name}) if name in METHODS else config


def automatic_keys(config: Config) -> list[str]:
    keys = flatten(config)
    return [key for key in (*SPANS, "method.offer_every") if keys[key] == "auto"]


def spans_in_seconds(config: Config, slowest_job: int) -> dict[str, float]:
    """Those that the config leaves to follow the slowest job."""
    jobs = {key: SPANS[key] for key in automatic_keys(config) if key in SPANS}
    jobs["eval.every"] = config.eval.every is None
    return {key: min(count * slowest_job / NANOSECONDS, 1e12) for key, count in jobs.items() if count}
