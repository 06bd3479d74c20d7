"""A numeric column's histogram, and the quantiles of several devices' histograms."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# So many cells for each bin that is wanted, so that the devices' edges can be merged.
FINER = 4
MAX_CELLS = 1024


class Histogram(NamedTuple):
    """The two outer cells are open, so there is one count more than there are edges."""

    edges: list[float]
    counts: list[int]

    def is_sound(self) -> bool:
        has_its_shape = len(self.edges) + 1 == len(self.counts) <= MAX_CELLS + 1 and min(self.counts) >= 0
        return bool(has_its_shape and (np.abs(self.edges) < 1e39).all() and (np.diff(self.edges) > 0).all())


def knots(histograms: Sequence[Histogram], bins: int) -> list[float] | None:
    """Return the knots of a column's linear spline, or None if it has too few values to bend."""
    edges = np.array([edge for histogram in histograms for edge in histogram.edges])
    weights = [rows for histogram in histograms for rows in histogram.counts[1:]]
    different, places = np.unique(edges, return_inverse=True)
    found = even_quantiles(different, np.bincount(places, weights), bins) if len(different) else []
    return found if len(found) > 2 else None


def even_quantiles(values: np.ndarray, weights: np.ndarray, parts: int) -> list[float]:
    """Return the values that cut sorted, weighted values into even parts. No value weighs more than one part."""
    if len(values) <= parts + 1:
        return values.tolist()
    falling = np.sort(weights)[::-1]
    caps = falling[::-1].cumsum()[::-1][:parts] / (parts - np.arange(parts))
    reached = np.cumsum(np.minimum(weights, caps.min()))
    return np.unique(values[np.searchsorted(reached, np.linspace(0, reached[-1], parts + 1))]).tolist()
