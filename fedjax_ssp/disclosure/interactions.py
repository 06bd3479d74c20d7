"""The groups of people that a formula's interactions and splines can set apart.

A fit's estimates describe every combination of its terms. So a cell can be exposed though each single term rests on
many people, and the rule for reference levels applies to each of these cells too.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_SPAN = 4  # a cubic spline that is 0 on both sides covers at least so many intervals between knots
RARE_CELL_REFUSAL = (
    "only a few people at this site are in a cell of an interaction or a spline, so its sums could expose them. That "
    "needs the site's consent: --allow-small-cells, or its officer's own approval of the study."
)


class Axis(NamedTuple):
    """One factor of a formula's term."""

    column: str
    categories: list[str] | None
    knots: tuple[float, ...]
    mean: float

    @property
    def ranges(self) -> list[tuple[float, float]]:
        """The ranges outside which some combination of a spline's terms is 0."""
        tails = [(-math.inf, knot) for knot in self.knots[2:]] + [(knot, math.inf) for knot in self.knots[:-2]]
        return [*tails, *zip(self.knots, self.knots[_SPAN:], strict=False)]

    @property
    def cell_names(self) -> list[str]:
        if self.categories:
            return [f"{self.column}={level}" for level in self.categories]
        ranges = [f"{self.column} from {low:g} to {high:g}" for low, high in self.ranges]
        return [f"lower {self.column}", f"higher or unusual {self.column}", *ranges]

    def split(self, among: np.ndarray, values: np.ndarray, is_binary: bool) -> Iterator[np.ndarray]:
        """Yield the rows in each of `cell_names`, out of the mask `among`."""
        if self.categories:
            yield from (among & (values == code) for code in range(len(self.categories)))
            return
        if is_binary:
            yield from (among & (values <= self.mean), among & (values > self.mean))
        else:  # a line can be 0 at one value, and a spline at one fewer than it has knots
            yield from (among, among & ~np.isin(values, _commonest(values[among], max(len(self.knots) - 1, 1))))
        yield from (among & (values > low) & (values < high) for low, high in self.ranges)


class Cells(NamedTuple):
    """The cells of a formula's terms, which are the same at every site."""

    terms: Sequence[tuple[Axis, ...]] = ()  # the interactions and the splines
    # The term, if one has all the model's columns. The estimates then spell out its table with the outcome.
    saturated: tuple[Axis, ...] = ()

    @staticmethod
    def of(terms: Sequence[tuple[Axis, ...]], reveals_crosstab: bool) -> "Cells":
        # Categories first, so that a number's commonest values are those within each level.
        terms = [tuple(sorted(term, key=lambda axis: not axis.categories)) for term in terms]
        axes = [axis for term in terms for axis in term]
        largest = max(terms, key=len, default=())
        is_saturated = len(largest) == len({axis.column for axis in axes}) > 1 and not any(axis.knots for axis in axes)
        return Cells(
            [term for term in terms if len(term) > 1 or term[0].knots],
            largest if is_saturated and reveals_crosstab else (),
        )

    @property
    def names(self) -> list[str]:
        """The names of the cells of `rows`, and then of those of `outcome_rows`."""
        by_outcome = itertools.product(_names(self.saturated), ("without", "with")) if self.saturated else ()
        cells = [name for term in self.terms for name in _names(term)]
        return [*cells, *(f"{name} {side} the outcome" for name, side in by_outcome)]

    def rows(self, values: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
        """Yield a mask of a site's rows for each cell. `values` has each column's numbers, or its categories' codes."""
        for term in self.terms:
            yield from _crossed(term, values)

    def outcome_rows(self, values: Mapping[str, np.ndarray], outcomes: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the masks of a saturated model's table with the family's `outcome_cells`."""
        is_table = all(axis.categories or _is_binary(values[axis.column]) for axis in self.saturated)
        for among in _crossed(self.saturated, values) if self.saturated else ():
            for side in (0, 1):
                yield among & (outcomes == side) if is_table else np.ones(len(among), bool)


def _names(term: Sequence[Axis]) -> list[str]:
    return [f"the cell ({' and '.join(cell)})" for cell in itertools.product(*(axis.cell_names for axis in term))]


def _crossed(term: Sequence[Axis], values: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    *others, axis = term
    column = values[axis.column]
    is_binary = not axis.categories and _is_binary(column)
    for among in _crossed(others, values) if others else [np.ones(len(column), bool)]:
        yield from axis.split(among, column, is_binary)


def _is_binary(values: np.ndarray) -> bool:
    return not len(values) or bool(((values == values.min()) | (values == values.max())).all())


def _commonest(values: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` values that repeat, which are the commonest."""
    different, rows = np.unique(values, return_counts=True)
    repeats = rows > 1
    return different[repeats][np.argsort(-rows[repeats], kind="stable")[:count]]
