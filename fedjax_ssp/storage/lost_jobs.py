"""Counts the jobs of the user's own trainers that the server has discarded, and finds those that keep failing."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fedjax_ssp.schedule import events as ev

_IN_A_ROW, _FEWEST = 5, 3
_NAMED = 10
_log = logging.getLogger(__name__)


@dataclass
class _Count:
    jobs: int = 0
    lost: int = 0
    in_a_row: int = 0
    lost_steps: int = 0
    job_steps: int = 0  # of the job under way
    open_steps: int = 0  # which count as taken, and whose outcome is not yet known

    @property
    def is_failing(self) -> bool:
        return self.in_a_row >= _IN_A_ROW or (self.lost >= _FEWEST and 2 * self.lost > self.jobs)


class LostJobs:
    def __init__(self, names: Sequence[str | int]) -> None:
        self._names = names
        self._counts = [_Count() for _ in names]
        self._warned: set[int] = set()

    def note_event(self, event: ev.Event) -> None:
        """Count the steps that `TrafficCounters` credits to a device."""
        match event:
            case ev.Download():
                self._counts[event.device].job_steps = event.steps
            case ev.Arrival():
                self._counts[event.device].open_steps += self._counts[event.device].job_steps
            case ev.Overlap():
                self._counts[event.device].open_steps += event.steps
            case ev.Release():
                self._counts[event.device].open_steps += event.extra_steps

    def note_outcome(self, device: int, is_lost: bool | None) -> None:
        """Note an update. None is for rejected extra work, which may or may not have been finite."""
        count = self._counts[device]
        if is_lost or (is_lost is None and count.in_a_row):
            count.lost_steps += count.open_steps
        count.open_steps = 0
        if is_lost is None:
            return
        count.jobs += 1
        count.lost += is_lost
        count.in_a_row = count.in_a_row + 1 if is_lost else 0
        if count.in_a_row >= _IN_A_ROW and device not in self._warned and len(self._warned) < _NAMED:
            self._warned.add(device)
            _log.warning("Device %r keeps failing: its last %d jobs are lost.", self._names[device], count.in_a_row)

    def is_failing(self, device: int) -> bool:
        return self._counts[device].is_failing

    def steps(self, device: int) -> int:
        count = self._counts[device]
        return count.lost_steps + (count.open_steps if count.in_a_row else 0)

    def summary(self, shares: Sequence[float]) -> dict[str, Any]:
        devices = range(len(self._counts))
        failing = list(filter(self.is_failing, devices))
        return {
            "lost_steps": sum(map(self.steps, devices)),
            "failing_devices": [self._names[device] for device in failing],
            "failing_share": float(sum(shares[device] for device in failing)),
        }

    def state(self) -> list[dict[str, int]]:
        return [*map(asdict, self._counts)]

    def restore(self, state: list[dict[str, int]]) -> None:
        """Continue from `state`. Devices that have been added since start at zero."""
        self._counts[: len(state)] = [_Count(**count) for count in state]
