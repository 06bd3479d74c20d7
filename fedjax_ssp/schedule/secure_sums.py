"""The coordinator of sums that must hold enough devices, and few messages of any one."""

from collections import Counter
from typing import Any

from fedjax_ssp.schedule import events as ev
from fedjax_ssp.schedule.scheduler import Scheduler
from fedjax_ssp.schedule.workload import SumRule


class SecureSumScheduler(Scheduler):
    """Only a regular update makes its device count. An extra one may be zeros, and the server is told when it is."""

    def __init__(self, rule: SumRule, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rule, self._applies_at_once = rule, False
        self._regular: Counter[int] = Counter()  # the messages of each device in the open sum
        self._extra: Counter[int] = Counter()
        self._weighed_at: dict[int, int] = {}
        if self.pace.rounds:  # all at work may have arrived, and still be too few
            self.gate.pin()

    def has_room(self, device: int, is_extra: bool) -> bool:
        free = self._rule.messages - self._regular[device] - self._extra[device]
        if not is_extra:
            return free > 0
        # A place is kept for its regular update. Devices that come and go must not overfill the sum.
        return free > (device not in self._regular) and self._extra.total() < 3 * self.slots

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
        self._devices.sum_closed()

    def state(self) -> dict[str, Any]:
        return super().state() | {"extra": list(self._extra.items()), "weighed_at": list(self._weighed_at.items())}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._regular, self._extra = Counter(self.unapplied), Counter(dict(state["extra"]))
        self._weighed_at = dict(state["weighed_at"])
        if self.pace.rounds:
            self.gate.pin()
