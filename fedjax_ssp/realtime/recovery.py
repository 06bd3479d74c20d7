"""Brings failed devices back, each in a new process."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from fedjax_ssp.errors import InputError
from fedjax_ssp.realtime.calls import Calls
from fedjax_ssp.realtime.pool import WorkerPool

_ATTEMPTS = 3
_LOOK_SECONDS = 1.0
_START_SECONDS = 600
_log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, pool: WorkerPool, calls: Calls, on_return: Callable[[int], None]) -> None:
        self.away: set[int] = set()
        self._pool, self._calls, self._on_return = pool, calls, on_return
        self._failures: Counter[int] = Counter()  # since the device's last update
        self._unplaced: set[int] = set()
        self._next_look = 0.0

    @property
    def starting(self) -> bool:
        return any(device in self._calls for device in self.away)

    @property
    def hopeful(self) -> bool:
        """Whether a device is waiting for its node."""
        return bool(self._unplaced)

    def failed(self, device: int, cause: str) -> None:
        self._pool.dismiss(device)
        self.away.add(device)
        self._failures[device] += 1
        again = self._failures[device] <= _ATTEMPTS
        outlook = "It may rejoin." if again else "It is left out from now on."
        _log.warning("%s has failed: %s. %s", self._pool.describe(device), cause.rstrip("."), outlook)
        if again:
            self._unplaced.add(device)

    def succeeded(self, device: int) -> None:
        del self._failures[device]

    def look_for_nodes(self) -> None:
        if self._unplaced and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            for device in sorted(self._unplaced):
                if self._pool.spawn(device):
                    self._unplaced.remove(device)
                    self._open(device) if self._pool.sites else self._prepare(device)

    def _open(self, device: int) -> None:
        def opened(summary: Any) -> None:
            if isinstance(summary, InputError):
                self.failed(device, str(summary))
            elif summary.digest != self._pool.summaries[device].digest:
                self.failed(device, "its data file has changed")
            else:
                self._prepare(device)

        self._calls.make(device, lambda: self._pool.open(device), opened, _START_SECONDS)

    def _prepare(self, device: int) -> None:
        def prepared(_: Any) -> None:
            self.away.remove(device)
            _log.info("%s is back.", self._pool.describe(device))
            self._on_return(device)

        self._calls.make(device, lambda: self._pool.prepare(device), prepared, _START_SECONDS)
