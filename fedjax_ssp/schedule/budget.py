"""Limits on each device's steps or updates, which enforce a privacy budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fedjax_ssp.schedule import events as ev

_NO_LIMIT = 2**62


class Budget:
    """What each device has spent of its cap. Without `caps` there is no limit.

    Under DP-SGD the caps count steps, which are spent when their job starts, even if the job is lost. Under
    device-level privacy they count the updates that arrive.
    """

    def __init__(self, caps: Sequence[int] | None, counts_steps: bool, comparison_cost: int) -> None:
        self.caps = list(caps or ())
        self.spent = [0] * len(self.caps)
        self._counts_steps = counts_steps
        self._comparison_cost = comparison_cost  # in steps

    def record(self, event: ev.Event) -> None:
        match event:
            case ev.Download() if self._counts_steps:
                self.spent[event.device] += event.steps + self._comparison_cost * event.compares
            case ev.Release() if self._counts_steps:
                self.spent[event.device] += event.extra_steps
            case ev.Arrival() if not self._counts_steps:
                self.spent[event.device] += 1

    def is_spent(self, device: int) -> bool:
        return bool(self.caps) and self.spent[device] >= self.caps[device]

    def steps_left(self, device: int, compares: bool) -> int:
        """Return the steps that the device may still take, after paying for a loss comparison if it `compares`."""
        if not (self.caps and self._counts_steps):
            return _NO_LIMIT
        return max(0, self.caps[device] - self.spent[device] - self._comparison_cost * compares)

    def allow(self, device: int, steps: int) -> None:
        """Set the device's cap so that it has this many steps left."""
        self.caps[device] = self.spent[device] + steps

    @contextmanager
    def forfeiting(self, device: int, steps: int) -> Iterator[None]:
        """Leave the device exactly `steps` fewer steps than it had, whatever is recorded within the context."""
        left = self.steps_left(device, compares=False)
        yield
        if steps and self.caps and self._counts_steps:
            self.allow(device, left - steps)

    def state(self) -> dict[str, Any]:
        return {"spent": list(self.spent)} if self.caps else {}

    def restore(self, state: dict[str, Any]) -> None:
        spent = state.get("spent", ())
        self.spent[: len(spent)] = spent
