"""The defaults that depend on the method."""

from typing import Any

from fedjax_ssp.config import Config, flatten, given_keys, with_keys
from fedjax_ssp.methods import DEFAULTS
from fedjax_ssp.methods.fedavg import adaptive_defaults
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.transforms.averaging import SLOWEST_JOBS


def method_defaults(config: Config, own: UserCode) -> dict[str, Any]:
    if own.method is None and config.method.name in DEFAULTS:
        ruled_out = ["method.clip"] * bool(config.privacy.secure_sum)
        return {
            key: value for key, value in DEFAULTS[config.method.name](config.method).items() if key not in ruled_out
        }
    return adaptive_defaults(config.method.server_optimizer) if own.pace(config).rounds else {}


def with_method_defaults(config: Config, own: UserCode, earlier: dict[str, Any] | None) -> Config:
    """A continued run of format 1, which had no such defaults, keeps the values with which it began."""
    given = [key for key, value in given_keys(config).items() if value is not None]
    defaults, plain = method_defaults(config, own), flatten(Config())
    began_with = earlier["keys"] if earlier and earlier["format_version"] == 1 else {}
    kept = [key for key in defaults if key in began_with and began_with[key] == plain[key]]
    return with_keys(config, {key: value for key, value in defaults.items() if key not in (*given, *kept)})


def spans_in_seconds(config: Config, slowest_job: int) -> dict[str, float]:
    """Those that the config leaves to follow the slowest job."""
    jobs = {"eval.every": config.eval.every is None, "method.average": SLOWEST_JOBS * (config.method.average == "auto")}
    return {key: min(count * slowest_job / NANOSECONDS, 1e12) for key, count in jobs.items() if count}
