"""Lets runs on one data set share what is slow to build."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class Cache:
    """Keeps the most recently used values of each kind, such as networks or compiled programs."""

    def __init__(self, size: int = 4) -> None:
        self._kept: defaultdict[str, Any] = defaultdict(lambda: LRUCache(maxsize=size))

    def __call__(self, kind: str, key: Hashable, build: Callable[[], T]) -> T:
        """Return the value that is kept under this kind and key, building it first if there is none."""
        kept = self._kept[kind]
        if key not in kept:
            kept[key] = build()
        return kept[key]
