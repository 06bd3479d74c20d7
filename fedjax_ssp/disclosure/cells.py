"""Small cells, which are groups of 1 to K - 1 people, and the rounding that suppresses their size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# A numeric column with no more different values than this is treated as categories.
MAX_CODES = 6
_MAX_GAP = 16  # between people's numbers, on average


class People(NamedTuple):
    """The people behind some rows, and the minimum cell size that protects them."""

    ids: np.ndarray | None  # of each row; None if each row is a different person
    min_cell_size: int

    def count(self, among: np.ndarray) -> int:
        """Return the number of people with a row in the mask `among`."""
        if self.ids is None:
            return int(np.count_nonzero(among))
        return len(_distinct(self.ids[among]))

    def total(self, rows: int) -> int:
        """Return the number of people behind all the rows, of which there are `rows`."""
        return rows if self.ids is None else len(_distinct(self.ids))

    def count_each(self, codes: np.ndarray) -> np.ndarray:
        """Return the number of people with each code. A row may have several codes, along further axes."""
        ids = self.ids
        if codes.ndim > 1:
            ids = np.repeat(np.arange(len(codes)) if ids is None else ids, codes[0].size)
            codes = codes.ravel()
        ids = None if ids is None else ids[codes >= 0]
        codes = codes[codes >= 0].astype(np.int64)
        if ids is None or not len(codes):
            return np.bincount(codes)
        numbers = person_numbers(ids)
        span = int(numbers.max()) + 1
        return np.bincount(_distinct(codes * span + numbers) // span)

    def is_small(self, people: Any) -> Any:
        """Return whether a number of people, or each of an array, is a small cell."""
        return (people > 0) & (people < self.min_cell_size)

    def are_few(self, among: np.ndarray) -> bool:
        """Return whether the rows in the mask `among` are a small cell."""
        return self.is_small(self.count(among))

    def could_be_few(self, rows: int) -> bool:
        """Return whether so many further rows, whose people are not known, could be a small cell."""
        most_rows = 1 if self.ids is None else np.unique(self.ids, return_counts=True)[1].max(initial=1)
        return bool(0 < rows <= (self.min_cell_size - 1) * most_rows)

    def take(self, rows: np.ndarray | slice) -> "People":
        """Return the people behind some of the rows."""
        return self._replace(ids=None if self.ids is None else self.ids[rows])


def person_numbers(ids: np.ndarray) -> np.ndarray:
    """Return ids as small whole numbers in the same order, perhaps with gaps. Such numbers are returned as they are."""
    if ids.dtype.kind == "i" and len(ids) and ids.min() >= 0 and ids.max() < _MAX_GAP * len(ids):
        return ids
    return np.unique(ids, return_inverse=True)[1]


def _distinct(ids: np.ndarray) -> np.ndarray:
    """Return `np.unique(ids)`, which hashes whole numbers, and so takes up to ten times as long as a sort."""
    ordered = np.sort(ids)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def rounded(counts: Any, step: int) -> Any:
    """Return a count, or an array of counts, rounded to the nearest multiple of `step`."""
    multiples = np.floor(np.asarray(counts) / step + 0.5).astype(np.int64) * step
    return multiples if multiples.ndim else int(multiples)


def rounded_parts(counts: Any, step: int) -> np.ndarray:
    """Return the counts of ordered groups, rounded so that each cumulative count is the nearest multiple of `step`."""
    return np.diff(rounded(np.cumsum(counts), step), prepend=0)


def rounded_shares(shares: Sequence[int], total: int, step: int) -> list[int]:
    """Round some groups' sizes up or down, so that they and the rest add up to the rounded total.

    The largest remainders go up. A rest that would round to 0 never does, since that would show that it is there.
    """
    rest = total - sum(shares)
    counts = np.array([*shares, rest if rounded(rest, step) else 0])
    remainders = counts % step
    counts -= remainders
    counts[np.argsort(-remainders, kind="stable")[: (rounded(total, step) - counts.sum()) // step]] += step
    return counts[:-1].tolist()


def rounding_step(has_small_cell: bool, min_cell_size: int) -> int:
    """Return the multiple to which all the counts of a study are rounded.

    One small cell rounds them all, totals included. Otherwise it would follow from the others by subtraction.
    """
    return min_cell_size if has_small_cell else 1


def group_starts(candidates: list[int], rows: int, people: People) -> list[int]:
    """Return 0 and those of the rising `candidates` at which the rows can be cut into groups of K people or more."""

    def is_large(start: int, end: int) -> bool:
        return people.take(slice(start, end)).total(end - start) >= people.min_cell_size

    starts = [0]
    for place in candidates:
        if starts[-1] < place < rows and is_large(starts[-1], place):
            starts.append(place)
    while len(starts) > 1 and not is_large(starts[-1], rows):
        starts.pop()
    return starts
