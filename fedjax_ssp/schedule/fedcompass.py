"""FedCompass's scheduler, which gives each device the number of steps that makes it arrive together with others.

A device's *pace* is the duration of its jobs, transfers included, divided by their steps. Its first job has the most
steps, and is applied by itself. Each later job belongs to a group, whose members wait for each other until the group's
latest time. An update that comes after that is applied with whatever the server applies next.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fedjax_ssp.schedule import events as ev
from fedjax_ssp.schedule.scheduler import Scheduler

_NEWEST_JOB_WEIGHT = 0.9
_LATEST = 1.5  # a group waits for up to this multiple of its expected duration


@dataclass
class ArrivalGroup:
    """Devices that should arrive together. The field names are stored in checkpoints."""

    expected: int  # the time at which they should arrive
    latest: int  # the time at which the group closes anyway
    fastest: float  # the lowest of the members' paces
    coming: int = 1  # the number of members that have yet to arrive
    arrived: list[Any] = field(default_factory=list)  # device, share and the server's version at the download


class FedCompassScheduler(Scheduler):
    def __init__(self, fewest_steps: Sequence[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fewest_steps = fewest_steps
        self._paces: dict[int, float] = {}
        self._assignments: dict[int, tuple[int | None, int, int]] = {}  # a device's group, steps and start
        self._groups: dict[int, ArrivalGroup] = {}
        self._groups_made = 0

    def steps(self, device: int, usual: int) -> int:
        return self._assignments[device][1]

    def arrive(self, device: int, spans: ev.Spans) -> None:
        now = self._clock.now
        share, version = self._jobs.pop(device)
        number, steps, start = self._assignments[device]
        pace = (now - start) / steps
        self._paces[device] = _NEWEST_JOB_WEIGHT * pace + (1 - _NEWEST_JOB_WEIGHT) * self._paces.get(device, pace)
        self._tick(device)
        group = None if number is None else self._groups.get(number)
        arrival = self.gate.lead(device), share, self.version - version, False, *spans
        self._clock.emit(ev.Arrival(now, device, *arrival, deferred=group is not None))
        if group:
            group.coming -= 1
            group.arrived.append([device, share, version])
            self._hold(device)
            self._check_gate()
            return
        self.unapplied.append(device)
        if number is None:
            self._commit()
        self._let_through(device)

    def is_void(self, deadline_version: int) -> bool:
        return False

    def pass_deadline(self) -> None:
        self._check_gate()

    def _check_gate(self, passing: int | None = None) -> None:
        for number, group in list(self._groups.items()):
            is_overdue = group.latest <= self._clock.now and not self._clock.more_arrivals_now()
            if not group.coming or is_overdue:
                self._close(self._groups.pop(number))

    def _close(self, group: ArrivalGroup) -> None:
        if not group.arrived:
            return
        for entry in group.arrived:
            self._admit(*entry)
        self._commit()
        for device in sorted((entry[0] for entry in group.arrived), key=self._paces.__getitem__):
            self.gate.held.remove(device)
            self._let_through(device)

    def _admit(self, device: int, share: float, version: int) -> None:
        self._clock.emit(ev.Admit(self._clock.now, device, share, self.version - version))
        self.unapplied.append(device)

    def _go_on(self, device: int) -> None:
        number, steps = None, self._most_steps(device)  # the first job, which measures the pace
        if device in self._paces:
            number, steps = self._join_group(device) or self._new_group(device)
        self._assignments[device] = number, steps, self._clock.now
        super()._go_on(device)

    def _most_steps(self, device: int) -> int:
        return round(self._fewest_steps[device] * (self.pace.step_range or 1))

    def _steps_until(self, device: int, time: float) -> int:
        # One nanosecond is added, so that rounding does not cost a step.
        return math.floor((time + 1 - self._clock.now) / self._paces[device])

    def _join_group(self, device: int) -> tuple[int, int] | None:
        """Join the group that allows the most steps, and return its number and the steps, or None if no group fits."""
        options = [(self._steps_until(device, group.expected), number) for number, group in self._groups.items()]
        allowed = range(self._fewest_steps[device], self._most_steps(device) + 1)
        options = [(steps, number) for steps, number in options if steps in allowed]
        if not options:
            return None
        steps, number = max(options)
        group = self._groups[number]
        group.coming += 1
        group.fastest = min(group.fastest, self._paces[device])
        return number, steps

    def _new_group(self, device: int) -> tuple[int, int]:
        """Start a group, and return its number and the device's steps.

        The group is timed so that the fastest member of another group can join it after its own.
        """
        now = self._clock.now
        pace = self._paces[device]
        most = self._most_steps(device)
        ends = (group.latest + most * group.fastest for group in self._groups.values() if now < group.latest)
        fitting = [steps for end in ends if (steps := self._steps_until(device, end)) <= most]
        steps = max(self._fewest_steps[device], *fitting) if fitting else most
        number = self._groups_made
        self._groups[number] = ArrivalGroup(now + round(steps * pace), now + round(_LATEST * steps * pace), pace)
        self._groups_made += 1
        self._clock.set_deadline(self._groups[number].latest)
        return number, steps

    def _end_turn(self, device: int) -> None:
        number = self._assignments.pop(device)[0]
        if number is not None and (group := self._groups.get(number)):
            if device in self.gate.held:  # its update has arrived, and is not lost
                self._admit(*next(entry for entry in group.arrived if entry[0] == device))
                group.arrived = [entry for entry in group.arrived if entry[0] != device]
            else:
                group.coming -= 1
        super()._end_turn(device)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "paces": list(self._paces.items()),
            "orders": list(self._assignments.items()),
            "groups": [(number, asdict(group)) for number, group in self._groups.items()],
            "groups_made": self._groups_made,
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._paces = dict(state["paces"])
        self._assignments = dict(state["orders"])
        self._groups_made = state["groups_made"]
        self._groups = {number: ArrivalGroup(**group) for number, group in state["groups"]}
