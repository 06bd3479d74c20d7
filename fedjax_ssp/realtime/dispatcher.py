"""The real clock: it carries the coordinator's orders to the devices, and their answers back."""

import bisect
import time
from collections.abc import Callable, Iterable
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.executors.device import Job
from fedjax_ssp.executors.local_server import LocalServer
from fedjax_ssp.fleet.measured import Speeds
from fedjax_ssp.realtime.calls import Calls
from fedjax_ssp.realtime.pool import WorkerPool
from fedjax_ssp.realtime.recovery import Recovery
from fedjax_ssp.realtime.worker import Pacing, Reply
from fedjax_ssp.timing import events as ev
from fedjax_ssp.timing.coordinator import Coordinator
from fedjax_ssp.timing.draws import jittered
from fedjax_ssp.timing.pace import Pace
from fedjax_ssp.timing.workload import Workload

# A job is late after `runtime.timeout` plus this many times its usual length.
_SLACK = 3
# So many time-outs with nobody online end the run.
_DESERTED_AFTER = 10


class Dispatcher:
    """Runs in one thread, so only it ever changes the global model. `play` applies events to `server`."""

    def __init__(
        self,
        config: Config,
        pace: Pace,
        workload: Workload,
        pool: WorkerPool,
        server: LocalServer,
        speeds: Speeds,
        play: Callable[[Iterable[ev.Event]], None],
    ) -> None:
        turn = config.fleet.turn or pace.default_turn
        self.coordinator = Coordinator(self, pace, workload.sizes, workload.slots, turn, config.seed)
        self.now = 0
        self._config, self._pace, self._work = config, pace, workload
        self._pool, self._server, self.speeds, self._play = pool, server, speeds, play
        self._calls = Calls(self._fail)
        self._recovery = Recovery(pool, self._calls, lambda _: self._check_hours())
        self._origin: int | None = None
        self._events: list[ev.Event] = []
        self._ticket = 0
        self._online: set[int] = set()
        self._ready: dict[int, int] = {}  # devices about to download, with their extra steps
        self._job_since: dict[int, int] = {}
        self._held_since: dict[int, int] = {}
        self._holds: dict[int, Callable[[], Any]] = {}  # how to ask for the outcome of each hold
        self._kept: dict[int, int] = {}  # the job that each device can go on from
        self._seating_due = False
        self._deadline: tuple[int, int] | None = None  # the time, and the server version that it is for
        self._next_switch: int | None = 0
        self._last_company = 0

    def step(self, until: int) -> list[ev.Event]:
        """Wait for something to happen, but not beyond `until`, and return what did."""
        if self._origin is None:
            self._origin = time.monotonic_ns() - self.now
        elif not self._ready:
            timers = (until, self._next_switch, self._deadline and self._deadline[0])
            soonest = min(timer for timer in timers if timer is not None)
            self._calls.wait(max(0, soonest + self._origin - time.monotonic_ns()) / ev.NANOSECONDS)
            self.now = max(self.now + 1, time.monotonic_ns() - self._origin)
        self._calls.settle()
        if self._deadline and self._deadline[0] <= self.now:
            (_, version), self._deadline = self._deadline, None
            if version == self.coordinator.version:
                self.coordinator.pass_deadline()
        if self._next_switch is not None and self._next_switch <= self.now:
            self._check_hours()
        self._recovery.look_for_nodes()
        if self._seating_due:
            self._seating_due = False
            self.coordinator.seat()
        for device in sorted(self._ready):
            self._download(device, self._ready.pop(device))
        if self._online or self._next_switch is not None or self._recovery.starting:
            self._last_company = self.now
        events, self._events = self._events, []
        return events

    @property
    def deserted(self) -> bool:
        patience = _DESERTED_AFTER * self._config.runtime.timeout if self._recovery.hopeful else 0
        return self.now - self._last_company > ev.nanoseconds(patience)

    def present(self) -> list[int]:
        return [device for device in self._pool.actors if device not in self._recovery.away]

    def unfinished(self, time: int) -> list[ev.Event]:
        """Estimates, from the speeds measured so far."""
        return [*(self._lost_job(one) for one in self._job_since), *(self._lost_hold(one) for one in self._held_since)]

    def emit(self, event: ev.Event) -> None:
        self._play([event])
        self._events.append(event)

    def hold(self, device: int) -> None:
        self._held_since[device] = self.now
        self.emit(ev.Hold(self.now, device))
        if self._pace.max_extra_steps and device in self._kept:
            iteration, ticket, actor = self.coordinator.iteration(device), self._new_ticket(), self._pool.actors[device]
            job = Job(device, iteration, 0, self._pace.max_extra_steps, 0, 0.0)
            order = (ticket, job, self._pacing(device, self._kept[device]))
            actor.hold.remote(*order)

            def end_and_ask() -> Any:
                actor.interrupt.remote(ticket + 1)
                return actor.hold.remote(*order)

            self._holds[device] = end_and_ask

    def go_on(self, device: int) -> None:
        def released(steps: int, computing: int) -> None:
            if device in self._held_since:
                self.emit(ev.Release(self.now, device, steps, min(computing, self.now - self._held_since.pop(device))))
            self._ready[device] = steps

        if end_and_ask := self._holds.pop(device, None):
            self._calls.make(device, end_and_ask, lambda reply: released(*reply[:2]), self._patience(device, 1))
        else:
            released(0, 0)

    def interrupt(self, device: int) -> None:
        if device in self._pool.actors:
            self._pool.actors[device].interrupt.remote(self._new_ticket())
        self._calls.abandon(device)
        if device in self._held_since:
            self.emit(self._lost_hold(device))
        if device in self._job_since:
            self.emit(self._lost_job(device))
        for entries in (self._ready, self._job_since, self._held_since, self._holds, self._kept):
            entries.pop(device, None)

    def more_arrivals_now(self) -> bool:
        return False

    def need_seating(self) -> None:
        self._seating_due = True

    def _download(self, device: int, extra_steps: int) -> None:
        self._job_since[device] = self.now
        if extra_steps and self._pace.judge == "server":
            self._offer(device, extra_steps)
            return
        event = self.coordinator.download(device, self._work.steps[device], extra_steps)
        job = Job(device, event.iteration, event.steps, extra_steps, event.updates, event.share)
        pacing, comparison = self._pacing(device, job.iteration), self._work.comparison_steps * bool(extra_steps)
        sent, steps = time.monotonic_ns(), job.steps + comparison
        order = (self._new_ticket(), job, *self._server.download(device), pacing, steps)

        def arrived(reply: Reply) -> None:
            # What the device did not spend itself went on the two transfers, which are taken to be alike.
            receiving = pacing.download + max(0, time.monotonic_ns() - sent - reply.in_all) // 2
            sending = max(0, time.monotonic_ns() - sent - receiving - reply.computing)
            self.speeds.record(device, steps, reply.computing, receiving, sending)
            self._recovery.succeeded(device)
            computing = min(reply.computing, self.now - self._job_since.pop(device))
            comparing = round(computing * comparison / steps)
            self._server.deliver(device, reply.content)
            self._kept[device] = job.iteration
            self.coordinator.arrive(device, ev.Spans(receiving, comparing, computing - comparing))

        actor = self._pool.actors[device]
        self._calls.make(device, lambda: actor.work.remote(*order), arrived, self._patience(device, steps))
        version = self.coordinator.version
        if self._pace.deadline is not None and (self._deadline is None or self._deadline[1] != version):
            self._deadline = (self.now + ev.nanoseconds(self._pace.deadline), version)

    def _offer(self, device: int, extra_steps: int) -> None:
        job = Job(device, self.coordinator.iteration(device), 0, extra_steps, 0, self.coordinator.share(device))
        self.emit(ev.Offer(self.now, device, job.iteration, job.share, extra_steps))
        actor, order = self._pool.actors[device], (self._new_ticket(), job, self._pacing(device, job.iteration))

        def arrived(reply: Reply) -> None:
            del self._job_since[device]
            self._server.deliver_offer(device, reply.content)
            self.emit(ev.OfferArrival(self.now, device))
            self._ready[device] = 0

        self._calls.make(device, lambda: actor.offer.remote(*order), arrived, self._patience(device, 0))

    def _fail(self, device: int, cause: str) -> None:
        self._recovery.failed(device, cause)
        self._check_hours()

    def _check_hours(self) -> None:
        """A device is online when its process is up and the availability table has it so."""
        wanted, coming = set(), []
        for device in range(len(self._work.sizes)):
            switches = self._work.switches.get(device, [0])
            passed = bisect.bisect_right(switches, self.now)
            coming += switches[passed : passed + 1]
            if passed % 2 and device not in self._recovery.away:
                wanted.add(device)
        before, self._online, self._next_switch = self._online, wanted, min(coming, default=None)
        for device in sorted(before - wanted):
            self.coordinator.leave(device)
        for device in sorted(wanted - before):
            self.coordinator.join(device)

    def _new_ticket(self) -> int:
        self._ticket += 2  # the one between ends a hold
        return self._ticket

    def _pacing(self, device: int, iteration: int) -> Pacing:
        work, config = self._work, self._config
        if not self._pool.imitates:
            return Pacing()
        step = jittered(work.step_time[device], config.fleet.jitter, config.seed, device, iteration)
        return Pacing(work.download_time[device], step, work.upload_time[device])

    def _patience(self, device: int, steps: float) -> float:
        pacing = self._pacing(device, self.coordinator.iteration(device) - 1)
        transfers = max(sum(self.speeds.transfer_times(device)), pacing.download + pacing.upload)
        usual = steps * max(self.speeds.step_time(device), pacing.step) + transfers
        return self._config.runtime.timeout + _SLACK * usual / ev.NANOSECONDS

    def _lost_job(self, device: int) -> ev.Drop:
        longest = round(self._work.steps[device] * self.speeds.step_time(device))
        return ev.Drop(self.now, device, min(self.now - self._job_since[device], longest))

    def _lost_hold(self, device: int) -> ev.Release:
        step_time = max(1, round(self.speeds.step_time(device)))
        steps = min((self.now - self._held_since[device]) // step_time, self._pace.max_extra_steps)
        return ev.Release(self.now, device, steps, steps * step_time)

    def state(self) -> dict[str, Any]:
        return {
            "coordinator": self.coordinator.state(),
            "now": self.now,
            "online": sorted(self._online),
            "job_since": list(self._job_since.items()),
            "held_since": list(self._held_since.items()),
            "speeds": self.speeds.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """The devices' processes are new: jobs in flight start again, and extra updates are gone."""
        self.coordinator.restore(state["coordinator"])
        self.speeds.restore(state["speeds"])
        self.now, self._online, self._last_company = state["now"], set(state["online"]), state["now"]
        self._job_since, self._held_since = dict(state["job_since"]), dict(state["held_since"])
        for device in sorted(self.coordinator.gate.clocks.keys() - self.coordinator.gate.held):
            self.interrupt(device)
            self.coordinator.take_back_job(device)
            self._ready[device] = 0
