"""What each device may still spend, where a feature caps its steps or its updates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fedjax_ssp.schedule import events as ev

_NO_LIMIT = 2**62


class Budget:
    """Steps are spent when their job starts, whatever becomes of it. With no `caps`, there is no limit."""

    def __init__(self, caps: Sequence[int] | None, counts_steps: bool, comparison: int) -> None:
        """`comparison` is the steps that one costs."""
        self.caps, self.spent = list(caps or ()), [0] * len(caps or ())
        self._counts_steps, self._comparison = counts_steps, comparison

    def record(self, event: ev.Event) -> None:
        match event:
            case ev.Download() if self._counts_steps:
                self.spent[event.device] += event.steps + self._comparison * event.compares
            case ev.Release() if self._counts_steps:
                self.spent[event.device] += event.extra_steps
            case ev.Arrival() if not self._counts_steps:
                self.spent[event.device] += 1

    def is_spent(self, device: int) -> bool:
        return bool(self.caps) and self.spent[device] >= self.caps[device]

    def steps_left(self, device: int, compares: bool) -> int:
        if not (self.caps and self._counts_steps):
            return _NO_LIMIT
        return max(0, self.caps[device] - self.spent[device] - self._comparison * compares)

    @contextmanager
    def forfeiting(self, device: int, steps: int) -> Iterator[None]:
        """Whatever is recorded meanwhile, so many steps fewer are left afterwards."""
        left = self.steps_left(device, compares=False)
        yield
        if steps and self.caps and self._counts_steps:
            self.caps[device] = self.spent[device] + left - steps

    def state(self) -> dict[str, Any]:
        return {"spent": list(self.spent)} if self.caps else {}

    def restore(self, state: dict[str, Any]) -> None:
        spent = state.get("spent", ())
        self.spent[: len(spent)] = spent
