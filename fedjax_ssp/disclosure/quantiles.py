"""Histograms, from which quantiles are interpolated. No minimum or maximum is among their edges."""

import itertools
import math

import numpy as np

from fedjax_ssp.data.tables.schema.histograms import Histogram, even_quantiles
from fedjax_ssp.disclosure.cells import People, group_starts, rounded_parts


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
