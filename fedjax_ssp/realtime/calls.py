"""The calls that the coordinator is waiting on, at most one a device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from fedjax_ssp.realtime.pool import brief

_RETRY_SECONDS = 0.05


@dataclass
class _Call:
    send: Callable[[], Any]
    on_answer: Callable[[Any], None]
    deadline: float
    reference: Any
    not_before: float = 0.0


class Calls:
    """A call has one outcome, however often it is sent: its answer, or the device's failure."""

    def __init__(self, on_failure: Callable[[int, str], None]) -> None:
        self._on_failure = on_failure
        self._open: dict[int, _Call] = {}

    def __contains__(self, device: int) -> bool:
        return device in self._open

    def make(self, device: int, send: Callable[[], Any], on_answer: Callable[[Any], None], seconds: float) -> None:
        self._open[device] = _Call(send, on_answer, time.monotonic() + seconds, send())

    def abandon(self, device: int) -> None:
        self._open.pop(device, None)

    def wait(self, seconds: float) -> None:
        """Until an answer is there, or for so long."""
        if references := [call.reference for call in self._open.values() if call.reference]:
            ray.wait(references, timeout=seconds)
        else:
            time.sleep(seconds)

    def settle(self) -> None:
        """Act on every answer, error and time-out, by ascending device."""
        calls, now = sorted(self._open.items()), time.monotonic()
        references = [call.reference for _, call in calls if call.reference]
        ready = set(ray.wait(references, num_returns=len(references), timeout=0)[0]) if references else set()
        for device, call in calls:
            if self._open.get(device) is not call:
                continue  # an earlier answer closed the round without it
            if call.reference in ready:
                self._read(device, call)
            elif now > call.deadline:
                self._fail(device, "it did not answer in time (runtime.timeout)")
            elif call.reference is None and now >= call.not_before:
                call.reference = call.send()

    def _read(self, device: int, call: _Call) -> None:
        try:
            answer = ray.get(call.reference)
        except ActorUnavailableError:
            call.reference, call.not_before = None, time.monotonic() + _RETRY_SECONDS
        except RayError as error:
            self._fail(device, brief(error))
        else:
            del self._open[device]
            call.on_answer(answer)

    def _fail(self, device: int, cause: str) -> None:
        del self._open[device]
        self._on_failure(device, cause)
