"""The loss of a linear, logistic or Cox model, and its derivatives, as a question. All are sums over the devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.data.survival import times_and_events
from fedjax_ssp.question import Holder, Question

_COUNTS = 4
_LEAST_LOG_HAZARD = -300  # below the highest, so that no risk set's sum is zero


class Point(NamedTuple):
    family: str
    coefficients: np.ndarray
    by_person: bool = False  # whether to give the sandwich's middle in place of the Hessian


class Derivatives(NamedTuple):
    totals: np.ndarray  # the fields of `Totals`, flat, so that the sites' can be added


class Totals(NamedTuple):
    rows: float
    people: float
    events: float
    loss: float  # the negative log-likelihood, or half the sum of squares
    gradient: np.ndarray
    matrix: np.ndarray


def length_of(terms: int) -> int:
    return _COUNTS + terms + terms**2


def _linear(x: np.ndarray, y: np.ndarray, beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """As the next two: the loss, each row's gradient, and the Hessian."""
    errors = x @ beta - y
    return errors @ errors / 2, x * errors[:, None], x.T @ x


def _logistic(x: np.ndarray, y: np.ndarray, beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    against = (1 - 2 * y) * (x @ beta)  # the log-odds of the class that a row does not have
    weighted = x * np.sqrt(expit(against) * expit(-against))[:, None]
    return np.logaddexp(0, against).sum(), x * ((1 - 2 * y) * expit(against))[:, None], weighted.T @ weighted


def _cox(x: np.ndarray, y: np.ndarray, beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Efron's ties: the `l`th of `d` events at one time sees the risk set less `l / d` of each of the `d`."""
    times, has_event = times_and_events(y)
    if not has_event.any():
        return 0.0, 0 * x, np.zeros((len(beta), len(beta)))
    moments, tied = np.unique(times[has_event], return_counts=True)
    last = np.searchsorted(moments, times, "right") - 1  # the latest risk set that a row is in
    is_at_risk = last >= 0
    # So that a term which is constant at this site comes out as exactly zero.
    x = (x - x[has_event][0]) * is_at_risk[:, None]
    risks = x @ beta
    risks = np.maximum(risks - risks[is_at_risk].max(), _LEAST_LOG_HAZARD)
    hazards, last = np.exp(np.where(is_at_risk, risks, -np.inf)), last.clip(min=0)

    def by_moment(values: np.ndarray, places: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(moments), values.shape[1]))
        np.add.at(sums, places, values)
        return sums

    moment = np.repeat(np.arange(len(moments)), tied)
    share = ((np.arange(len(moment)) - (tied.cumsum() - tied)[moment]) / tied[moment])[:, None]
    weighted = np.column_stack([hazards, hazards[:, None] * x])
    sums = by_moment(weighted, last)[::-1].cumsum(axis=0)[::-1][moment]
    sums -= share * by_moment(weighted[has_event], last[has_event])[moment]
    means = sums[:, 1:] / sums[:, :1]
    rates = np.column_stack([np.ones(len(means)), means]) / sums[:, :1]
    exposure = (
        by_moment(rates, moment).cumsum(axis=0)[last] - has_event[:, None] * by_moment(share * rates, moment)[last]
    )
    expected = hazards[:, None] * exposure
    gradients = expected[:, :1] * x - expected[:, 1:]
    gradients -= has_event[:, None] * (x - (by_moment(means, moment) / tied[:, None])[last])
    return np.log(sums[:, 0]).sum() - risks[has_event].sum(), gradients, (x * expected[:, :1]).T @ x - means.T @ means


def _ask(holder: Holder, point: Point) -> Derivatives:
    sample: Sample = holder.training
    x, y, people = sample
    loss, gradients, matrix = {"linear": _linear, "logistic": _logistic, "cox": _cox}[point.family](
        x, y, point.coefficients
    )
    persons = np.arange(len(y)) if people is None else np.unique(people, return_inverse=True)[1]
    if point.by_person:
        of_each = np.zeros_like(gradients)
        np.add.at(of_each, persons, gradients)
        matrix = of_each.T @ of_each
    events = {"linear": 0, "logistic": y.sum(), "cox": times_and_events(y)[1].sum()}[point.family]
    counts = [len(y), persons.max(initial=-1) + 1, events, loss]
    return Derivatives(np.concatenate([counts, gradients.sum(axis=0), matrix.ravel()]))


def _read(sent: Any, design: Design) -> Derivatives | None:
    totals = sent.get("totals") if isinstance(sent, dict) else None
    fits = isinstance(totals, np.ndarray) and totals.shape == (length_of(len(design.terms)),) and totals.dtype == float
    return Derivatives(totals) if fits and np.isfinite(totals).all() else None  # type: ignore[arg-type]


def _combine(answers: Mapping[str, Derivatives], design: Design) -> Totals:
    counts, gradient, matrix = np.split(
        np.sum([one.totals for one in answers.values()], axis=0), [_COUNTS, _COUNTS + len(design.terms)]
    )
    return Totals._make([*counts.tolist(), gradient, matrix.reshape(len(gradient), -1)])


DERIVATIVES = Question("derivatives", _ask, _combine, _read)
