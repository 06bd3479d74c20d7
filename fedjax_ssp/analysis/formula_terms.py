"""The terms of a formula: how its categories are coded, and how its products are scaled for the fit."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from scipy import sparse

from fedjax_ssp.analysis.terms import MAX_TERMS, SPARSE_FROM, Part, Term, Values
from fedjax_ssp.config import Config
from fedjax_ssp.config.formula import SITE
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.schema.feature_rows import require_room
from fedjax_ssp.disclosure.interactions import Axis
from fedjax_ssp.errors import Declined
from fedjax_ssp.expressions.formula import Factor, Formula
from fedjax_ssp.models.formula import Products, factor_name, spline_pieces, with_numpy

_MAX_ORDER = 6

# The categories in a product, and for each whether it has all its levels or only those beside the reference.
_Coding = dict[str, bool]


class FormulaTerms:
    """A formula on the columns that the sites have agreed."""

    def __init__(self, formula: Formula, encoding: Encoding, references: Mapping[str, str], config: Config) -> None:
        self._formula = formula
        self._references = references
        self._columns = {column.name: column for column in encoding.tabular.columns or ()}
        self._scaling = dict(zip(self._columns, encoding.scaling_of_columns, strict=True))
        self._names = {factor.written: factor_name(factor, config) for factor in formula.factors}
        for factor in formula.factors:
            if factor.knots and self._levels(factor):
                problem = f"a spline is of numbers, and {factor.column} holds categories."
                raise factor.expression.source.mistake(factor.expression.root.start, problem)
        self.terms = self._centred(list(self._coded(is_stratified=bool(encoding.labels.time_column))))

    @property
    def axes(self) -> list[tuple[Axis, ...]]:
        """The factors of each of the formula's terms, as disclosure control takes them."""
        return [
            tuple(
                Axis(name, self._columns[name].categories, factor.knots, self._scaling[name][0])
                for factor in term
                for name in [factor.column]
            )
            for term in self._formula.terms
        ]

    def _levels(self, factor: Factor) -> list[str]:
        return self._columns[factor.column].levels

    def _group(self, factors: Sequence[Factor]) -> str:
        return ":".join(self._names[factor.written] for factor in factors)

    def _coded(self, is_stratified: bool) -> Iterator[Term]:
        """Yield the terms in treatment coding. A category keeps its reference if no earlier term stands for it."""
        key = self._formula.outcome.source.key
        # Each product that the terms so far span: its numeric factors, and its categories without their references.
        spanned: set[tuple[frozenset[object], frozenset[str]]] = {(frozenset(), frozenset())}
        if is_stratified:
            spanned.add((frozenset(), frozenset([SITE])))
        count = 0
        for factors in self._formula.terms:
            if len(factors) > _MAX_ORDER:
                raise Declined(f"{key}: an interaction has at most {_MAX_ORDER} factors")
            categories = [factor.column for factor in factors if self._levels(factor)]
            numbers = [(factor.column, factor.knots) for factor in factors if not self._levels(factor)]
            subsets = _subsets(categories)
            new = [subset for subset in subsets if (frozenset(numbers), frozenset(subset)) not in spanned]
            for within in itertools.product(*({number, (number[0], ())} for number in numbers)):  # a spline has a line
                spanned.update((frozenset(within), frozenset(subset)) for subset in subsets)
            for coding in _merged([dict.fromkeys(subset, False) for subset in new]):
                used = [factor for factor in factors if factor.column in coding or not self._levels(factor)]
                choices = [self._choices(factor, coding) for factor in used]
                if (count := count + math.prod(map(len, choices))) > MAX_TERMS:
                    raise Declined(f"{key}: makes over {MAX_TERMS:,} terms, which is the most that newton takes")
                for backwards in itertools.product(*reversed(choices)):  # the first factor varies fastest, as in R
                    yield self._term(factors, dict(reversed(backwards)), coding)

    def _choices(self, factor: Factor, coding: _Coding) -> list[tuple[Part, str]]:
        """Return the parts that a factor gives to products, with their names."""
        name, column = self._names[factor.written], factor.column
        if factor.knots:
            curved = [Part(column, None, factor.knots, piece) for piece in range(len(factor.knots) - 2)]
            return [(part, f"{name}[{number}]") for number, part in enumerate([Part(column), *curved], 1)]
        if not self._levels(factor):
            return [(Part(column), name)]
        levels = [level for level in self._levels(factor) if coding[column] or level != self._references[column]]
        return [(Part(column, level), f"{name}={level}") for level in levels]

    def _term(self, factors: Sequence[Factor], parts: Mapping[Part, str], coding: _Coding) -> Term:
        first, *others = factors
        levels = tuple((part.column, part.level) for part in parts if part.level and not coding[part.column])
        kind: Literal["product", "spline", "level", "number"]
        kind = "product" if others else "spline" if first.knots else "level" if levels else "number"
        return Term(
            ":".join(parts.values()),
            kind,
            unit=math.prod(self._scaling[part.column][1] for part in parts if part.level is None),
            column=first.column if kind == "level" else "",
            group=self._group(factors),
            levels=levels,
            parts=tuple(parts),
        )

    @staticmethod
    def _centred(terms: list[Term]) -> list[Term]:
        """Centre each term whose centring only adds multiples of other terms, and so leaves the model as it is."""
        present = {frozenset(), *(frozenset(term.parts) for term in terms)}
        return [
            term._replace(is_centred=all(rest in present for _, rest in _without_some_values(term))) for term in terms
        ]

    def to_own_units(self, terms: Sequence[Term]) -> np.ndarray:
        """Return the matrix that turns the fitted coefficients of `terms`, which may have an intercept, into theirs."""
        places = {frozenset(term.parts): place for place, term in enumerate(terms)}
        matrix = np.zeros((len(terms), len(terms)))
        for place, term in enumerate(terms):
            for dropped, rest in _without_some_values(term) if term.is_centred else [((), frozenset(term.parts))]:
                if rest in places:  # a stratified model's baselines take up any constant
                    means = math.prod(-self._scaling[part.column][0] for part in dropped)
                    matrix[places[rest], place] = means / term.unit
        return matrix

    def matrix(self, terms: Sequence[Term], values: Values, origin: str, is_dense: bool) -> Any:
        """Return the design matrix of `terms`, which may have an intercept."""
        rows = len(next(iter(values.values())))
        widths = Counter(term.group or term.name for term in terms)
        is_dense = is_dense or len(terms) < SPARSE_FROM * len({(term.group, *_pieces(term)) for term in terms})
        require_room(origin, rows, widths if is_dense else dict.fromkeys(widths, 2))

        @functools.cache
        def pieces(column: str, knots: tuple[float, ...]) -> np.ndarray:
            found = spline_pieces(with_numpy, values[column][:, None], knots, np.float64)
            return np.ascontiguousarray(found.T) / self._scaling[column][1]

        def value(part: Part, is_centred: bool) -> np.ndarray:
            if part.level is not None:
                return values[part.column] == (self._columns[part.column].categories or []).index(part.level)
            if part.knots:
                return pieces(part.column, part.knots)[part.piece]
            centre, unit = self._scaling[part.column]
            return (values[part.column] - centre * is_centred) / unit

        def product(term: Term) -> np.ndarray:
            parts = [value(part, term.is_centred) for part in term.parts]
            return functools.reduce(np.multiply, parts) if parts else np.ones(rows)

        if not is_dense:
            return _sparse_matrix(map(product, terms), rows)
        x = np.empty((rows, len(terms)), order="F")
        for place, term in enumerate(terms):
            x[:, place] = product(term)
        return x

    def kernel(self, coefficients: np.ndarray, products: Products) -> np.ndarray:
        """Return the weights of the saved model's products, given the fitted coefficients of `self.terms`."""
        kernel = np.zeros(max(sum(products.widths), 1))
        starts = itertools.accumulate(products.widths, initial=0)
        in_model = zip(self._formula.terms, products.blocks, starts, strict=False)  # which may also have an offset
        groups = {self._group(factors): (factors, blocks, start) for factors, blocks, start in in_model}
        for term, coefficient in zip(self.terms, coefficients, strict=True):
            factors, blocks, start = groups[term.group]
            weights = np.array([coefficient])
            for factor, block in zip(factors, blocks, strict=True):
                weights = np.kron(weights, self._in_block(term, factor, len(block)))
            kernel[start : start + len(weights)] += weights
        return kernel

    def _in_block(self, term: Term, factor: Factor, size: int) -> np.ndarray:
        """Return a term's part for one factor as weights of that factor's block in `Products`."""
        weights = np.zeros(size)
        part = next((part for part in term.parts if part.column == factor.column), None)
        if part is None:
            weights[0] = 1
        elif part.level is not None:
            weights[1 + (self._columns[part.column].categories or []).index(part.level)] = 1
        elif part.knots:
            weights[2 + part.piece] = 1
        else:
            centre, unit = self._scaling[part.column]
            weights[:2] = 0 if term.is_centred else centre / unit, 1
        return weights


