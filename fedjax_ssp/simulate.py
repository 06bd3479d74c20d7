"""The host loop: it reads the schedule's events and has an executor do what they mean."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fedjax_ssp.config import StopConfig
from fedjax_ssp.executors.device import Job
from fedjax_ssp.executors.executor import Executor
from fedjax_ssp.executors.server import Delivery
from fedjax_ssp.timing import events as ev
from fedjax_ssp.timing.schedule import Schedule


class Moment(NamedTuple):
    """A time at which something happens, an evaluation is due, or the run stops."""

    time: int
    events: Sequence[ev.Event]
    evaluate: bool
    stop: str | None  # "time", "updates" or "deserted"


def moments(schedule: Schedule, stop: StopConfig, every: int | None, after: int = -1) -> Iterator[Moment]:
    """Yield the run's moments after the time `after`, up to its stop. Evaluations fall on multiples of `every`."""
    limit = None if stop.time is None else ev.nanoseconds(stop.time)
    time = after
    while True:
        next_event = schedule.next_time()
        if next_event is None and time >= 0:
            yield Moment(time, (), False, "deserted")
            return
        next_evaluation = None if every is None else (time // every + 1) * every
        time = min((option for option in (next_event, next_evaluation, limit) if option is not None), default=0)
        events = schedule.run_instant() if time == next_event else ()
        reason = limit_reached(stop, time, schedule.coordinator.updates)
        yield Moment(time, events, time == next_evaluation, reason)
        if reason:
            return


def limit_reached(stop: StopConfig, time: int, updates: int) -> str | None:
    if stop.updates is not None and updates >= stop.updates:
        return "updates"
    return "time" if stop.time is not None and time >= ev.nanoseconds(stop.time) else None


class Player:
    """Plays events, from a schedule or from a log, on an executor."""

    def __init__(self, executor: Executor, sizes: Sequence[int], due: Callable[[int], int]) -> None:
        self._executor, self._due, self._sizes, self._examples = executor, due, sizes, sum(sizes)

    def play(self, events: Iterable[ev.Event]) -> None:
        executor = self._executor
        for event in events:
            match event:
                case ev.Download(_, device, iteration, _, share, updates, steps, extra_steps):
                    executor.start(Job(device, iteration, steps, extra_steps, updates, share), self._due(device))
                case ev.Arrival(_, device, _, share, staleness, applied):
                    population_share = self._sizes[device] / self._examples
                    executor.receive(device, Delivery(share, population_share, staleness, len(self._sizes)))
                    if applied:
                        executor.commit()
                case ev.Commit():
                    executor.commit()
                case ev.Offer(_, device, iteration, share, extra_steps):
                    executor.start(Job(device, iteration, 0, extra_steps, 0, share), self._due(device))
                case ev.OfferArrival():
                    executor.judge(event.device)
                case ev.Drop():
                    executor.cancel(event.device)
                case ev.EndTurn():
                    executor.forget(event.device)
