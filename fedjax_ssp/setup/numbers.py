"""The numbers that are arguments of the compiled programs, so that tuning them compiles nothing."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config, MethodConfig, keys_where
from fedjax_ssp.privacy.differential import Budgets

DeviceTables = dict[str, Any]  # arrays with a row for each device: "noise", "sampling" and "faulty"
_TRACED = {key.removeprefix("method.") for key in keys_where(lambda key: key.compiled == "traced")}


class Numbers(NamedTuple):
    learning_rate: Any
    at_work: Any  # how many devices work at once
    method_rates: Any  # the traced keys of `[method]`, in the schema's order
    by_device: DeviceTables


def device_tables(config: Config, budgets: Budgets | None, faulty_devices: Collection[int]) -> DeviceTables:
    """Return what the programs look up by device, for differential privacy and for faults."""
    tables: DeviceTables = {}
    if budgets:
        tables["noise"] = budgets.noise_multipliers()
        tables["sampling"] = budgets.sampling
    if faulty_devices:
        tables["faulty"] = np.isin(np.arange(config.data.devices or 1), list(faulty_devices))
    return tables


def numbers_of(config: Config, by_device: DeviceTables) -> Numbers:
    """Return the config's values of the programs' arguments. One that is still "auto" is NaN."""
    rates = [np.nan if rate == "auto" else rate for rate in _rates_of(config.method).values()]
    at_work = config.fleet.concurrency or config.data.devices or 1
    learning_rate = np.nan if config.local.learning_rate == "auto" else config.local.learning_rate
    return Numbers(np.float32(learning_rate), np.float32(at_work), np.array(rates, np.float32), by_device)


def traced_keys(keys: MethodConfig, numbers: Numbers) -> MethodConfig:
    """Return `keys` with the traced ones replaced by the program's arguments."""
    return keys.model_copy(update=dict(zip(_rates_of(keys), numbers.method_rates, strict=True)))


def _rates_of(keys: MethodConfig) -> dict[str, Any]:
    return keys.model_dump(include=_TRACED, exclude_none=True)
