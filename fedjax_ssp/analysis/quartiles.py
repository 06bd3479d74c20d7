"""Medians and quartiles, interpolated from the sites' cumulative counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.disclosure.quantiles import Bars

Quartiles = tuple[float | None, float | None, float | None]
NO_QUARTILES: Quartiles = (None, None, None)
_OPEN_BAR = 1.6  # in SDs: twice the mean distance of a normal value from the centre


class Distribution(NamedTuple):
    """One site's values of a column. Each count is spread evenly from its low to its high, or is at one value."""

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray
    known: np.ndarray  # the values between which it rests on counts, and not on a guess at an open bar
    unit: float = 0.0  # of which the values are multiples


def of_counts(values: np.ndarray, counts: np.ndarray) -> Distribution:
    """Return the distribution of some values with their counts."""
    return Distribution(values, values, counts, values[counts > 0], float((values % 1 == 0).all()))


def of_bars(bars: Bars, mean: float, sd: float) -> Distribution:
    """Return the distribution that a site has sent. An open bar is taken to be half as dense as the bars beside it."""
    edges = np.array(bars.edges) + bars.unit / 2  # "up to 26" reaches 26.5, if ages are in whole years
    counts = np.array(bars.counts)
    below = above = _OPEN_BAR * sd
    if len(edges) > 1:
        below = 2 * counts[0] * np.ptp(edges[:3]) / max(counts[1:-1][:2].sum(), 1)
        above = 2 * counts[-1] * np.ptp(edges[-3:]) / max(counts[1:-1][-2:].sum(), 1)
    first, last = edges[[0, -1]] if len(edges) else (mean, mean)
    # A skewed amount has many values in the bar next to 0, and none beyond 0.
    below = min(below, first) if first > bars.unit else below
    above = min(above, -last) if last < 0 else above
    ends = np.array([first - below, *edges, last + above])
    shared = np.array(bars.shared, float)
    is_spread = np.isnan(shared)
    lows, highs = np.where(is_spread, [ends[:-1], ends[1:]], shared)
    known = np.array([*bars.edges, *(edges + bars.unit / 2), *shared[~is_spread]])
    if len(edges) > 1:  # the inner bars then say enough about the near end of an open one
        known = np.append(known, [first - below / 4, last + above / 4])
    return Distribution(lows, highs, counts, known, bars.unit)


def quartiles(sites: Sequence[Distribution]) -> Quartiles:
    """Return the first quartile, the median and the third, as NumPy does. One far out in an open bar is None."""
    rows = sum(site.counts.sum() for site in sites)
    known = np.concatenate([site.known for site in sites]) if rows else np.zeros(0)
    if not len(known):
        return NO_QUARTILES
    ranks = (rows - 1) * np.array([0.25, 0.5, 0.75])
    below, above = _values_at(sites, np.array([np.floor(ranks), np.ceil(ranks)]))
    found = below + (above - below) * (ranks % 1)
    q1, median, q3 = (float(f"{value:.14g}") if known.min() <= value <= known.max() else None for value in found)
    return q1, median, q3


def _values_at(sites: Sequence[Distribution], ranks: np.ndarray) -> np.ndarray:
    """Return the values with these ranks, from 0, among those of all the sites."""
    points = np.unique(np.concatenate([ends for site in sites for ends in (site.lows, site.highs)]))
    spread_below, at_point = np.zeros((2, len(points)))
    narrowest = math.inf
    for lows, highs, counts, *_ in sites:
        is_spread = lows < highs
        at_point += np.bincount(np.searchsorted(points, lows[~is_spread]), counts[~is_spread], len(points))
        if is_spread.any():
            reached = np.cumsum(counts[is_spread])
            ends = np.column_stack([lows, highs])[is_spread].ravel()
            spread_below += np.interp(points, ends, np.column_stack([reached - counts[is_spread], reached]).ravel())
            narrowest = min(narrowest, (highs - lows)[is_spread].min())
    up_to = spread_below + at_point.cumsum()
    values = np.interp(ranks + 0.5, np.column_stack([up_to - at_point, up_to]).ravel(), points.repeat(2))
    if narrowest == math.inf:
        return values
    unit = min(site.unit for site in sites) or 10.0 ** (math.floor(math.log10(narrowest)) - 1)
    is_shared = np.isin(values, points[at_point > 0])
    return np.where(is_shared, values, np.round(values / unit) * unit) + 0.0
