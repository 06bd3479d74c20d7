"""Histograms, from which quantiles are interpolated. No minimum or maximum is among their edges."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.tables.schema.histograms import Histogram, even_quantiles
from fedjax_ssp.disclosure.cells import People, group_starts, rounded_parts

_MAX_BARS = 100
_STEPS_IN_IQR = 50  # of the grid, at most
_UNITS = (10.0, 5.0, 1.0, 0.5, 0.1, 0.01, 0.001)
_SLACK = 1e-3  # of a step. In float32, 0.3 is a little more than three steps of 0.1.


class Bars(NamedTuple):
    """A fine histogram on a grid of round numbers. A bar includes its upper edge, and the two outer bars are open."""

    edges: list[float]
    counts: list[int]
    shared: list[float | None]  # for each bar, any value that K people in it share, and all but a few
    unit: float  # such as 1 or 0.1, if the values are recorded as multiples of it, and otherwise 0

    def is_sound(self) -> bool:
        are_finite = all(value is None or abs(value) < 1e39 for value in self.shared)
        has_its_shape = len(self.shared) == len(self.counts) and self.unit in (0, *_UNITS)
        is_histogram = Histogram(self.edges, self.counts).is_sound() and sum(self.counts) < 2**40
        return are_finite and has_its_shape and is_histogram


def released_bars(values: np.ndarray, people: People) -> Bars:
    """Return the bars behind a column's quartiles. Each has K people, and the cumulative counts are multiples of K."""
    order = np.argsort(values)
    values = values[order].astype(float)
    people = people.take(order)
    unit = next((unit for unit in _UNITS if _are_multiples(values, unit, people)), 0.0)
    step = max(unit, _grid_step(values, people))
    cells = np.ceil(values / step - _SLACK)

    # A cut is tried on both sides of a full cell, so that a common value gets a bar to itself.
    marks = np.unique(cells[np.linspace(0, len(cells) - 1, _MAX_BARS + 1).astype(int)])
    firsts, ends = np.searchsorted(cells, marks), np.searchsorted(cells, marks, "right")
    cuts = np.union1d(ends, firsts[ends - firsts >= people.min_cell_size])
    # The top bar is cut first, to keep it small. It is open, so nothing can be interpolated within it.
    from_top = group_starts((len(values) - cuts[::-1]).tolist(), len(values), people.take(slice(None, None, -1)))
    starts = [0]
    if len(from_top) > 1:
        top = len(values) - from_top[1]
        starts = [*group_starts(cuts.tolist(), top, people), top]
    edges = [(cells[start - 1] + cells[start] - 1) // 2 * step for start in starts[1:]]  # midway between two bars
    bars = [slice(start, end) for start, end in itertools.pairwise([*starts, len(values)])]
    return Bars(
        [float(f"{edge:.15g}") + 0.0 for edge in edges],
        rounded_parts([bar.stop - bar.start for bar in bars], people.min_cell_size).tolist(),
        [_shared_value(values[bar], people.take(bar)) for bar in bars],
        unit,
    )


def _are_multiples(values: np.ndarray, unit: float, people: People) -> bool:
    """Return whether the values are multiples of a unit, but for those of a few people."""
    is_off = np.abs(values / unit - np.round(values / unit)) > _SLACK
    is_too_coarse = np.ptp(values) < unit / 2  # tiny numbers are all close to 0
    return not is_too_coarse and is_off.mean() < 0.1 and people.count(is_off) < people.min_cell_size


def _grid_step(values: np.ndarray, people: People) -> float:
    """Return 1, 2 or 5 times a power of ten. In the middle half, a step has about two people or more."""
    spread = np.ptp(np.quantile(values, [0.25, 0.75])) or np.ptp(np.quantile(np.unique(values), [0.25, 0.75]))
    least = max(spread / min(_STEPS_IN_IQR, people.total(len(values)) / 4), 1e-12 * abs(np.median(values)), 1e-30)
    power = math.floor(math.log10(least))
    return next(step for factor in (1, 2, 5, 10, 20) if (step := float(f"{factor}e{power}")) >= least)


def _shared_value(values: np.ndarray, people: People) -> float | None:
    """Return the value of a bar's sorted values that K people share, if fewer than K have another."""
    middle = values[len(values) // 2]
    is_shared = people.count(values == middle) >= people.min_cell_size > people.count(values != middle)
    return float(middle) if is_shared else None


def released_histogram(values: np.ndarray, people: People, cells: int) -> Histogram:
    """Return a histogram whose cumulative counts are rounded to multiples of K."""
    edges, counts = histogram(values, people, cells)
    return Histogram(edges, rounded_parts(counts, people.min_cell_size).tolist())


def histogram(values: np.ndarray, people: People, cells: int) -> Histogram:
    """Return about equal cells of K people or more.

    An edge is a round number, or a value that K people share. The two outer cells are open.
    """
    order = np.argsort(values)
    values = values[order]
    people = people.take(order)
    marks = even_quantiles(*np.unique(values, return_counts=True), cells)
    middles = [low / 2 + high / 2 for low, high in itertools.pairwise(marks)]

    def edge_near(mark: float, low: float, high: float) -> float:
        is_common = not people.are_few(values == mark)
        return mark if is_common or high - low < 1e-300 else _round_number(low, high)

    inner = [edge_near(mark, *around) for mark, around in zip(marks[1:], itertools.pairwise(middles), strict=False)]
    outer = [_round_number(*ends) for ends in (marks[:2], marks[-2:]) if ends[-1] - ends[0] > 1e-300]
    edges = sorted({*inner, *outer}, reverse=True)  # of two that cut at one place, the lower stays
    edge_at = dict(zip(np.searchsorted(values, edges).tolist(), edges, strict=True))
    starts = group_starts(sorted(edge_at), len(values), people)
    return Histogram([edge_at[place] for place in starts[1:]], np.diff([*starts, len(values)]).tolist())


def _round_number(low: float, high: float) -> float:
    """Return a number near the middle of two values, with as few digits as keep it clear of both."""
    return round((low + high) / 2, -math.floor(math.log10((high - low) / 2)))
