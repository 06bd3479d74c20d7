"""The gate of stale synchronous parallel (SSP) training."""

from collections import Counter
from typing import Any


class Gate:
    """Holds a device while it leads the slowest device at work by `threshold` updates.

    A device's *clock* counts its regular updates, and its *lead* is its clock minus the lowest clock. Devices enter at
    the lowest clock, so that clock never falls. All held devices therefore have the same clock, and they are released
    together when the lowest clock rises.
    """

    def __init__(self, threshold: int | None) -> None:
        self.threshold = threshold
        self.lowest = 0
        self.clocks: dict[int, int] = {}
        self.held: set[int] = set()
        self._devices_at: Counter[int] = Counter()  # the number of devices at each clock

    def lead(self, device: int) -> int:
        return self.clocks[device] - self.lowest

    def enter(self, device: int, lead: int = 0) -> None:
        self.clocks[device] = self.lowest + lead
        self._devices_at[self.lowest + lead] += 1

    def exit(self, device: int) -> None:
        self.held.discard(device)
        self._vacate(self.clocks.pop(device))

    def tick(self, device: int) -> None:
        """Advance the device's clock by one update."""
        clock = self.clocks[device]
        self.clocks[device] = clock + 1
        self._devices_at[clock + 1] += 1
        self._vacate(clock)

    def pin(self) -> None:
        """Keep the lowest clock from rising, as if a device stayed there."""
        self._devices_at[self.lowest] += 1

    def move_pin(self) -> None:
        """Let the pinned clock rise by one."""
        self._devices_at[self.lowest + 1] += 1
        self._vacate(self.lowest)

    def must_hold(self, device: int) -> bool:
        return self.threshold is not None and self.lead(device) >= self.threshold

    def release(self) -> list[int]:
        """Release the held devices if their lead has fallen below the threshold, and return them in order."""
        if not self.held or self.must_hold(next(iter(self.held))):
            return []
        released, self.held = sorted(self.held), set()
        return released

    def _vacate(self, clock: int) -> None:
        """Remove one device from this clock, and raise the lowest clock if none is left there."""
        self._devices_at[clock] -= 1
        if not self._devices_at[clock]:
            del self._devices_at[clock]
            while self._devices_at and self.lowest not in self._devices_at:
                self.lowest += 1

    def state(self) -> dict[str, Any]:
        return {"lowest": self.lowest, "clocks": list(self.clocks.items()), "held": sorted(self.held)}

    def restore(self, state: dict[str, Any]) -> None:
        self.lowest = state["lowest"]
        self.clocks = dict(state["clocks"])
        self.held = set(state["held"])
        self._devices_at = Counter(self.clocks.values())
