"""Cox's proportional hazards model, stratified by site."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fedjax_ssp.data.survival import times_and_events
from fedjax_ssp.models.families.family import Family, Likelihood, dense, linear_predictors, row_blocks

_LEAST_LOG_HAZARD = -300  # below the highest, so that no risk set's sum is zero


class _EfronSums(NamedTuple):
    """For each event time, sums over its tied events, times their mean weight. `size` is a risk set's hazard."""

    inverse: np.ndarray  # of 1 / size
    shared: np.ndarray  # of share / size
    inverse_squared: np.ndarray  # of 1 / size²
    shared_once: np.ndarray  # of share / size²
    shared_twice: np.ndarray  # of share² / size²


class CoxLikelihood(Likelihood):
    """The loss is the negative log of the partial likelihood, with Efron's method for ties.

    Of `d` events at one time, the `l`th sees the risk set less the share `l / d` of each of the `d`. With
    weights, each of the `d` counts by their mean weight, as in R and lifelines.

    Given a `time_unit`, each event's part in the derivatives is multiplied by its time in that unit. That gives the
    derivatives for effects that grow with time, which a test of proportional hazards needs.
    """

    def __init__(
        self,
        x: Any,
        y: np.ndarray,
        coefficients: np.ndarray,
        offset: np.ndarray | None = None,
        row_weights: np.ndarray | None = None,
        time_unit: float | None = None,
    ) -> None:
        times, self._has_event = times_and_events(y)
        event_times, self._tied = np.unique(times[self._has_event], return_counts=True)
        last = np.searchsorted(event_times, times, "right") - 1  # the latest risk set that a row is in
        is_at_risk = last >= 0
        self._last = last.clip(min=0)
        super().__init__(_without_constants(x, is_at_risk))
        self.loss = 0.0
        self.residuals = np.zeros(len(y))
        self.weights = np.zeros(len(y))
        if not len(event_times):
            return

        row_weights = np.ones(len(y)) if row_weights is None else row_weights
        risks = linear_predictors(self._x, coefficients, offset)
        risks = np.maximum(risks - risks[is_at_risk].max(), _LEAST_LOG_HAZARD)
        self._hazards = hazards = row_weights * np.exp(np.where(is_at_risk, risks, -np.inf))
        events = row_weights * self._has_event
        tied_weight = np.bincount(self._last, events)
        self._part_of_tie = events / tied_weight[self._last]
        if time_unit:
            tied_weight *= event_times / time_unit
        mean_weight = tied_weight / self._tied
        time = np.repeat(np.arange(len(event_times)), self._tied)
        share = (np.arange(len(time)) - (self._tied.cumsum() - self._tied)[time]) / self._tied[time]
        at_risk = np.bincount(self._last, hazards)[::-1].cumsum()[::-1]
        size = at_risk[time] - share * np.bincount(self._last, hazards * self._has_event)[time]
        terms = (1 / size, share / size, size**-2, share / size**2, (share / size) ** 2)
        self._sums = sums = _EfronSums(*(mean_weight * np.bincount(time, term) for term in terms))
        self.weights = hazards * (sums.inverse.cumsum()[self._last] - self._has_event * sums.shared[self._last])
        self.residuals = self.weights - self._part_of_tie * tied_weight[self._last]
        self.loss = mean_weight[time] @ np.log(size) - events @ risks

    def hessian(self) -> np.ndarray:
        total = super().hessian()
        for times, at_risk, of_events in self._risk_sets(row_blocks(len(self._tied), self._x.shape[1])):
            _, _, squared, once, twice = (column[times, None] for column in self._sums)
            total -= at_risk.T @ (squared * at_risk - once * of_events)
            total -= of_events.T @ (twice * of_events - once * at_risk)
        return total

    def row_gradients(self) -> Any:
        gradients = dense(super().row_gradients())
        for _, at_risk, of_events in self._risk_sets([slice(0, len(self._tied))] if len(self._tied) else []):
            inverse, shared, squared, once, twice = (column[:, None] for column in self._sums)
            has_event = self._has_event[:, None]
            exposure = (squared * at_risk - once * of_events).cumsum(axis=0)[self._last]
            exposure -= has_event * (once * at_risk - twice * of_events)[self._last]
            gradients -= self._hazards[:, None] * exposure
            gradients += self._part_of_tie[:, None] * (inverse * at_risk - shared * of_events)[self._last]
        return gradients

    def _risk_sets(self, blocks: list[slice]) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield blocks of event times, the latest first, with hazard-weighted sums of the risk sets and the events."""
        if not blocks:
            return
        places = (self._last, np.arange(len(self._last)))
        leaving = sparse.csr_array((self._hazards, places))
        with_event = sparse.csr_array((self._hazards * self._has_event, places))
        later = np.zeros(self._x.shape[1])
        for times in reversed(blocks):
            at_risk = later + dense(leaving[times] @ self._x)[::-1].cumsum(axis=0)[::-1]
            later = at_risk[0]
            yield times, at_risk, dense(with_event[times] @ self._x)

    def _centre(self) -> np.ndarray:
        """Return the site's weighted mean row. With no intercept, a row counts only by how it differs from that."""
        return self._x.T @ self.weights / max(self.weights.sum(), 1e-300)


def _without_constants(x: Any, is_at_risk: np.ndarray) -> Any:
    """Return rows in which a term that is constant among those at risk is exactly zero. A shift changes no estimate."""
    if not is_at_risk.any():
        return x
    if not sparse.issparse(x):
        return x - x[is_at_risk.argmax()]
    at_risk = x[is_at_risk]
    return sparse.csr_array(x * (dense(at_risk.max(axis=0)) != dense(at_risk.min(axis=0))).reshape(1, -1))


def breslow(y: np.ndarray, predictors: np.ndarray, row_weights: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return Breslow's cumulative hazard at the times `at`, for a linear predictor of 0."""
    times, has_event = times_and_events(y)
    different, place = np.unique(times, return_inverse=True)
    at_risk = np.bincount(place, row_weights * np.exp(predictors))[::-1].cumsum()[::-1]
    cumulative = np.cumsum(np.bincount(place, row_weights * has_event) / at_risk)
    return np.append(0, cumulative)[np.searchsorted(different, at, "right")]


COX = Family(
    name="cox",
    title="Cox, stratified by site, with Efron's ties",
    likelihood=CoxLikelihood,
    task="survival",
    outcome="an event with its time in data.time_column",
    is_stratified=True,
    predictor="Log hazard",  # which is also the prediction, since the baseline hazards stay at the sites
    ratio="Hazard ratio",
    outcome_cells=lambda y: times_and_events(y)[1].astype(int),
)
