"""The real clock: things end when the devices answer."""

import bisect
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedjax_ssp.core.device import Job
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.executor import RemoteExecutor
from fedjax_ssp.deploy.intake import FollowUp, Intake
from fedjax_ssp.deploy.pool import WorkerPool
from fedjax_ssp.fleet.measured import Speeds
from fedjax_ssp.schedule import events as ev
from fedjax_ssp.schedule.lifecycle import Lifecycle, Moment, Stop, limit_reached
from fedjax_ssp.setup.experiment import Experiment

# Signals, time-outs and evaluations are noticed at least this often.
_LONGEST_WAIT = ev.NANOSECONDS // 20
# A job is late after `runtime.timeout` plus this many times its usual length.
_SLACK = 3
# So many time-outs with nobody online end the run.
_DESERTED_AFTER = 10


class Dispatcher(Lifecycle):
    """Runs in the loop's thread, so only that ever changes the global model."""

    def __init__(
        self, experiment: Experiment, pool: WorkerPool, speeds: Speeds, intake: Intake, folder: Path | None = None
    ) -> None:
        """Imitated devices keep their states in `folder`."""
        super().__init__(experiment.workload)
        self.executor = RemoteExecutor(experiment, intake, self._order, folder)
        self.speeds, self._pool, self._intake = speeds, pool, intake
        self._timeout = experiment.config.runtime.timeout
        self.pauses_after_commits = False  # so that the run can save a sum before anything of it is sent

        self._tickets = itertools.count(0, 2)  # the one between ends a hold
        self._awaited: dict[int, tuple[Call, Callable[[dict[str, Any]], None]]] = {}
        self._holds: dict[int, dict[str, Any]] = {}  # the orders of the devices that take extra steps
        self._has_trained: set[int] = set()  # and can go on from there
        self._online: set[int] = set()
        self._ready: set[int] = set()
        self._seating_due = False
        self._deadline: int | None = None
        self._next_switch: int | None = 0

    def moments(self, stop: Stop, every: int | None, after: int = -1) -> Iterator[Moment]:
        origin, last_company = time.monotonic_ns() - self.now, self.now
        while True:
            evaluation = None if every is None else (after // every + 1) * every
            if after >= 0:
                limit = ev.nanoseconds(stop.time) if stop.time else None
                timers = (evaluation, limit, self._next_switch, self._deadline, self.now + _LONGEST_WAIT)
                wait = min(timer for timer in timers if timer is not None) + origin - time.monotonic_ns()
                is_busy = self._ready or self._seating_due or any(call.is_over for call, _ in self._awaited.values())
                self._pool.calls.listen(0 if is_busy else max(0, wait) / ev.NANOSECONDS)
                self.now = max(self.now + 1, time.monotonic_ns() - origin)
            self._run_instant()
            if (
                self._job_since
                or self._awaited
                or self._ready
                or self._seating_due
                or self._next_switch is not None
                or self._pool.starting
            ):
                last_company = self.now
            patience = _DESERTED_AFTER * self._timeout if self._pool.may_return() - self._retired else 0
            deserted = self._why_nothing_happens() if self.now - last_company > ev.nanoseconds(patience) else None
            events, self._events, after = self._events, [], self.now
            reason = limit_reached(stop, self.now, self.coordinator.updates) or deserted
            yield Moment(self.now, events, evaluation is not None and self.now >= evaluation, reason)

    def _run_instant(self) -> None:
        for device in sorted(self._awaited):
            if self._must_pause():
                return
            # An earlier answer may have closed the round without this one.
            if device in self._awaited and self._awaited[device][0].is_over:
                call, then = self._awaited.pop(device)
                self._fail(device, str(call.failure)) if call.answer is None else then(call.answer)
        for device in sorted(self._pool.calls.lost.keys() - self._pool.away):
            self._fail(device, self._pool.calls.lost[device])
        if self._deadline is not None and self._deadline <= self.now:
            self._deadline = None
            if not self.coordinator.is_void(self._deadline_version):
                self.coordinator.pass_deadline()
        if self._work.pace.step_range:  # each group has a deadline of its own, and knows it
            self.coordinator.pass_deadline()
        if self._pool.recover() or (self._next_switch is not None and self._next_switch <= self.now):
            self._check_who_is_online()
        if self._seating_due:
            self._seating_due = False
            self.coordinator.seat()
        while self._ready and not self._must_pause():
            self._ready.remove(device := min(self._ready))
            self._start(device)

    def _must_pause(self) -> bool:
        """Whether no update may be taken, and no job started, before this instant's events have been played."""
        return self.pauses_after_commits and any(isinstance(event, ev.Commit) for event in self._events)

    def _why_nothing_happens(self) -> str:
        if self._pool.may_return() - self._retired:  # they have budget left
            return "too_few" if self.coordinator.gate.clocks else "deserted"
        return super()._why_nothing_happens()

    def _retire(self, device: int) -> None:
        self._online.discard(device)
        super()._retire(device)

    def hold(self, device: int) -> None:
        super().hold(device)
        if self._work.pace.max_extra_steps and device in self._has_trained and device in self._held_since:
            job = Job(device, self.coordinator.iteration(device), 0, self._most_extra_steps(device), 0, 0.0)
            self._holds[device] = {"ticket": next(self._tickets), "job": list(job), "pacing": self._pacing(device)}
            self._pool.calls.ask(device, "hold", 0, **self._holds[device])

    def interrupt(self, device: int) -> None:
        unheard = self._most_extra_steps(device) if device in self._holds else 0
        with self.budget.forfeiting(device, unheard):  # nobody will hear how far a hold got
            super().interrupt(device)
        if device not in self._pool.away:
            self._pool.calls.ask(device, "interrupt", self._timeout, ticket=next(self._tickets))
        self._awaited.pop(device, None)
        self._holds.pop(device, None)
        self._ready.discard(device)
        self._has_trained.discard(device)

    def more_arrivals_now(self) -> bool:
        return False

    def need_seating(self) -> None:
        self._seating_due = True

    def _start_soon(self, device: int) -> None:
        self._ready.add(device)

    def set_deadline(self, time: int) -> None:
        self._deadline = time

    def _end_hold(self, device: int) -> None:
        def counted(answer: dict[str, Any]) -> None:
            computing = min(answer["computing"], self.now - self._held_since[device])
            self._released(
                ev.Release(self.now, device, min(answer["steps"], self._most_extra_steps(device)), computing)
            )

        if device in self._holds:
            self._await(device, "hold", 1, counted, end=True, **self._holds.pop(device))
        else:
            self._released(ev.Release(self.now, device, 0, 0))

    def _order(self, job: Job, **content: Any) -> None:
        """Called by the executor when the loop plays the job's start."""
        device, ticket, sent = job.device, next(self._tickets), time.monotonic_ns()
        pacing = self._pacing(device, offer=not job.steps)
        comparison = self._work.hold.comparison_steps * bool(job.extra_steps or job.extra)

        def offer_arrived(answer: dict[str, Any]) -> None:
            self.executor.deliver_offer(device, answer.get("offer"))
            self._offer_arrived(device)

        def arrived(answer: dict[str, Any]) -> None:
            # What the device did not spend itself went on the two transfers, which are taken to be alike.
            elapsed, steps = time.monotonic_ns() - sent, job.steps + comparison
            receiving = pacing[0] + max(0, elapsed - answer["in_all"]) // 2
            self.speeds.record(
                device, steps, answer["computing"], receiving, max(0, elapsed - receiving - answer["computing"])
            )
            computing = min(answer["computing"], self.now - self._job_since[device])
            comparing = round(computing * comparison / steps)
            self.executor.deliver(device, ticket, answer.get("upload"))
            self._has_trained.add(device)
            del self._pool.failures[device]
            self._arrived(device, ev.Spans(receiving, comparing, computing - comparing))

        def worked(answer: dict[str, Any]) -> None:
            self._intake.fetch(answer, FollowUp(arrived, functools.partial(self._fail, device), ask, weigh))

        def ask(kind: str, then: Callable[[dict[str, Any]], None], **order: Any) -> None:
            self._await(device, kind, 0, then, ticket=next(self._tickets), pacing=[0, 0, 0], **order)

        def weigh() -> Receipt:
            sizes, staleness = self._work.sizes, self.coordinator.weigh(device)
            return Receipt(job.share, sizes[device] / sum(sizes), staleness, self.coordinator.version, len(sizes))

        kind, then = ("work", worked) if job.steps else ("offer", offer_arrived)
        self._await(device, kind, job.steps + comparison, then, ticket=ticket, job=list(job), pacing=pacing, **content)

    def _await(
        self, device: int, kind: str, steps: float, then: Callable[[dict[str, Any]], None], **order: Any
    ) -> None:
        down, step, up = order["pacing"]
        usual = steps * max(self.speeds.step_time(device), step) + max(
            sum(self.speeds.transfer_times(device)), down + up
        )
        seconds = self._timeout + _SLACK * usual / ev.NANOSECONDS
        self._awaited[device] = self._pool.calls.ask(device, kind, seconds, **order), then

    def _pacing(self, device: int, offer: bool = False) -> list[int]:
        up = self._work.offer_time if offer else self._work.upload_time
        planned = [self._download_time(device), super()._step_time(device), up[device]]
        return planned if self._pool.imitates else [0, 0, 0]

    def _step_time(self, device: int, ahead: int = 0) -> int:
        return max(1, round(self.speeds.step_time(device)))

    def _computing(self, device: int, elapsed: int) -> int:
        return min(elapsed, self._work.steps[device] * self._step_time(device))

    def _fail(self, device: int, cause: str) -> None:
        self._pool.fail(device, cause)
        self._awaited.pop(device, None)
        self.executor.worker_lost(device)
        self._with_copy.discard(device)
        self._check_who_is_online()

    def doing(self, device: int) -> str:
        """Of a device that is online."""
        if device in self.coordinator.gate.held or device in self._idle_since:
            return "held"
        return "training" if device in self._job_since else "waiting"

    def _check_who_is_online(self) -> None:
        """A device is online when its worker is up and the availability table has it so."""
        wanted, coming = set(), []
        for device in range(len(self._work.sizes)):
            switches = self._work.switches.get(device, [0])
            passed = bisect.bisect_right(switches, self.now)
            coming += switches[passed : passed + 1]
            if passed % 2 and device not in self._pool.away and device not in self._retired:
                wanted.add(device)
        before, self._online, self._next_switch = self._online, wanted, min(coming, default=None)
        for device in sorted(before - wanted):
            self.coordinator.leave(device)
        for device in sorted(wanted - before):
            self.coordinator.join(device)

    def state(self) -> dict[str, Any]:
        jobs = list(self._job_since.items())
        return super().state() | {"online": sorted(self._online), "job_since": jobs, "speeds": self.speeds.state()}

    def restore(self, state: dict[str, Any]) -> None:
        """The workers are new: jobs in flight start again, and extra updates and copies of the model are gone."""
        super().restore(state)
        self.speeds.restore(state["speeds"])
        self._online, self._job_since = set(state["online"]), dict(state["job_since"])
        self._with_copy.clear()
        gate = self.coordinator.gate
        for device in sorted(gate.clocks.keys() - (gate.held - self._extra_jobs)):
            self.interrupt(device)
            self.coordinator.take_back_job(device)
            self._start_soon(device)
