"""Keeps the processes of a run on several hosts in step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

# Agreeing takes a collective operation, so several hosts do it only once in this many moments.
_MOMENTS_BETWEEN_AGREEMENTS = 32


def is_first_host() -> bool:
    return jax.process_index() == 0


def highest_of_all_hosts(*values: int) -> list[int]:
    """Return the maximum of each value over all hosts. Every host must call this at the same point."""
    if jax.process_count() == 1:
        return list(values)
    return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), axis=0).tolist()


def from_all_hosts(local: bytes) -> list[bytes]:
    """Return every host's bytes. Every host must call this at the same point."""
    lengths = multihost_utils.process_allgather(np.int32(len(local))).ravel()
    rows = multihost_utils.process_allgather(np.frombuffer(local.ljust(lengths.max()), np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


class SaveTimer:
    """Tells the host loop when a checkpoint is due, and whether SIGINT or SIGTERM has asked the run to end."""

    def __init__(self, every: float) -> None:
        self._every = every
        self._last_save = time.monotonic()
        self._signal = self._moments = 0
        self._interval = 1 if jax.process_count() == 1 else _MOMENTS_BETWEEN_AGREEMENTS

    def check(self) -> list[int]:
        """Return whether a save is due, and the signal's number or 0."""
        self._moments += 1
        if self._moments % self._interval:
            return [False, 0]
        return highest_of_all_hosts(time.monotonic() - self._last_save >= self._every, self._signal)

    def saved(self) -> None:
        self._last_save = time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Record SIGINT and SIGTERM for `check`. A second signal of the same kind has its usual effect."""

        def note(number: int, _: Any) -> None:
            self._signal = number
            signal.signal(number, before[number])

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before: dict[int, Any] = {number: signal.signal(number, note) or signal.SIG_DFL for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
