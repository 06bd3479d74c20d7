"""What keeps a table's cell from being about a few people."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np


class People(NamedTuple):
    """Those behind some rows."""

    ids: np.ndarray | None  # of each row; None if each row is someone else's
    fewest: int  # in a cell that is told

    def count(self, among: np.ndarray) -> int:
        return int(np.count_nonzero(among)) if self.ids is None else len(np.unique(self.ids[among]))

    def are_few(self, among: np.ndarray) -> bool:
        return 0 < self.count(among) < self.fewest

    def take(self, rows: np.ndarray | slice) -> "People":
        return self._replace(ids=None if self.ids is None else self.ids[rows])

    def rows_as_told(self, among: np.ndarray) -> int:
        """The number of these rows. If it or the rest is small, that is told as half the smallest cell."""
        if self.are_few(among):
            return min(self.fewest // 2, len(among))
        return max(0, len(among) - self.fewest // 2) if self.are_few(~among) else int(np.count_nonzero(among))


def cuts(candidates: Iterable[int], rows: int, may_be_told: Callable[[slice], bool]) -> list[int]:
    """Those of the rising places at which rows can be cut, so that each part may be told."""
    kept = [0]
    for place in candidates:
        if kept[-1] < place < rows and may_be_told(slice(kept[-1], place)):
            kept.append(place)
    while len(kept) > 1 and not may_be_told(slice(kept[-1], rows)):
        kept.pop()
    return kept[1:]


def round_number(low: float, high: float) -> float:
    """Near the middle of two values, with as few digits as keep it clear of both."""
    return round((low + high) / 2, -math.floor(math.log10((high - low) / 2)))
