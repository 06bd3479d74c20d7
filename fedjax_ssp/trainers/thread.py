"""The thread on which trainers run. It makes their calls one at a time, and lets a caller stop waiting for one."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_LOOK_SECONDS = 0.05


class Abandoned(Exception):
    """The caller has stopped waiting. A thread cannot be killed, so a call that has begun goes on."""


class TrainerThread:
    """A daemon thread, so that a trainer that hangs cannot keep the process alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._abandoned: list[Future[Any]] = []
        threading.Thread(target=_serve, args=(self._calls,), name="trainer", daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    @property
    def is_stuck(self) -> bool:
        """Whether it is still in a call for which nobody waits."""
        return not all(future.done() for future in self._abandoned)

    def call(self, function: Callable[[], T], gives_up: Callable[[], bool] = lambda: False) -> T:
        future: Future[T] = Future()
        self._calls.put((future, function))
        while not wait([future], _LOOK_SECONDS).done:
            if gives_up():
                if not future.cancel():
                    self._abandoned = [future]
                raise Abandoned
        return future.result()


def _serve(calls: "queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]") -> None:
    while call := calls.get():
        _make(*call)
        del call  # which may hold a model


def _make(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:  # the caller raises it
            future.set_exception(error)
