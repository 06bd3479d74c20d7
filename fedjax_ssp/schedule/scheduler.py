"""The rules of who is at work, who may go on and when the server applies. It has no clock of its own."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from fedjax_ssp.schedule import events as ev
from fedjax_ssp.schedule.balance import Balance
from fedjax_ssp.schedule.gate import Gate
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.waiting import Waiting


class Devices(Protocol):
    """What the coordinator tells the devices, be they virtual or real."""

    now: int

    def emit(self, event: ev.Event) -> None: ...

    def hold(self, device: int) -> None:
        """The device is at the gate."""

    def go_on(self, device: int) -> None:
        """The device may start its next iteration."""

    def interrupt(self, device: int) -> None:
        """The device's job or hold ends, and its work is lost."""

    def sum_closed(self) -> None:
        """Devices for which `has_room` was false may ask again."""

    def set_deadline(self, time: int) -> None:
        """Call `pass_deadline` then, unless it has become void."""

    def more_arrivals_now(self) -> bool:
        """Whether another upload ends in this very instant."""

    def need_seating(self) -> None:
        """Call `seat` once this instant's departures and joins are over."""


class Scheduler:
    def __init__(
        self, devices: Devices, pace: Pace, sizes: Sequence[int], slots: int, turn: int, seed: int, balances: bool
    ) -> None:
        self._balance = Balance(sizes) if balances else None
        self.pace, self.slots = pace, slots
        self._devices, self._sizes, self._turn = devices, sizes, turn
        self.gate = Gate(1 if pace.rounds else pace.threshold)
        self.updates = 0
        self.version = 0
        self.unapplied: list[int] = []  # the senders of the open round or buffer
        self._reported: set[int] = set()
        self._waiting = Waiting(seed)
        self._handing_over: list[int] = []
        self._examples_at_work = 0
        self._iterations = [0] * len(sizes)
        self._turn_ends: dict[int, int] = {}  # the iteration with which a device's turn ends
        self._jobs: dict[int, tuple[float, int]] = {}  # share and server version at the download
        self._overdue = False
        self._applies_at_once = not pace.rounds and pace.buffer is None

    def share(self, device: int) -> float:
        if self._balance:
            return self._balance.weight(device, self._examples_at_work)
        return self._sizes[device] / self._examples_at_work

    def iteration(self, device: int) -> int:
        return self._iterations[device]

    def join(self, device: int) -> None:
        self._devices.emit(ev.Join(self._devices.now, device))
        self._waiting.add(device)
        self._devices.need_seating()

    def leave(self, device: int) -> None:
        self._waiting.discard(device)
        if device in self._handing_over:
            self._handing_over.remove(device)
        at_work = device in self.gate.clocks
        if at_work:
            self._end_turn(device)
        self._devices.emit(ev.Leave(self._devices.now, device))
        if at_work:
            self._check_gate()

    def seat(self) -> None:
        """Give the free slots to waiting devices, at random."""
        chosen, self._handing_over = self._waiting.swap(self._handing_over), []
        while self._waiting and len(self.gate.clocks) + len(chosen) < self.slots:
            chosen.append(self._waiting.draw())
        for device in sorted(chosen):
            self._start_turn(device)

    def steps(self, device: int, usual: int) -> int:
        """Of the regular job that the device is about to start."""
        return usual

    def has_room(self, device: int, is_extra: bool) -> bool:
        """Whether the open sum would take the device's next update."""
        return True

    def weigh(self, device: int) -> int:
        """Return the staleness of the device's update before its upload. It stands from now on."""
        raise NotImplementedError

    def _staleness(self, device: int, version: int) -> int:
        return self.version - version

    def download(self, device: int, steps: int, extra_steps: int, difference: bool, extra: bool) -> ev.Download:
        share, iteration = self.share(device), self._iterations[device]
        self._iterations[device] += 1
        self._turn_ends[device] += extra  # a turn is of regular jobs
        self._jobs[device] = (share, self.version)
        job = iteration, self.gate.lead(device), share, self.updates, steps, extra_steps, difference, extra
        self._devices.emit(event := ev.Download(self._devices.now, device, *job))
        return event

    def take_back_job(self, device: int) -> None:
        """The device's job, if it has one, will start again as the same iteration."""
        if self._jobs.pop(device, None):
            self._iterations[device] -= 1

    def arrive(self, device: int, spans: ev.Spans) -> None:
        share, version = self._jobs.pop(device)
        self._tick(device)
        lead, staleness, at_once = self.gate.lead(device), self._staleness(device, version), self._applies_at_once
        self._devices.emit(ev.Arrival(self._devices.now, device, lead, share, staleness, at_once, *spans))
        if at_once:
            self.updates += 1
            self.version += 1
        else:
            self.unapplied.append(device)
            if self.pace.rounds:
                self._reported.add(device)
            elif self._is_full():
                self._commit()
        held = self.gate.must_hold(device)
        if held:
            self._hold(device)
        self._check_gate(None if held else device)

    def _tick(self, device: int) -> None:
        self.gate.tick(device)
        if self._balance:
            self._balance.count(device, self._examples_at_work)

    def arrive_extra(self, device: int, spans: ev.Spans) -> None:
        share, version = self._jobs.pop(device)
        arrival = self.gate.lead(device), share, self._staleness(device, version), self._applies_at_once, *spans
        self._devices.emit(ev.Arrival(self._devices.now, device, *arrival, extra=True))
        self.version += self._applies_at_once

    def _is_full(self) -> bool:
        return len(self.unapplied) == self.pace.buffer

    def is_void(self, deadline_version: int) -> bool:
        """Whether a deadline that was set at this version no longer matters."""
        return deadline_version != self.version

    def pass_deadline(self) -> None:
        """Close the round now or, if nothing has arrived, at its first arrival."""
        self._overdue = True
        self._check_gate()

    def _check_gate(self, passing: int | None = None) -> None:
        if self.pace.rounds and self.unapplied and self._round_is_over():
            self._close_round()
        free = self.gate.release()
        for device in free if passing is None else sorted([*free, passing]):
            self._let_through(device)

    def _let_through(self, device: int) -> None:
        if self._waiting and self._iterations[device] >= self._turn_ends[device]:
            self._end_turn(device)
            self._handing_over.append(device)
        else:
            self._go_on(device)

    def _go_on(self, device: int) -> None:
        self._devices.go_on(device)

    def _round_is_over(self) -> bool:
        quorum = math.ceil(len(self.gate.clocks) / (1 + self.pace.over_selection) - 1e-9)
        over = self._overdue or not self._jobs or len(self.gate.held) >= quorum
        # Otherwise a tie would always drop the devices with the highest indices.
        return over and not self._devices.more_arrivals_now()

    def _stragglers(self) -> list[int]:
        return sorted(self._jobs)

    def _close_round(self) -> None:
        for straggler in self._stragglers():
            self._jobs.pop(straggler, None)
            self._devices.interrupt(straggler)
            self.gate.tick(straggler)
            self.gate.held.add(straggler)
        self._commit()

    def _commit(self) -> None:
        self.updates += len(self.unapplied)
        self.version += 1
        self.unapplied, self._reported, self._overdue = [], set(), False
        self._devices.emit(ev.Commit(self._devices.now, None, self.updates))

    def _hold(self, device: int) -> None:
        self.gate.held.add(device)
        self._devices.hold(device)

    def _start_turn(self, device: int) -> None:
        # A device that returns in a round to which it has reported waits, or it would count twice.
        reported = device in self._reported
        self.gate.enter(device, lead=int(reported))
        self._examples_at_work += self._sizes[device]
        self._turn_ends[device] = self._iterations[device] + self._turn
        self._devices.emit(ev.StartTurn(self._devices.now, device, self.gate.clocks[device]))
        if reported:
            self._hold(device)
        else:
            self._go_on(device)

    def _end_turn(self, device: int) -> None:
        self._devices.interrupt(device)
        self._jobs.pop(device, None)
        self.gate.exit(device)
        self._examples_at_work -= self._sizes[device]
        del self._turn_ends[device]
        self._devices.emit(ev.EndTurn(self._devices.now, device))
        self._devices.need_seating()

    def state(self) -> dict[str, Any]:
        return {
            "gate": self.gate.state(),
            "waiting": self._waiting.state(),
            "updates": self.updates,
            "version": self.version,
            "unapplied": list(self.unapplied),
            "overdue": self._overdue,
            "iterations": list(self._iterations),
            "turn_ends": list(self._turn_ends.items()),
            "jobs": list(self._jobs.items()),
        } | ({"balance": self._balance.state()} if self._balance else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.gate.restore(state["gate"])
        self._waiting.restore(state["waiting"])
        self.updates, self.version, self._overdue = state["updates"], state["version"], state["overdue"]
        self.unapplied, self._iterations[: len(state["iterations"])] = list(state["unapplied"]), state["iterations"]
        self._reported = set(self.unapplied if self.pace.rounds else ())
        self._turn_ends = dict(state["turn_ends"])
        self._jobs = {device: (share, version) for device, (share, version) in state["jobs"]}
        self._examples_at_work = sum(self._sizes[device] for device in self.gate.clocks)
        if self._balance:
            self._balance.restore(state["balance"])
