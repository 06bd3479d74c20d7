"""Holds back log messages for a while."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def only_errors(package: str) -> Iterator[None]:
    """Hold back a package's notes and warnings, as when it reads a table for the second time."""
    log = logging.getLogger(package)
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
