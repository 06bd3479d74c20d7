"""The baseline hazard of Cox's model at the times in `model.risk_at`, by site and pooled."""

from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter

from fedjax_ssp.analysis.ask import Ask, SampleQuestion, SumQuestion
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.stages import Fitted
from fedjax_ssp.analysis.sums import FitRequest, protected_if, row_weights, weighted
from fedjax_ssp.config import Config
from fedjax_ssp.config.values import MAX_TIMES
from fedjax_ssp.disclosure.hazards import has_few_events, released_hazards
from fedjax_ssp.disclosure.regression import first_few
from fedjax_ssp.disclosure.studies import regression as rules
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.models.baseline import Baseline
from fedjax_ssp.models.families.cox import breslow
from fedjax_ssp.models.families.family import linear_predictors

_LEAST_MASKED = 1e-12  # a masked sum has 18 decimal places


class BaselineRequest(FitRequest):
    """Asks for the cumulative hazard at these rising times."""

    times: list[float]


class OwnHazards(NamedTuple):
    hazards: list[Annotated[FiniteFloat, Field(ge=0)]]  # at as many of the times as the site's follow-up reaches


def risk_times(config: Config) -> list[float]:
    return sorted(set(map(float, config.model.risk_at)))


def baseline(ask: Ask[Any], stages: Fitted, config: Config, notes: list[str]) -> Baseline:
    """Return the pooled baseline hazard and, without secure aggregation, each site's.

    From one time to the next, the pooled hazard rises by the mean rise at the sites that follow people so long. Each
    site counts by its rows, or by their weights.
    """
    times = risk_times(config)
    request = BaselineRequest(coefficients=stages.coefficients, times=times, **dict(stages.weighting))
    sums = ask.total(protected_if(ask.checks_disclosure, POOLED_BASELINE), request)
    rises, weights = sums.reshape(2, -1)[:, : len(times)]
    if not weights.all():
        raise InputError(
            f"model.risk_at: no site follows enough people until {times[weights.argmin()]:.12g}. Choose an earlier "
            "time, in the unit of the time column."
        )
    hazards = np.cumsum(rises / weights)
    if not np.isfinite(hazards).all() or (config.privacy.secure_sum and 0 < rises.max() < _LEAST_MASKED):
        raise RunError("model.risk_at: the baseline hazard is out of range. Is data.standardise off?")
    sites = {}
    if len(ask.subject.sites) > 1 and not config.privacy.secure_sum:
        answers = ask.each_sample(protected_if(ask.checks_disclosure, SITE_BASELINE), request)
        sites = {site: _padded(own.hazards, len(times)) for site, own in answers.items() if own}
        if absent := [site for site in answers if site not in sites]:
            notes.append(
                f"No baseline hazard of {first_few(absent)}, where too few people have had the event or are followed "
                "so long. The pooled one includes them as far as their follow-up reaches."
            )
    return Baseline(times, hazards.tolist(), sites)


def own_baseline(sample: Sample, request: BaselineRequest) -> Baseline | None:
    """Return the baseline hazard for a site's own copy of the model."""
    own = _own_hazards(sample, None, request)
    return Baseline(request.times, _padded(own.hazards, len(request.times)), {}) if own else None


def _padded(hazards: list[float], times: int) -> list[float | None]:
    return [*hazards, *[None] * times][:times]


def _hazards(sample: Sample, request: BaselineRequest) -> np.ndarray:
    """Return a weighted site's cumulative hazard at as many of the times as its follow-up reaches."""
    if not len(sample.y):
        return np.zeros(0)
    predictors = linear_predictors(sample.x, request.coefficients, sample.offset)
    weights = row_weights(sample)
    per_event = weights.mean() / (weights @ np.exp(predictors))  # while everybody is at risk
    exact = partial(breslow, sample.y, predictors, weights)
    hazards = released_hazards(sample.y, sample.people, exact, per_event, np.array(request.times))
    return hazards[~np.isnan(hazards)]


def _part_of_pooled(sample: Sample, request: BaselineRequest) -> np.ndarray:
    """Return a site's weight times the rise in its hazard up to each time, and then its weight at each time."""
    sample = weighted(sample, request)
    hazards = _hazards(sample, request)
    part = np.zeros((2, MAX_TIMES))
    part[:, : len(hazards)] = np.diff(hazards, prepend=0), np.ones(len(hazards))
    return part.ravel() * row_weights(sample).sum()


def _own_hazards(sample: Sample, design: Design | None, request: BaselineRequest) -> OwnHazards | None:
    if has_few_events(sample.y, sample.people):
        return None
    hazards = _hazards(weighted(sample, request), request)
    return OwnHazards(hazards.tolist()) if len(hazards) else None


POOLED_BASELINE = SumQuestion(rules.POOLED_BASELINE, BaselineRequest, _part_of_pooled, lambda table: 2 * MAX_TIMES)
SITE_BASELINE = SampleQuestion(
    rules.SITE_BASELINE,
    BaselineRequest,
    _own_hazards,
    lambda sent, table: TypeAdapter(OwnHazards).validate_python([sent["hazards"]]),
)
