"""The questions of a regression. Each answer is one array, of which only the sum over the sites is used."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse, special

from fedjax_ssp.analysis.ask import Request, SampleQuestion, SumQuestion
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.regression import crosstab_counts, has_high_leverage, outcome_counts, term_counts
from fedjax_ssp.disclosure.studies import regression as rules
from fedjax_ssp.disclosure.studies.declarations import QuestionRule
from fedjax_ssp.models.families.family import Likelihood, dense

Asked = TypeVar("Asked", SumQuestion, SampleQuestion)
_SCALARS = 7  # the fields of `Totals` before its gradient
_MAX_LOG_ODDS = 30  # of a propensity, so that no weight overflows


class Weighting(Request):
    """How a site weights its rows under `model.propensity`. The site works out the weights, and checks them."""

    propensity: np.ndarray | None = None  # the coefficients of the treatment's model
    treated_share: float = 0.5  # over all the sites, which stabilises the weights


class FitRequest(Weighting):
    """Asks about the fit with these coefficients."""

    coefficients: np.ndarray

    def require_terms(self, terms: int) -> None:
        _require_shape(self.coefficients, terms)


class DerivativesRequest(FitRequest):
    """Asks for a site's part of `Totals`."""

    by_person: bool = False  # whether to send the middle of the sandwich for robust errors, in place of the Hessian


class LeverageRequest(FitRequest):
    """Asks whether one of a site's people has too much influence on the fit."""

    inverse: np.ndarray  # of the pooled Hessian

    def require_terms(self, terms: int) -> None:
        super().require_terms(terms)
        _require_shape(self.inverse, terms, terms)


def _require_shape(array: np.ndarray, *shape: int) -> None:
    if array.shape != shape or array.dtype != np.float64:
        raise ValueError("wrong shape")


class Totals(NamedTuple):
    """The answer to `DERIVATIVES`, summed over the sites."""

    rows: float
    people: float
    events: float
    weight: float  # the sum of the rows' weights
    squared_weight: float  # and of their squares
    loss: float
    pearson: float
    gradient: np.ndarray
    matrix: np.ndarray  # the Hessian, or with `by_person` the middle of the sandwich

    @staticmethod
    def of(summed: np.ndarray, terms: int) -> "Totals":
        scalars, gradient, matrix = np.split(summed, [_SCALARS, _SCALARS + terms])
        return Totals._make([*scalars.tolist(), gradient, matrix.reshape(terms, terms)])

    @property
    def mean_weight(self) -> float:
        return self.weight / self.rows if self.rows else 1.0

    def at_mean_weight_one(self, by_person: bool) -> "Totals":
        """Return the sums for weights with a mean of 1, so that no threshold or ridge depends on their scale."""
        mean = self.mean_weight
        matrix = self.matrix / (mean**2 if by_person else mean)
        return self._replace(
            loss=self.loss / mean, pearson=self.pearson / mean, gradient=self.gradient / mean, matrix=matrix
        )


def derivatives_length(terms: int) -> int:
    """Return the length of an answer to `DERIVATIVES`."""
    return _SCALARS + terms + terms**2


def crosstab_length(design: Design) -> int:
    """Return how many numbers at the end of an answer to `TERMS` are the cross-tabulation."""
    return 2 * len(design.terms) + 1 if design.is_crosstab else 0


def _terms_length(design: Design) -> int:
    return 3 + 3 * len(design.terms) + len(design.reference_cells) + crosstab_length(design)


def treatment_log_odds(sample: Sample, request: Weighting) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows are treated, and each row's log-odds of treatment. Raise `ValueError` for a bad request."""
    treatment, coefficients = sample.propensity, request.propensity
    if treatment is None or coefficients is None:
        raise ValueError("the request and the study differ in having a propensity model")
    _require_shape(coefficients, treatment.x.shape[1])
    log_odds = treatment.x @ coefficients
    if not (0 < request.treated_share < 1 and np.isfinite(log_odds).all()):
        raise ValueError("not a propensity model")
    return treatment.y == 1, log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def weighted(sample: Sample, request: Weighting) -> Sample:
    """Return the rows with their sampling weights times any stabilised inverse probability of their own treatment."""
    if sample.propensity is None and request.propensity is None:
        return sample
    is_treated, log_odds = treatment_log_odds(sample, request)
    share = np.where(is_treated, request.treated_share, 1 - request.treated_share)
    weights = share / special.expit(np.where(is_treated, log_odds, -log_odds))
    return sample._replace(weights=weights * row_weights(sample), propensity=None)


def protected_if(has_sites: bool, question: Asked) -> Asked:
    """Return the question, or for a local table that names no sites, the one that is answered with no rule on cells."""
    answer: Callable[..., Any] = question.answer

    def exactly(sample: Sample, *others: Any) -> Any:
        return answer(sample._replace(people=sample.people._replace(min_cell_size=1)), *others)

    return question if has_sites else question._replace(answer=exactly)


def row_weights(sample: Sample) -> np.ndarray:
    return np.ones(len(sample.y)) if sample.weights is None else sample.weights


def summed_by_person(sample: Sample, gradients: Any) -> np.ndarray:
    """Return the middle of the sandwich: the products of each person's summed gradients."""
    if sample.clusters is not None:
        rows, persons = len(sample.y), np.unique(sample.clusters, return_inverse=True)[1]
        gradients = sparse.csr_array((np.ones(rows), (persons, np.arange(rows))), (rows, rows)) @ gradients
    return dense(gradients.T @ gradients)


def _likelihood(sample: Sample, request: FitRequest) -> Likelihood:
    return sample.family.likelihood(sample.x, sample.y, request.coefficients, sample.offset, sample.weights)


def _derivatives(sample: Sample, request: DerivativesRequest) -> np.ndarray:
    """Return a site's part of `Totals`."""
    sample = weighted(sample, request)
    family, rows, weights = sample.family, len(sample.y), row_weights(sample)
    likelihood = _likelihood(sample, request)
    matrix = summed_by_person(sample, likelihood.row_gradients()) if request.by_person else likelihood.hessian()
    people = People(sample.clusters, 1).total(rows)
    events = np.sum(family.outcome_cells(sample.y) == 1) if family.outcome_cells else 0
    scalars = [rows, people, events, weights.sum(), weights @ weights, likelihood.loss, likelihood.pearson]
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
    likelihood = _likelihood(weighted(sample, request), request)
    leverages = likelihood.leverages(request.inverse)
    return np.array([float(has_high_leverage(leverages, likelihood.weighted_rows, request.inverse, sample.people))])


DERIVATIVES = SumQuestion(
    rules.DERIVATIVES, DerivativesRequest, _derivatives, lambda table: derivatives_length(len(table.design.terms))
)
TERMS = SumQuestion(rules.TERMS, Request, _terms, lambda table: _terms_length(table.design))
LEVERAGE = SumQuestion(rules.LEVERAGE, LeverageRequest, _leverage, lambda table: 1)


class Questions(NamedTuple):
    """The questions that fit one model, and check it."""

    derivatives: SumQuestion
    terms: SumQuestion
    leverage: SumQuestion


def _about_treatment(question: SumQuestion, rule: QuestionRule) -> SumQuestion:
    """Return the same question about the model of the treatment. It has its own limit."""
    return SumQuestion(
        rule,
        question.request,
        lambda sample, request: question.answer(sample.propensity, request),
        lambda table: question.length(table._replace(design=table.design.propensity)),
    )


OF_OUTCOME = Questions(DERIVATIVES, TERMS, LEVERAGE)
OF_TREATMENT = Questions(*map(_about_treatment, OF_OUTCOME, rules.OF_TREATMENT))
