"""The virtual clock: an event queue that drives the coordinator."""

import heapq
from typing import Any, NamedTuple

from fedjax_ssp.config import Config
from fedjax_ssp.timing import events as ev
from fedjax_ssp.timing.coordinator import Coordinator
from fedjax_ssp.timing.draws import jittered
from fedjax_ssp.timing.pace import Pace
from fedjax_ssp.timing.workload import Workload

# The order within one instant.
_ARRIVAL, _DEADLINE, _DEPARTURE, _JOIN, _SEATING, _DOWNLOAD = range(6)
_SERVER = -1


class _Job(NamedTuple):
    start: int
    spans: ev.Spans
    due: int


class Schedule:
    """Produces a run's events, an instant at a time."""

    def __init__(self, config: Config, pace: Pace, workload: Workload) -> None:
        turn = config.fleet.turn or pace.default_turn
        self.coordinator = Coordinator(self, pace, workload.sizes, workload.slots, turn, config.seed)
        self.now = 0
        self._pace, self._work, self._seed, self._jitter = pace, workload, config.seed, config.fleet.jitter
        self._events: list[ev.Event] = []
        # Entries are (time, order, device, ticket). An interruption raises the device's ticket, voiding its entry.
        self._queue: list[tuple[int, int, int, int]] = []
        self._tickets = [0] * len(workload.sizes)
        self._jobs: dict[int, _Job] = {}
        self._held_since: dict[int, int] = {}
        self._extra_steps: dict[int, int] = {}
        self._seating_queued = False
        self._deadline_version = -1
        for device in range(len(workload.sizes)):
            self._queue_switch(device, 0)

    def next_time(self) -> int | None:
        """When something next happens, or None if nothing ever will."""
        while self._queue and self._is_void(self._queue[0]):
            heapq.heappop(self._queue)
        return self._queue[0][0] if self._queue else None

    def run_instant(self) -> list[ev.Event]:
        """Move to `next_time` and return all that happens then."""
        self.now, self._events = self._queue[0][0], []
        while self.next_time() == self.now:
            _, order, device, ticket = heapq.heappop(self._queue)
            if order == _DOWNLOAD:
                self._download(device)
            elif order == _ARRIVAL:
                self._arrive(device)
            elif order == _SEATING:
                self._seating_queued = False
                self.coordinator.seat()
            elif order == _DEADLINE:
                self.coordinator.pass_deadline()
            else:
                (self.coordinator.join if order == _JOIN else self.coordinator.leave)(device)
                self._queue_switch(device, ticket + 1)
        return self._events

    def due(self, device: int) -> int:
        """When the device's upload will arrive."""
        return self._jobs[device].due if device in self._jobs else self.now

    def unfinished(self, time: int) -> list[ev.Event]:
        """The events that would account for the work in progress, were everything cut off at `time`."""
        drops = [self._drop(device, time) for device in self._jobs]
        return [*drops, *(self._release(device, time) for device in self._held_since)]

    def emit(self, event: ev.Event) -> None:
        self._events.append(event)

    def hold(self, device: int) -> None:
        self._held_since[device] = self.now
        self.emit(ev.Hold(self.now, device))

    def go_on(self, device: int) -> None:
        if extra_steps := self._end_hold(device):
            self._extra_steps[device] = extra_steps
        heapq.heappush(self._queue, (self.now, _DOWNLOAD, device, self._tickets[device]))

    def interrupt(self, device: int) -> None:
        self._tickets[device] += 1
        self._extra_steps.pop(device, None)
        self._end_hold(device)
        if device in self._jobs:
            self.emit(self._drop(device, self.now))
            del self._jobs[device]

    def more_arrivals_now(self) -> bool:
        return self.next_time() == self.now and self._queue[0][1] == _ARRIVAL

    def need_seating(self) -> None:
        if not self._seating_queued:
            self._seating_queued = True
            heapq.heappush(self._queue, (self.now, _SEATING, _SERVER, 0))

    def _download(self, device: int) -> None:
        extra_steps = self._extra_steps.pop(device, 0)
        if extra_steps and self._pace.judge == "server":
            coordinator = self.coordinator
            self.emit(ev.Offer(self.now, device, coordinator.iteration(device), coordinator.share(device), extra_steps))
            self._start(device, ev.Spans(0, 0, 0))
            return
        steps = self._work.steps[device]
        step_time = self._step_time(device, self.coordinator.download(device, steps, extra_steps).iteration)
        comparing = round(step_time * self._work.comparison_steps) if extra_steps else 0
        self._start(device, ev.Spans(self._work.download_time[device], comparing, steps * step_time))
        if self._pace.deadline is not None and self._deadline_version != self.coordinator.version:
            self._deadline_version = self.coordinator.version
            closes = self.now + ev.nanoseconds(self._pace.deadline)
            heapq.heappush(self._queue, (closes, _DEADLINE, _SERVER, self._deadline_version))

    def _start(self, device: int, spans: ev.Spans) -> None:
        due = self.now + sum(spans) + self._work.upload_time[device]
        self._jobs[device] = _Job(self.now, spans, due)
        heapq.heappush(self._queue, (due, _ARRIVAL, device, self._tickets[device]))

    def _arrive(self, device: int) -> None:
        spans = self._jobs.pop(device).spans
        if spans.training:
            self.coordinator.arrive(device, spans)
        else:
            self.emit(ev.OfferArrival(self.now, device))
            self.go_on(device)

    def _end_hold(self, device: int) -> int:
        if device not in self._held_since:
            return 0
        release = self._release(device, self.now)
        del self._held_since[device]
        self.emit(release)
        return release.extra_steps

    def _release(self, device: int, time: int) -> ev.Release:
        step_time = self._step_time(device, self.coordinator.iteration(device) - 1)
        steps = min((time - self._held_since[device]) // step_time, self._pace.max_extra_steps)
        return ev.Release(time, device, steps, steps * step_time)

    def _drop(self, device: int, time: int) -> ev.Drop:
        start, spans, _ = self._jobs[device]
        return ev.Drop(time, device, min(max(0, time - start - spans.receiving), spans.comparing + spans.training))

    def _step_time(self, device: int, iteration: int) -> int:
        return jittered(self._work.step_time[device], self._jitter, self._seed, device, iteration)

    def _queue_switch(self, device: int, index: int) -> None:
        switches = self._work.switches.get(device, (0,))
        if index < len(switches):
            heapq.heappush(self._queue, (switches[index], _DEPARTURE if index % 2 else _JOIN, device, index))

    def _is_void(self, entry: tuple[int, int, int, int]) -> bool:
        _, order, device, ticket = entry
        if order in (_ARRIVAL, _DOWNLOAD):
            return ticket != self._tickets[device]
        return order == _DEADLINE and ticket != self.coordinator.version

    def state(self) -> dict[str, Any]:
        """Valid between instants."""
        return {
            "coordinator": self.coordinator.state(),
            "now": self.now,
            "queue": list(self._queue),
            "tickets": list(self._tickets),
            "jobs": list(self._jobs.items()),
            "held_since": list(self._held_since.items()),
            "deadline_version": self._deadline_version,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.coordinator.restore(state["coordinator"])
        self.now, self._deadline_version = state["now"], state["deadline_version"]
        self._queue = [tuple(entry) for entry in state["queue"]]
        self._tickets, self._held_since = list(state["tickets"]), dict(state["held_since"])
        self._jobs = {device: _Job(start, ev.Spans(*spans), due) for device, (start, spans, due) in state["jobs"]}
