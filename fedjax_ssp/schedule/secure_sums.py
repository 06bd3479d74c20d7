"""The scheduler under secure aggregation, where the server sees only sums of updates."""

from collections import Counter
from typing import Any

from fedjax_ssp.schedule import events as ev
from fedjax_ssp.schedule.scheduler import Scheduler
from fedjax_ssp.schedule.workload import SumRule


class SecureSumScheduler(Scheduler):
    """Closes a sum only when it holds enough devices, and limits the messages of any one device in it.

    Only a regular update makes its sender count. An extra update may be zeros, and the server is told when it is, so it
    hides nothing.
    """

    def __init__(self, rule: SumRule, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rule = rule
        self._applies_at_once = False
        self._regular: Counter[int] = Counter()  # each device's regular messages in the open sum
        self._extra: Counter[int] = Counter()
        self._weighed_at: dict[int, int] = {}  # the version at which an update's staleness was fixed
        if self.pace.rounds:  # the round must stay open if all devices at work have arrived but are too few
            self.gate.pin()

    def has_room(self, device: int, is_extra: bool) -> bool:
        free = self._rule.messages - self._regular[device] - self._extra[device]
        if not is_extra:
            return free > 0
        reserved = 0 if device in self._regular else 1  # for the device's regular update
        # The second limit keeps devices that come and go from overfilling the sum.
        return free > reserved and self._extra.total() < 3 * self.slots

    def download(self, device: int, *job: Any) -> ev.Download:  # type: ignore[override]
        self._weighed_at.pop(device, None)
        return super().download(device, *job)

    def weigh(self, device: int) -> int:
        self._weighed_at[device] = self.version
        return self._staleness(device, self._jobs[device][1])

    def _staleness(self, device: int, version: int) -> int:
        return self._weighed_at.get(device, self.version) - version

    def arrive(self, device: int, spans: ev.Spans) -> None:
        self._regular[device] += 1
        super().arrive(device, spans)

    def arrive_extra(self, device: int, spans: ev.Spans) -> None:
        self._extra[device] += 1
        super().arrive_extra(device, spans)

    def _is_full(self) -> bool:
        return len(self._regular) >= self._rule.devices and len(self.unapplied) >= (self.pace.buffer or 0)

    def _round_is_over(self) -> bool:
        return self._is_full() and (super()._round_is_over() or len(self.unapplied) >= self._rule.largest)

    def _stragglers(self) -> list[int]:
        return sorted(self.gate.clocks.keys() - self.gate.held)

    def _commit(self) -> None:
        super()._commit()
        self._regular.clear()
        self._extra.clear()
        if self.pace.rounds:
            self.gate.move_pin()
        self._clock.sum_closed()

    def state(self) -> dict[str, Any]:
        return super().state() | {"extra": list(self._extra.items()), "weighed_at": list(self._weighed_at.items())}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._regular = Counter(self.unapplied)
        self._extra = Counter(dict(state["extra"]))
        self._weighed_at = dict(state["weighed_at"])
        if self.pace.rounds:
            self.gate.pin()
