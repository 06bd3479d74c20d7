"""One direction of the server's own link."""

from collections.abc import Callable


class ServerLink:
    """It carries one transfer at a time, in the order of their starts. `ends(device, time)` is told of each."""

    def __init__(self, ends: Callable[[int, int], None]) -> None:
        self._ends = ends
        self.queue: dict[int, int] = {}  # how long each device's transfer takes, the one being carried first

    def add(self, device: int, duration: int, now: int) -> None:
        self.queue[device] = duration
        if len(self.queue) == 1:
            self._ends(device, now + duration)

    def remove(self, device: int, now: int) -> None:
        """Its transfer, if it has one, is over or given up."""
        was_first = next(iter(self.queue), None) == device
        self.queue.pop(device, None)
        if was_first and self.queue:
            following, duration = next(iter(self.queue.items()))
            self._ends(following, now + duration)
