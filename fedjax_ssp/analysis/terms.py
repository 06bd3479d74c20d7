"""A regression's terms. Without a formula, they are the features of its columns."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.schema.feature_rows import compact_rows, require_room
from fedjax_ssp.models.families.family import dense

MAX_TERMS = 2000
# With so many terms for each stored number, nearly all are levels, and the rows are kept as a sparse matrix.
SPARSE_FROM = 8

# Some rows, by column: numbers, or the indices of categories.
Values = Mapping[str, np.ndarray]


class Part(NamedTuple):
    """One of the numbers that a formula's term multiplies: a column's value, unless it is a level or a piece."""

    column: str
    level: str | None = None
    knots: tuple[float, ...] = ()
    piece: int = 0  # among the curved ones of that spline

    @property
    def is_value(self) -> bool:
        return self.level is None and not self.knots


class Term(NamedTuple):
    """One column of the design matrix, which gets one coefficient."""

    name: str
    # As stored in `curves.json`. A "ramp" is a piece of a linear spline, and a "gap" marks a missing value.
    # A "spline" is a piece of a natural cubic spline, and a "product" is of an interaction.
    kind: Literal["intercept", "number", "ramp", "level", "gap", "spline", "product"]
    feature: int = -1  # without a formula, its index among the model's features
    centre: float = 0.0
    unit: float = 1.0  # the feature is `(value - centre) / unit`
    column: str = ""  # of a level
    group: str = ""  # the column or the formula's term that it is part of, for joint tests; the intercept has none
    levels: tuple[tuple[str, str], ...] = ()  # the columns and levels in it that are compared with their reference
    parts: tuple[Part, ...] = ()  # in a formula
    is_centred: bool = False  # whether the values among its parts are fitted less their means


def column_terms(
    encoding: Encoding, names: Collection[str], references: Mapping[str, str], marks_gaps: bool
) -> list[Term]:
    """Return the terms of the named columns."""
    terms = []
    start = 0
    for column, scaling in zip(encoding.tabular.columns or (), encoding.scaling_of_columns, strict=True):
        if column.name in names:
            terms += _terms_of(column, start, scaling, references.get(column.name))
            if column.has_gaps and marks_gaps:
                terms.append(Term(f"{column.name} is missing", "gap", start + column.width - 1, group=column.name))
        start += column.width
    return terms


def _terms_of(column: Column, start: int, scaling: tuple[float, float], reference: str | None) -> list[Term]:
    """Return the terms for the values of one column, whose features begin at the index `start`."""
    name = column.name
    if column.categories:
        return [
            Term(f"{name}={level}", "level", start + column.categories.index(level), 0, 1, name, name, ((name, level),))
            for level in column.levels
            if level != reference
        ]
    if column.knots:
        return [
            Term(f"{name} from {low:.12g} to {high:.12g}", "ramp", feature, 0, high - low, group=name)
            for feature, (low, high) in enumerate(itertools.pairwise(column.knots), start)
        ]
    return [Term(name, "number", start, *scaling, group=name)]


def column_matrix(terms: Sequence[Term], encoding: Encoding, values: Values, origin: str, is_dense: bool) -> Any:
    """Return the design matrix of `column_terms`."""
    columns = encoding.tabular.columns or []
    x = np.array([values[column.name] for column in columns]).T
    is_dense = is_dense or len(terms) < SPARSE_FROM * sum(column.stored_width for column in columns)
    require_room(origin, len(x), {column.name: column.width if is_dense else column.stored_width for column in columns})
    stored = compact_rows(columns, x, encoding.scaling_of_columns, np.float64)

    features: list[Any] = []
    start = 0
    for column in columns:
        block = stored[:, start : start + column.stored_width]
        start += column.stored_width
        if column.is_coded:
            has_code = np.flatnonzero(block[:, 0] < column.width)
            places = (has_code, block[has_code, 0].astype(int))
            block = sparse.csc_array((np.ones(len(has_code)), places), (len(x), column.width))
        features.append(block)
    features.append(np.ones((len(x), 1)))  # the intercept's, whose index is -1
    chosen = [term.feature for term in terms]
    if is_dense:
        return np.hstack([dense(block) for block in features])[:, chosen]
    return sparse.csr_array(sparse.hstack([sparse.csc_array(block) for block in features], "csc")[:, chosen])
