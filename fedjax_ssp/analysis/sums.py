"""The questions of a regression. Each answer is one array, of which only the sum over the sites is used."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.likelihoods import FAMILIES
from fedjax_ssp.data.survival import times_and_events
from fedjax_ssp.disclosure.regression import crosstab_counts, has_high_leverage, term_counts

_COUNTS = 4


class Summed(NamedTuple):
    name: str
    ask: Callable[..., np.ndarray]  # (a site's sample, what comes with the question) -> its part of the sum
    length: Callable[[Design], int]


# (a question, what comes with it) -> the sum of the sites' answers
Add = Callable[..., np.ndarray]


class Totals(NamedTuple):
    rows: float
    people: float
    events: float
    loss: float  # the negative log-likelihood, or half the sum of squares
    gradient: np.ndarray
    matrix: np.ndarray

    @staticmethod
    def of(summed: np.ndarray, terms: int) -> "Totals":
        counts, gradient, matrix = np.split(summed, [_COUNTS, _COUNTS + terms])
        return Totals._make([*counts.tolist(), gradient, matrix.reshape(terms, terms)])


def length_of(terms: int) -> int:
    return _COUNTS + terms + terms**2


def _derivatives(sample: Sample, coefficients: np.ndarray, by_person: bool = False) -> np.ndarray:
    """Return the fields of `Totals`. With `by_person`, the matrix is the sandwich's middle, and not the Hessian."""
    y = sample.y
    likelihood = FAMILIES[sample.family](sample.x, y, coefficients)
    matrix: Any
    if by_person:
        persons = np.arange(len(y)) if sample.people is None else np.unique(sample.people, return_inverse=True)[1]
        of_each = sparse.csr_array((np.ones(len(y)), (persons, np.arange(len(y)))), (len(y), len(y)))
        gradients = of_each @ likelihood.row_gradients()
        matrix = gradients.T @ gradients
        matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
    else:
        matrix = likelihood.hessian()
    events = {"linear": 0, "logistic": y.sum(), "cox": times_and_events(y)[1].sum()}[sample.family]
    people = len(y) if sample.people is None else len(np.unique(sample.people))
    return np.concatenate([[len(y), people, events, likelihood.loss], likelihood.gradient(), matrix.ravel()])


def _terms(sample: Sample) -> np.ndarray:
    """Return the rows that lack a value, the counts of `term_counts`, and any of `crosstab_counts`."""
    parts = [np.array([sample.incomplete]), term_counts(sample.x, sample.in_reference, sample.protected)]
    if sample.is_crosstab:
        parts.append(crosstab_counts(sample.x, sample.y, sample.protected))
    return np.concatenate(parts)


def crosstab_length(design: Design) -> int:
    return 2 * len(design.terms) + 1 if design.is_crosstab else 0


def _leverage(sample: Sample, coefficients: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    likelihood = FAMILIES[sample.family](sample.x, sample.y, coefficients)
    is_high = has_high_leverage(likelihood.leverages(inverse), likelihood.weighted_rows, inverse, sample.protected)
    return np.array([float(is_high)])


DERIVATIVES = Summed("derivatives", _derivatives, lambda design: length_of(len(design.terms)))
TERMS = Summed(
    "terms", _terms, lambda design: 1 + 3 * len(design.terms) + len(design.references) + crosstab_length(design)
)
LEVERAGE = Summed("leverage", _leverage, lambda design: 1)
