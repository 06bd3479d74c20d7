"""Tests whether the effects in Cox's model grow or fade with time, from the sites' sums."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedjax_ssp.analysis.ask import Ask, SumQuestion
from fedjax_ssp.analysis.design import Sample
from fedjax_ssp.analysis.estimates import Row, chi_squared_row, wald
from fedjax_ssp.analysis.newton import Fit
from fedjax_ssp.analysis.stages import Fitted
from fedjax_ssp.analysis.sums import FitRequest, protected_if, summed_by_person, weighted
from fedjax_ssp.data.survival import times_and_events
from fedjax_ssp.disclosure.hazards import has_few_events
from fedjax_ssp.disclosure.studies import regression as rules
from fedjax_ssp.models.families.cox import CoxLikelihood

_SCALARS = 4  # sites with too few events; then the events, and the sums of their times and of the times' squares
_MAX_ROBUST_TERMS = 200  # the robust test sends six matrices


class TrendRequest(FitRequest):
    """Asks for the derivatives by the coefficients, and by their trends with time."""

    time_unit: Annotated[float, Field(gt=0, allow_inf_nan=False)]  # which keeps the sums small enough to be masked
    by_person: bool = False  # whether to add what a robust test needs


def trend_tests(ask: Ask[Any], stages: Fitted, notes: list[str]) -> list[Row]:
    """Return a test of proportional hazards for each term, and one for all the terms together."""
    design, fitted = ask.subject.design, stages.outcome
    terms = len(design.terms)
    if fitted.is_robust and terms > _MAX_ROBUST_TERMS:
        notes.append(f"With robust errors, proportional hazards are only tested for up to {_MAX_ROBUST_TERMS} terms.")
        return []
    unit = float(max((table.step for table in ask.subject.data.life_tables or ()), default=1))
    request = TrendRequest(
        coefficients=fitted.coefficients, time_unit=unit, by_person=fitted.is_robust, **dict(stages.weighting)
    )
    question = TRENDS._replace(length=lambda table: _length(terms, fitted.is_robust))
    sums = ask.total(protected_if(ask.checks_disclosure, question), request)
    (withheld, events, times, squares), gradient, trend, matrices = np.split(
        sums, [_SCALARS, _SCALARS + terms, _SCALARS + 2 * terms]
    )
    if withheld > 0.5:
        notes.append(
            f"The tests of proportional hazards leave out {withheld:.0f} of the {len(ask.subject.sites)} sites, at "
            "which only a few people have had the event."
        )
    spread = squares - times**2 / max(events, 1)
    if spread <= 1e-10 * squares:  # there are no events, or all are at one time
        return []
    places = np.flatnonzero(fitted.is_estimated)
    if fitted.is_robust:
        to_own = design.to_own_units()[0][np.ix_(places, places)]
        values, covariance = _robust_scores(gradient, trend, matrices, places, to_own)
    else:
        values, covariance = _scaled_schoenfeld(trend - gradient * times / events, spread, fitted)
        to_own = design.to_own_units()[0][places]
        values, covariance = to_own @ values, to_own @ covariance @ to_own.T
    rows = [
        chi_squared_row(
            f"proportional hazards: {design.terms[place].name}", wald(values[[at]], covariance[[at]][:, [at]]), 1
        )
        for at, place in enumerate(places)
    ]
    return [*rows, chi_squared_row("proportional hazards (global)", wald(values, covariance), len(places))]


def _scaled_schoenfeld(scores: np.ndarray, spread: float, fitted: Fit) -> tuple[np.ndarray, np.ndarray]:
    """Return each coefficient's slope with time, and the slopes' covariance, as Grambsch and Therneau (1994) do.

    Like lifelines, they take each event to carry the same share of the information.
    """
    covariance = fitted.covariance * fitted.totals.events / spread
    return covariance @ scores, covariance


def _robust_scores(
    gradient: np.ndarray, trend: np.ndarray, matrices: np.ndarray, places: np.ndarray, to_own: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores for each term times time, and their sandwich covariance, allowing for the fitted terms."""
    terms = len(gradient)
    hessian, crossed = matrices[: 2 * terms**2].reshape(2, terms, terms)[:, places][:, :, places]
    both = np.append(places, terms + places)
    middle = matrices[2 * terms**2 :].reshape(2 * terms, 2 * terms)[np.ix_(both, both)]
    explained = np.linalg.lstsq(hessian, crossed, rcond=None)[0].T
    contrast = np.linalg.solve(to_own.T, np.hstack([-explained, np.eye(len(places))]))
    return contrast @ np.append(gradient, trend)[both], contrast @ middle @ contrast.T


def _length(terms: int, by_person: bool = False) -> int:
    return _SCALARS + 2 * terms + (6 * terms**2 if by_person else 0)


def _trends(sample: Sample, request: TrendRequest) -> np.ndarray:
    """Return the scalars and the two gradients. For a robust test, add two Hessians and the sandwich's middle."""
    if has_few_events(sample.y, sample.people):
        return np.eye(1, _length(sample.x.shape[1], request.by_person))[0]
    sample = weighted(sample, request)
    times, has_event = times_and_events(sample.y)
    times = times[has_event] / request.time_unit
    likelihoods = [
        CoxLikelihood(sample.x, sample.y, request.coefficients, sample.offset, sample.weights, unit)
        for unit in (None, request.time_unit)
    ]
    parts = [np.array([0, len(times), times.sum(), times @ times]), *(each.gradient() for each in likelihoods)]
    if request.by_person:
        parts += [each.hessian().ravel() for each in likelihoods]
        parts.append(summed_by_person(sample, np.hstack([each.row_gradients() for each in likelihoods])).ravel())
    return np.concatenate(parts)


TRENDS = SumQuestion(rules.TRENDS, TrendRequest, _trends, lambda table: _length(len(table.design.terms)))
