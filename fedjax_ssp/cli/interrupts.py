"""Makes Ctrl-C work where Python cannot act on it: inside an import, and inside a compiled program."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STATUS = 128 + signal.SIGINT


@contextmanager
def ending_at_once() -> Iterator[None]:
    """Exit at the first Ctrl-C. An interrupted import can fail in any way, and there is nothing to save yet."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: os._exit(_STATUS))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def ending_at_second_interrupt() -> Iterator[None]:
    """Exit at the second Ctrl-C. Python's handlers wait for the main thread, so another thread counts the signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()

    def watch() -> None:
        count = 0
        with reader:
            while numbers := reader.recv(64):
                count += numbers.count(signal.SIGINT)
                if count > 1:
                    os._exit(_STATUS)

    threading.Thread(target=watch, daemon=True).start()
    writer.setblocking(False)
    before = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()
