"""`[faults]`: which devices misbehave, and what the run tells of them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Transform
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.features.feature import Feature, OwnDevice, Plan, Rows, Setting, Summary
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.schedule.lifecycle import Lifecycle
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.transforms.faults import byzantine

_MAX_NAMES = 10
_log = logging.getLogger(__name__)


class Faults(Feature):
    name = "faults"
    tabled_keys = ("faults.devices",)
    off = {"faults.devices": 0}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        if "faulty" in setting.by_device:
            yield byzantine(config.faults.kind, setting.by_device["faulty"], setting.classes)

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        return {"faults.kind": (not config.faults.devices, "faults.devices names no device")}

    def remark_on_real_devices(self, config: Config) -> None:
        if config.faults.devices:
            _log.warning(
                "faults.devices: real devices will spoil their updates on purpose. Set it to 0 unless this is a test."
            )

    def plan(self, config: Config, names: Sequence[str | int], data: FederatedData) -> Plan:
        return _Faulty(config, _choose(config.faults.devices, names, config.seed), names)

    def own_plan(self, config: Config, device: OwnDevice) -> Plan:
        return _Faulty(config, (device.number,) * device.is_picked, ())

    def summary_rows(self, summary: Summary) -> Rows:
        if faulty := summary.get("faulty_devices"):
            more = f" and {len(faulty) - _MAX_NAMES:,} more" if len(faulty) > _MAX_NAMES else ""
            yield "Faulty devices", ", ".join(map(str, faulty[:_MAX_NAMES])) + more

    def marked_devices(self, summary: Summary) -> Mapping[str | int, str]:
        return dict.fromkeys(summary.get("faulty_devices", ()), "faulty")


class _Faulty(Plan, RunPart):
    def __init__(self, config: Config, picked: tuple[int, ...], names: Sequence[str | int]) -> None:
        self.picked, self._names = picked, names
        self.tables = {"faulty": np.isin(np.arange(config.data.devices or 1), picked)} if picked else {}

    def run_parts(self, clock: Lifecycle, executor: Executor) -> list[RunPart]:
        return [self]

    def summary(self, time: int) -> dict[str, Any]:
        return {"faulty_devices": [self._names[device] for device in self.picked]}


def _choose(devices: int | Sequence[str], names: Sequence[str | int], seed: int) -> tuple[int, ...]:
    """`devices` is how many to draw, or their names."""
    if isinstance(devices, int):
        if devices > len(names):
            raise InputError(f"faults.devices: is {devices}, but there are only {len(names)} devices")
        return tuple(sorted(np.random.default_rng([seed, 2]).permutation(len(names))[:devices].tolist()))
    index = {str(name): device for device, name in enumerate(names)}
    if unknown := [name for name in devices if name not in index]:
        raise InputError(f"faults.devices: there is no device {unknown[0]!r}.{suggest(unknown[0], index)}")
    return tuple(sorted({index[name] for name in devices}))
