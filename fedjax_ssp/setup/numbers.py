"""The numbers that are arguments of the compiled programs, so that tuning them compiles nothing."""

from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp import features, methods
from fedjax_ssp.config import Config, MethodConfig


class Numbers(NamedTuple):
    learning_rate: Any
    at_work: Any  # devices
    method_rates: Any
    by_device: dict[str, Any]  # tables with a row for each, by what they hold


def rates_of(keys: MethodConfig) -> dict[str, Any]:
    return keys.model_dump(include={*methods.RATES, *features.RATES}, exclude_none=True)


def numbers_of(config: Config, by_device: dict[str, Any]) -> Numbers:
    rates = [np.nan if rate == "auto" else rate for rate in rates_of(config.method).values()]
    at_work = config.fleet.concurrency or config.data.devices or 1
    return Numbers(np.float32(config.local.learning_rate), np.float32(at_work), np.array(rates, np.float32), by_device)


def traced_keys(keys: MethodConfig, numbers: Numbers) -> MethodConfig:
    return keys.model_copy(update=dict(zip(rates_of(keys), numbers.method_rates, strict=True)))
