"""A numeric column's histogram, and the quantiles of several devices' histograms."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.small_cells import People, cuts, round_number

# So many cells for each bin that is wanted, so that the devices' edges can be merged.
FINER = 4
MAX_CELLS = 1024


class Histogram(NamedTuple):
    """It shows nobody's value: an edge is a round number or a common value, and the outer cells are open."""

    edges: list[float]
    counts: list[int]

    def is_sound(self) -> bool:
        has_its_shape = len(self.edges) + 1 == len(self.counts) <= MAX_CELLS + 1 and min(self.counts) >= 0
        return bool(has_its_shape and (np.abs(self.edges) < 1e39).all() and (np.diff(self.edges) > 0).all())


def histogram(values: np.ndarray, people: People, cells: int, told_rows: int) -> Histogram:
    """Of about equal cells, in which no one value counts for more than a cell's share. They add up to `told_rows`."""
    order = np.argsort(values)
    values, people = values[order], people.take(order)
    different, rows = np.unique(values, return_counts=True)
    marks = _quantiles(different, _capped(rows, cells), cells)
    middles = [low / 2 + high / 2 for low, high in itertools.pairwise(marks)]

    def edge_near(mark: float, low: float, high: float) -> float:
        is_common = not people.are_few(values == mark)
        return mark if is_common or high - low < 1e-300 else round_number(low, high)

    inner = [edge_near(mark, *around) for mark, around in zip(marks[1:], itertools.pairwise(middles), strict=False)]
    outer = [round_number(*ends) for ends in (marks[:2], marks[-2:]) if ends[-1] - ends[0] > 1e-300]
    edges = sorted({*inner, *outer}, reverse=True)  # of two that cut at one place, the lower stays
    edge_at = dict(zip(np.searchsorted(values, edges).tolist(), edges, strict=True))

    def may_be_told(part: slice) -> bool:
        """The number of zeros is told too."""
        own = people.take(part)
        return not (own.are_few(np.ones(len(values[part]), bool)) or own.are_few(values[part] != 0))

    places = cuts(sorted(edge_at), len(values), may_be_told)
    counts = np.diff([0, *places, len(values)])
    counts[counts.argmax()] += told_rows - len(values)
    return Histogram([edge_at[place] for place in places], counts.clip(min=0).tolist())


def knots(histograms: Sequence[Histogram], bins: int) -> list[float] | None:
    """The ends of a column's ramps. None if it has too few values to bend."""
    edges = np.array([edge for one in histograms for edge in one.edges])
    weights = [rows for one in histograms for rows in one.counts[1:]]
    different, places = np.unique(edges, return_inverse=True)
    if len(different) <= bins + 1:
        return different.tolist() if len(different) > 2 else None
    summed = np.bincount(places, weights)
    found = _quantiles(different, _capped(summed, bins), bins)
    return found if len(found) > 2 else None


def _capped(weights: np.ndarray, parts: int) -> np.ndarray:
    """So that none is more than a part of their sum."""
    falling = np.sort(weights)[::-1]
    caps = falling[::-1].cumsum()[::-1][:parts] / (parts - np.arange(parts))[: len(falling)]
    return np.minimum(weights, caps.min())


def _quantiles(values: np.ndarray, weights: np.ndarray, parts: int) -> list[float]:
    """Of sorted values, from the lowest to the highest, each once."""
    if len(values) <= parts + 1:
        return values.tolist()
    reached = np.cumsum(weights)
    return np.unique(values[np.searchsorted(reached, np.linspace(0, reached[-1], parts + 1))]).tolist()
