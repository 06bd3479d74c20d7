"""Work on the parts of a large table side by side. NumPy and Arrow let other threads run meanwhile."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")
_MIN_ROWS = 10_000
_MAX_THREADS = 8


def in_threads(function: Callable[[Part], Result], parts: Sequence[Part], rows: int) -> list[Result]:
    """Return `function` of each part, in threads if the table has enough `rows` to gain from them."""
    if rows < _MIN_ROWS:
        return [*map(function, parts)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(function, parts))
