"""`method.aggregator`: a median or a trimmed mean in place of the sum."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.errors import InputError
from fedjax_ssp.features.feature import Feature, Setting
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.robust import robust_mean

_FEWEST_VOTES = 3


class Medians(Feature):
    name = "medians"

    def for_any_method(self, config: Config) -> dict[str, str]:
        return {"method.aggregator": "mean"}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        keys = config.method
        if room := self.compiled_in(config, pace):
            yield robust_mean(setting.model, keys.trim if keys.aggregator == "trimmed_mean" else None, room)

    def compiled_in(self, config: Config, pace: Pace) -> int | None:
        """The updates that it has room for. Where devices come and go, a round may have more than its slots."""
        if config.method.aggregator == "mean":
            return None
        devices = config.data.devices or 1
        return pace.buffer or min(devices, 2 * pace.slots(config.fleet.concurrency, devices))

    def refuse(self, config: Config, pace: Pace, setting: Setting) -> None:
        votes = pace.buffer or config.fleet.concurrency or _FEWEST_VOTES
        if config.method.aggregator != "mean" and votes < _FEWEST_VOTES:
            raise InputError(
                f"method.aggregator: {config.method.aggregator} of {votes} updates is their mean, and guards against "
                f"nothing. It needs {_FEWEST_VOTES} in a round or a buffer."
            )

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        is_trimmed = config.method.aggregator == "trimmed_mean"
        return {"method.trim": (not is_trimmed, "it is for method.aggregator = trimmed_mean")}
