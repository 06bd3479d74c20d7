"""The staleness gate."""

from collections import Counter
from typing import Any


class Gate:
    """Keeps the clocks of the devices at work, and holds those that lead by `threshold`.

    Devices enter at the lowest clock, so it never falls. Every held device therefore has
    the same clock, and all go on together when the lowest one rises.
    """

    def __init__(self, threshold: int | None) -> None:
        self.threshold = threshold
        self.lowest = 0
        self.clocks: dict[int, int] = {}
        self.held: set[int] = set()
        self._devices_at: Counter[int] = Counter()

    def lead(self, device: int) -> int:
        return self.clocks[device] - self.lowest

    def enter(self, device: int, lead: int = 0) -> None:
        self.clocks[device] = self.lowest + lead
        self._devices_at[self.lowest + lead] += 1

    def exit(self, device: int) -> None:
        self.held.discard(device)
        self._vacate(self.clocks.pop(device))

    def tick(self, device: int) -> None:
        clock = self.clocks[device]
        self.clocks[device] = clock + 1
        self._devices_at[clock + 1] += 1
        self._vacate(clock)

    def pin(self) -> None:
        """Keep the lowest clock where it is, as a device there would."""
        self._devices_at[self.lowest] += 1

    def move_pin(self) -> None:
        self._devices_at[self.lowest + 1] += 1
        self._vacate(self.lowest)

    def must_hold(self, device: int) -> bool:
        return self.threshold is not None and self.lead(device) >= self.threshold

    def release(self) -> list[int]:
        """Let the held devices go if their lead has fallen, and return them in order."""
        if not self.held or self.must_hold(next(iter(self.held))):
            return []
        released, self.held = sorted(self.held), set()
        return released

    def _vacate(self, clock: int) -> None:
        self._devices_at[clock] -= 1
        if not self._devices_at[clock]:
            del self._devices_at[clock]
            while self._devices_at and self.lowest not in self._devices_at:
                self.lowest += 1

    def state(self) -> dict[str, Any]:
        return {"lowest": self.lowest, "clocks": list(self.clocks.items()), "held": sorted(self.held)}

    def restore(self, state: dict[str, Any]) -> None:
        self.lowest, self.clocks, self.held = state["lowest"], dict(state["clocks"]), set(state["held"])
        self._devices_at = Counter(self.clocks.values())
