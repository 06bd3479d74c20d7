"""The defaults that depend on the method."""

from typing import Any

from fedjax_ssp.config import Config, flatten, given_keys, with_keys
from fedjax_ssp.methods import METHODS
from fedjax_ssp.methods.fedavg import adaptive_defaults
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.setup.conflicts import conflict_in
from fedjax_ssp.setup.methods import find_method
from fedjax_ssp.setup.user_code import UserCode

_SLOWEST_JOBS = 2  # the span under `method.average = "auto"`


def method_defaults(config: Config, own: UserCode) -> dict[str, Any]:
    recipe = METHODS.get(config.method.name) if own.method is None else None
    if recipe and recipe.defaults:
        return {key: value for key, value in recipe.defaults.items() if not is_ruled_out(config, key, value)}
    return adaptive_defaults(config.method.server_optimizer) if own.pace(config).rounds else {}


def is_ruled_out(config: Config, key: str, value: Any) -> bool:
    """Whether the config's other keys leave no room for this value."""
    if key == "method.offer_every" and "max_extra_steps" in config.method.model_fields_set:
        return True  # which is for extra work that is saved up
    trial = with_keys(config, {key: value})
    return conflict_in(trial, find_method(trial.method.name)(trial.method), trial.method.name) is not None


def with_method_defaults(config: Config, own: UserCode, earlier: dict[str, Any] | None) -> Config:
    """A continued run that began without one of them goes on without it."""
    given = [key for key, value in given_keys(config).items() if value is not None]
    defaults, plain = method_defaults(config, own), flatten(Config())
    began_with = plain | earlier["keys"] if earlier and earlier["keys"].get("method.name") == config.method.name else {}
    kept = [key for key in defaults if key in began_with and began_with[key] == plain[key]]
    return with_keys(config, {key: value for key, value in defaults.items() if key not in (*given, *kept)})


def spans_in_seconds(config: Config, slowest_job: int) -> dict[str, float]:
    """Those that the config leaves to follow the slowest job."""
    jobs = {
        "eval.every": config.eval.every is None,
        "method.average": _SLOWEST_JOBS * (config.method.average == "auto"),
    }
    return {key: min(count * slowest_job / NANOSECONDS, 1e12) for key, count in jobs.items() if count}
