"""The questions of a regression. Each answer is one array, of which only the sum over the sites is used."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fedjax_ssp.analysis.ask import Request, SumQuestion
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.disclosure.regression import crosstab_counts, has_high_leverage, outcome_counts, term_counts
from fedjax_ssp.disclosure.studies import regression as rules
from fedjax_ssp.models.families.family import dense

_SCALARS = 5  # the fields of `Totals` before its gradient


class DerivativesRequest(Request):
    """Asks for a site's part of `Totals` at these coefficients."""

    coefficients: np.ndarray
    by_person: bool = False  # whether to send the middle of the sandwich for robust errors, in place of the Hessian

    def require_terms(self, terms: int) -> None:
        _require_shape(self.coefficients, terms)


class LeverageRequest(Request):
    """Asks whether one of a site's people has too much influence on this fit."""

    coefficients: np.ndarray
    inverse: np.ndarray  # of the pooled Hessian

    def require_terms(self, terms: int) -> None:
        _require_shape(self.coefficients, terms)
        _require_shape(self.inverse, terms, terms)


def _require_shape(array: np.ndarray, *shape: int) -> None:
    if array.shape != shape or array.dtype != np.float64:
        raise ValueError("wrong shape")


class Totals(NamedTuple):
    """The answer to `DERIVATIVES`, summed over the sites."""

    rows: float
    people: float
    events: float
    loss: float
    pearson: float
    gradient: np.ndarray
    matrix: np.ndarray  # the Hessian, or with `by_person` the middle of the sandwich

    @staticmethod
    def of(summed: np.ndarray, terms: int) -> "Totals":
        scalars, gradient, matrix = np.split(summed, [_SCALARS, _SCALARS + terms])
        return Totals._make([*scalars.tolist(), gradient, matrix.reshape(terms, terms)])


def derivatives_length(terms: int) -> int:
    """Return the length of an answer to `DERIVATIVES`."""
    return _SCALARS + terms + terms**2


def crosstab_length(design: Design) -> int:
    """Return how many numbers at the end of an answer to `TERMS` are the cross-tabulation."""
    return 2 * len(design.terms) + 1 if design.is_crosstab else 0


def _terms_length(design: Design) -> int:
    return 3 + 3 * len(design.terms) + len(design.references) + crosstab_length(design)


def _derivatives(sample: Sample, request: DerivativesRequest) -> np.ndarray:
    """Return a site's part of `Totals`."""
    family, rows = sample.family, len(sample.y)
    likelihood = family.likelihood(sample.x, sample.y, request.coefficients)
    if request.by_person:
        persons = np.arange(rows) if sample.clusters is None else np.unique(sample.clusters, return_inverse=True)[1]
        add_by_person = sparse.csr_array((np.ones(rows), (persons, np.arange(rows))), (rows, rows))
        gradients = add_by_person @ likelihood.row_gradients()
        matrix = dense(gradients.T @ gradients)
    else:
        matrix = likelihood.hessian()
    people = rows if sample.clusters is None else len(np.unique(sample.clusters))
    events = np.sum(family.outcome_cells(sample.y) == 1) if family.outcome_cells else 0
    scalars = [rows, people, events, likelihood.loss, likelihood.pearson]
    return np.concatenate([scalars, likelihood.gradient(), matrix.ravel()])


def _terms(sample: Sample, request: Request) -> np.ndarray:
    """Return the number of rows that lack a value, then `outcome_counts`, `term_counts` and any `crosstab_counts`."""
    parts = [
        np.array([sample.incomplete]),
        outcome_counts(sample.family, sample.y, sample.people),
        term_counts(sample.x, sample.in_reference, sample.people),
    ]
    if sample.is_crosstab and sample.family.outcome_cells:
        parts.append(crosstab_counts(sample.x, sample.family.outcome_cells(sample.y), sample.people))
    return np.concatenate(parts)


def _leverage(sample: Sample, request: LeverageRequest) -> np.ndarray:
    """Return [1] if one of a site's people has too high a leverage, and otherwise [0]."""
    likelihood = sample.family.likelihood(sample.x, sample.y, request.coefficients)
    leverages = likelihood.leverages(request.inverse)
    return np.array([float(has_high_leverage(leverages, likelihood.weighted_rows, request.inverse, sample.people))])


DERIVATIVES = SumQuestion(
    rules.DERIVATIVES, DerivativesRequest, _derivatives, lambda table: derivatives_length(len(table.design.terms))
)
TERMS = SumQuestion(rules.TERMS, Request, _terms, lambda table: _terms_length(table.design))
LEVERAGE = SumQuestion(rules.LEVERAGE, LeverageRequest, _leverage, lambda table: 1)
