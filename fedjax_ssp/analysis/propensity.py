"""What follows the model of the treatment: the check of overlap, and the balance that its weights achieve."""

from typing import Any

import numpy as np
from scipy import special

from fedjax_ssp.analysis.ask import Ask, SumQuestion
from fedjax_ssp.analysis.design import Sample
from fedjax_ssp.analysis.estimates import Row
from fedjax_ssp.analysis.newton import Fit
from fedjax_ssp.analysis.sums import Weighting, row_weights, treatment_log_odds, weighted
from fedjax_ssp.disclosure.cells import rounded
from fedjax_ssp.disclosure.regression import first_few
from fedjax_ssp.disclosure.studies import regression as rules
from fedjax_ssp.disclosure.weights import CONCENTRATION_REFUSAL, is_concentrated
from fedjax_ssp.errors import RunError
from fedjax_ssp.models.families.family import dense
from fedjax_ssp.report.statistics_text import BALANCED

OVERLAP_ADVICE = (
    "Weights can only compare people who could have had either treatment. Leave the others out with data.where, or "
    "change the terms of model.propensity."
)
# A treatment is almost certain if its odds are so many times the cohort's. Overlap is lacking if this share of rows is.
_CERTAIN_ODDS, _MAX_CERTAIN_SHARE = 100, 0.1


def checked_weighting(ask: Ask[Any], treatment: Fit) -> Weighting:
    """Return the weighting that a fitted model of the treatment implies. Refuse it if the groups do not overlap."""
    at_zero = treatment.at_zero
    share = 0.5 - float(at_zero.gradient[0]) / at_zero.rows  # at zero, each row's residual is 0.5 less its label
    weighting = Weighting(propensity=treatment.coefficients, treated_share=share)
    concentrated_sites, certain_rows = ask.total(OVERLAP, weighting)
    if certain_rows > _MAX_CERTAIN_SHARE * at_zero.rows:
        raise RunError(
            f"model.propensity: lack of overlap. For about {certain_rows / at_zero.rows:.0%} of the rows, the odds of "
            f"one treatment are over {_CERTAIN_ODDS} times those in the whole cohort. {OVERLAP_ADVICE}"
        )
    if concentrated_sites > 0.5:
        ask.refuse(RunError(CONCENTRATION_REFUSAL))
    return weighting


def rests_on_few(sample: Sample, request: Weighting) -> bool:
    """Return whether the coordinator's propensity model puts nearly all of a site's weight on a few people."""
    if sample.propensity is None:
        return False
    return is_concentrated(row_weights(weighted(sample, request)), sample.propensity.y == 1, sample.people)


def balance_rows(ask: Ask[Any], treatment: Fit, weighting: Weighting, notes: list[str]) -> list[Row]:
    """Return the rows of `balance.csv`: each term's standardised difference, the treated less the untreated.

    Both differences are divided by the standard deviation before weighting, so that only the means change.
    """
    design = ask.subject.design.propensity
    terms = len(design.terms)
    to_own = np.linalg.inv(design.to_own_units()[0])  # of the rows, which go the other way from the coefficients
    before, after, variances = np.zeros((3, 2, terms))
    for group, sums in enumerate(ask.total(BALANCE, weighting).reshape(2, -1)):
        (rows,), weighted_sums, products = np.split(sums, [1, 1 + terms])
        moments = products.reshape(terms, terms) / products[0]  # the first term is the intercept
        before[group] = moments[0] @ to_own
        after[group] = weighted_sums / weighted_sums[0] @ to_own
        covariance = (moments - np.outer(moments[0], moments[0])) * rows / max(rows - 1, 1)
        variances[group] = (to_own * (covariance @ to_own)).sum(axis=0)
    deviations = np.sqrt(variances.mean(axis=0).clip(min=0))
    table: list[Row] = [
        {
            "term": term.name,
            "smd_before": float((before[1, place] - before[0, place]) / deviations[place]),
            "smd_after": float((after[1, place] - after[0, place]) / deviations[place]),
        }
        for place, term in enumerate(design.terms)
        if place and treatment.is_estimated[place] and deviations[place]
    ]
    if unbalanced := [row["term"] for row in table if abs(row["smd_after"]) > BALANCED]:
        notes.append(
            f"After weighting, the treated and the untreated still differ by over {BALANCED} standard deviations in "
            f"{first_few(unbalanced)}. A spline or an interaction in model.propensity may help."
        )
    return table


def _overlap(sample: Sample, request: Weighting) -> np.ndarray:
    """Return 1 if the weights rest on a few people, and the rounded number of rows with an almost certain treatment."""
    log_odds = treatment_log_odds(sample, request)[1]
    is_certain = np.abs(log_odds - special.logit(request.treated_share)) > np.log(_CERTAIN_ODDS)
    return np.array([rests_on_few(sample, request), rounded(is_certain.sum(), sample.people.min_cell_size)], float)


def _balance(sample: Sample, request: Weighting) -> np.ndarray:
    """Return for the untreated, then the treated: their rows, the terms' weighted sums, and their products before."""
    before, after = row_weights(sample), row_weights(weighted(sample, request))
    assert sample.propensity
    parts = []
    for group in (0, 1):
        rows = np.flatnonzero(sample.propensity.y == group)
        x = sample.propensity.x[rows]
        parts += [np.array([len(rows)]), x.T @ after[rows], dense(x.T @ (x * before[rows, None])).ravel()]
    return np.concatenate(parts)


def balance_length(terms: int) -> int:
    return 2 * (1 + terms + terms**2)


OVERLAP = SumQuestion(rules.OVERLAP, Weighting, _overlap, lambda table: 2)
BALANCE = SumQuestion(
    rules.BALANCE, Weighting, _balance, lambda table: balance_length(len(table.design.propensity.terms))
)
