"""Questions to devices over a transport. Each has one outcome, however often it is sent."""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fedjax_ssp.deploy.answers import ANSWERS
from fedjax_ssp.net import wire
from fedjax_ssp.net.transport import Failure, Transport

_RETRY_SECONDS, _GRACE_SECONDS = 0.05, 2


@dataclass
class Call:
    device: int
    kind: str
    message: bytes
    asked_at: float
    deadline: float
    resend_at: float | None = None
    answer: dict[str, Any] | None = None
    failure: str | None = None

    @property
    def is_over(self) -> bool:
        return self.answer is not None or self.failure is not None


class Calls:
    def __init__(self, transport: Transport) -> None:
        self._transport, self._numbers = transport, itertools.count()
        self._open: dict[int, Call] = {}
        self.lost: dict[int, str] = {}  # the devices that have failed, asked or not, with the cause
        self.is_moving: Callable[[int], bool] = lambda device: False  # whether a long message is on its way
        self.on_answer: Callable[[int, dict[str, Any]], None] = lambda device, answer: None

    def ask(self, device: int, kind: str, seconds: float, **arguments: Any) -> Call:
        """`kind` is a method of `Worker`. The caller need not wait for the answer."""
        number = next(self._numbers)
        message = wire.encode({"call": number, "kind": kind, "arguments": arguments})
        self._open[number] = call = Call(device, kind, message, now := time.monotonic(), now + seconds)
        self._transport.send(device, message)
        return call

    def listen(self, seconds: float) -> None:
        """Note every answer, failure and time-out. Wait so long if there is none."""
        for device, answer in self._transport.poll(seconds):
            if not isinstance(answer, Failure):
                self._read(device, answer)
            elif answer.lost is None:
                self.fail(device, answer.cause.strip().partition("\n")[0][:400])
            else:
                for call in (call for call in self._open.values() if call.message is answer.lost):
                    call.resend_at = time.monotonic() + _RETRY_SECONDS
        now = time.monotonic()
        for call in self._open.values():
            if call.deadline > call.asked_at and now + _GRACE_SECONDS > call.deadline and self.is_moving(call.device):
                call.deadline = now + _GRACE_SECONDS
            if not call.is_over and now > call.deadline:
                call.failure = "it did not answer in time (runtime.timeout)"
            if not call.is_over and call.resend_at is not None and now >= call.resend_at:
                call.resend_at = None
                self._transport.send(call.device, call.message)
        self._open = {number: call for number, call in self._open.items() if not call.is_over}

    def wait_for(self, calls: Iterable[Call]) -> None:
        for call in calls:
            while not call.is_over:
                self.listen(_RETRY_SECONDS)

    def fail(self, device: int, cause: str) -> None:
        self.lost.setdefault(device, cause)
        for call in self._open.values():
            if call.device == device and not call.is_over:
                call.failure = cause

    def _read(self, device: int, data: bytes) -> None:
        try:
            message = wire.decode(data)
            call, answer = self._open.get(message["call"]), dict(message["answer"])
        except (KeyError, TypeError, ValueError):
            self.fail(device, "its answer cannot be read")
            return
        if call and call.device == device and not call.is_over:
            try:
                ANSWERS[call.kind].model_validate(answer)
                call.answer = answer | _no_longer_than_seen(call, answer)
                self.on_answer(device, answer)
            except ValueError:
                call.failure = f"its answer to {call.kind} has the wrong form"


def _no_longer_than_seen(call: Call, answer: dict[str, Any]) -> dict[str, int]:
    """Later deadlines follow from these times, and a device must not set its own. A hold began before its last call."""
    elapsed = max(1, round((time.monotonic() - call.asked_at) * 1e9))
    told = [name for name in ("step_time", "computing", "in_all") if name in answer and call.kind != "hold"]
    return {name: min(answer[name], elapsed) for name in told}