def _subsets(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return all the subsets, the smaller first."""
    return [subset for size in range(len(items) + 1) for subset in itertools.combinations(items, size)]


def _merged(codings: list[_Coding]) -> list[_Coding]:
    """Join each two codings that differ by one category's contrasts into one with all that category's levels."""
    for (first, short), (second, long) in itertools.combinations(enumerate(codings), 2):
        if len(long) == len(short) + 1 and short.items() <= long.items():
            joined = long | dict.fromkeys(long.keys() - short.keys(), True)
            return _merged([joined if at == second else other for at, other in enumerate(codings) if at != first])
    return codings


def _without_some_values(term: Term) -> list[tuple[tuple[Part, ...], frozenset[Part]]]:
    """Return the products into which a centred term expands: the values that give their means, and the other parts."""
    values = [part for part in term.parts if part.is_value]
    return [(dropped, frozenset(term.parts).difference(dropped)) for dropped in _subsets(values)]


def _pieces(term: Term) -> list[Part]:
    return [part for part in term.parts if part.knots]


def _sparse_matrix(columns: Iterator[np.ndarray], rows: int) -> Any:
    places, numbers = [], []
    for column in columns:
        places.append(np.flatnonzero(column))
        numbers.append(column[places[-1]].astype(float))
    starts = np.cumsum([0, *map(len, places)])
    return sparse.csc_array((np.concatenate(numbers), np.concatenate(places), starts), (rows, len(places))).tocsr()
