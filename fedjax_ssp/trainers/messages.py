"""Shows a Python program what the commands would print, while its trainers are at work."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

_PROGRESS_SECONDS = 10
_log = logging.getLogger(__name__)


@contextmanager
def showing_messages() -> Iterator[None]:
    """Show the package's notes too, unless the program has set its logger's level. The program's handlers get them."""
    log = logging.getLogger("fedjax_ssp")
    with ExitStack() as stack:
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
            stack.callback(log.setLevel, logging.NOTSET)
        if not log.hasHandlers():
            # On the root, where it also keeps absl from installing a handler with another format.
            logging.root.addHandler(handler := logging.StreamHandler())
            stack.callback(logging.root.removeHandler, handler)
        yield


def progress_lines() -> Callable[[float | None, Mapping[str, Any]], None]:
    """Return a watcher of progress that logs a line now and then."""
    shown_at = time.monotonic()

    def show(done: float | None, row: Mapping[str, Any]) -> None:
        nonlocal shown_at
        if row and time.monotonic() - shown_at >= _PROGRESS_SECONDS:
            shown_at = time.monotonic()
            share = "" if done is None else f" ({done:.0%} of the run)"
            loss = "" if row["loss"] is None else f", test loss {row['loss']:.4g}"
            _log.info("%s updates%s%s", f"{row['updates']:,}", share, loss)

    return show
