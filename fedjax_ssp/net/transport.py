"""What the real clock asks of a transport."""

import contextlib
import queue
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Endpoint(Protocol):
    """A device's side."""

    def handle(self, message: bytes) -> bytes:
        """Called from several threads at once."""


# device -> its endpoint, made where the device runs
EndpointFactory = Callable[[int], Endpoint]
# A held device is busy with one message while others reach it.
THREADS_A_DEVICE = 6


class Failure(NamedTuple):
    cause: str
    lost: bytes | None = None  # the message to send again, if the device itself may be well


class Transport(Protocol):
    def connect(self, device: int) -> bool:
        """Start a new endpoint for the device. Return False if its machine is not there."""

    def disconnect(self, device: int) -> None:
        """End the device's endpoint. No more answers come from it."""

    def send(self, device: int, message: bytes) -> None:
        """Return at once. Each message gets one answer or one failure."""

    def poll(self, seconds: float) -> list[tuple[int, bytes | Failure]]:
        """The answers so far, by device. Wait this long for the first."""

    def close(self) -> None: ...


def drain(waiting: "queue.SimpleQueue[Any]", seconds: float) -> list[Any]:
    """All that is in the queue. Wait this long for the first."""
    found = []
    with contextlib.suppress(queue.Empty):
        found.append(waiting.get(timeout=seconds))
        while True:
            found.append(waiting.get_nowait())
    return found
