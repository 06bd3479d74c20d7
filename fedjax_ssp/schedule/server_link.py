"""The server's own network link (`fleet.server_mbps`), which the devices share."""

from collections.abc import Callable


class ServerLink:
    """One direction of the link. It carries one transfer at a time, first come, first served.

    When a transfer's turn begins, the link calls `schedule_end(device, time)` with the time at which it will end.
    """

    def __init__(self, schedule_end: Callable[[int, int], None]) -> None:
        self._schedule_end = schedule_end
        self.queue: dict[int, int] = {}  # device -> duration; the first entry is being carried

    def add(self, device: int, duration: int, now: int) -> None:
        self.queue[device] = duration
        if len(self.queue) == 1:
            self._schedule_end(device, now + duration)

    def remove(self, device: int, now: int) -> None:
        """Remove the device's transfer, if it has one, and begin the next."""
        was_first = next(iter(self.queue), None) == device
        self.queue.pop(device, None)
        if was_first and self.queue:
            following, duration = next(iter(self.queue.items()))
            self._schedule_end(following, now + duration)
