"""Times to an event. A label is the time, with a minus sign if the follow-up ended without the event."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_INTERVALS = 250
# A curve from rounded counts ends where fewer people are at risk than so many times the rounding of one site.
_ROUNDINGS_AT_RISK = 4
_Z = 1.959963984540054  # for a 95% interval


class LifeTable(NamedTuple):
    """Cumulative counts at the times `step`, `2 * step`, and so on."""

    rows: int  # at risk at the start
    step: float
    events: list[int]  # up to each time
    censored: list[int]  # before the events of the interval that ends at each time
    rounding: int = 1  # the multiple to which those two are rounded
    ended: Sequence[int] = ()  # the rows whose follow-up ended before each time, with the event or without

    def is_sound(self) -> bool:
        series = (self.events, self.censored, list(self.ended))
        if not all(0 < len(counts) == len(self.events) <= _MAX_INTERVALS for counts in series):
            return False
        if not 1e-30 < self.step < 1e39:
            return False
        rise = all(0 <= counts[0] <= counts[-1] < 2**40 and counts == sorted(counts) for counts in series)
        return rise and 0 < self.rows < 2**40 and 0 < self.rounding < 2**40


class LogRankSums(NamedTuple):
    """One site's part of the log-rank test, which is stratified by site."""

    groups: list[str]  # none if the site adds nothing
    excess: list[float]  # each group's observed events, less those expected if all had the same hazard
    covariance: list[list[float]]  # of those
    is_complete: bool  # False if rows that belong in the test may have been left out

    def is_sound(self) -> bool:
        size = len(set(self.groups))
        rows = [self.excess, *self.covariance]
        has_its_shape = size == len(self.groups) == len(self.covariance) and all(len(row) == size for row in rows)
        return has_its_shape and all(abs(value) < 2**40 for row in rows for value in row)


def times_and_events(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.abs(y), ~np.signbit(y)


def life_table(y: np.ndarray, end: float | None = None) -> LifeTable:
    """Count events and censorings on a grid of round times that reaches `end`, by default the latest time."""
    times, has_event = times_and_events(y.astype(float))
    end = float(times.max()) if end is None else end
    step = _step_for(end)
    intervals = _interval_of(end, step)
    event_times = np.sort(times[has_event])
    events = np.bincount(_interval_of(event_times, step).clip(max=intervals + 1), minlength=intervals + 2)
    events_so_far = events.cumsum()

    # Someone who is censored within an interval was at risk for some of its events. The share of those events that
    # came later is counted as having left before the interval. That is exact for tied times, as at yearly visits.
    ends = times[~has_event]
    interval = _interval_of(ends, step).clip(max=intervals + 1)
    later = events_so_far[interval] - np.searchsorted(event_times, ends, "right")
    left_before = np.where(events[interval] > 0, later / np.maximum(events[interval], 1), ends == 0)
    leaving = np.bincount(interval, left_before, intervals + 3) + np.bincount(
        interval + 1, 1 - left_before, intervals + 3
    )
    censored = np.round(leaving.cumsum()).astype(int)
    table = LifeTable(len(y), step, events_so_far[1 : intervals + 1].tolist(), censored[1 : intervals + 1].tolist())
    return table._replace(ended=ended_before(y, table).sum(axis=0).tolist())


def ended_before(y: np.ndarray, table: LifeTable) -> np.ndarray:
    """Return two rows: the events and the censorings that come before each time of a table's grid."""
    times, has_event = times_and_events(y.astype(float))
    grid = table.step * np.arange(1, len(table.events) + 1) * (1 - 2e-7)  # in float32, 0.7 is a little less
    return np.array([np.searchsorted(np.sort(times[rows]), grid) for rows in (has_event, ~has_event)])


def _step_for(end: float) -> float:
    """Return 1, 5, 10, 50 or the like. Each divides the next, so a coarser grid is part of every finer one."""
    if end < 1e-20:
        return 1.0
    power = math.floor(math.log10(end / _MAX_INTERVALS))
    steps = (float(f"{factor}e{power}") for factor in (1, 5, 10))
    return next(step for step in steps if _interval_of(end, step) <= _MAX_INTERVALS)


def _interval_of(times: Any, step: float) -> Any:
    """Return the number, from 1, of the interval that each time is in. An interval includes its end."""
    # In float32, 0.3 is a little more than three steps of 0.1.
    return np.ceil(np.divide(times, step) * (1 - 2e-7)).clip(1, 2**40).astype(np.int64)


def kaplan_meier(tables: Sequence[LifeTable]) -> dict[str, Any]:
    """Return the pooled Kaplan-Meier curve on the coarsest of the tables' grids, as far as its counts carry it."""
    step = max(table.step for table in tables)
    parts = [_on_grid(table, step) for table in tables]
    at_risk, events, noise, followed = np.zeros((4, max(len(site_events) for _, site_events in parts)))
    for table, (site_at_risk, site_events) in zip(tables, parts, strict=True):
        at_risk[: len(site_events)] += site_at_risk
        events[: len(site_events)] += site_events
        noise[: len(site_events)] += table.rounding**2 if table.rounding > 1 else 0
        every = round(step / table.step)
        ended = np.array(table.ended[every - 1 :: every])
        followed[: len(ended)] += np.maximum(table.rows - ended, 0)
    is_reliable = np.logical_and.accumulate(at_risk >= np.maximum(1, _ROUNDINGS_AT_RISK * np.sqrt(noise)))
    if _hides_most_events(tables):
        is_reliable[:] = False
    at_risk, events = at_risk[is_reliable], events[is_reliable]
    times = [float(f"{step * number:.12g}") for number in range(1, len(events) + 1)]
    curve = _curve(sum(table.rows for table in tables), times, at_risk, events)
    # The estimate needs those at risk within each interval. A reader expects those at risk at its end.
    curve["at_risk"][1:] = followed[is_reliable].astype(int).tolist()
    return curve


def exact_kaplan_meier(y: np.ndarray) -> dict[str, Any]:
    """Return the Kaplan-Meier curve at each of the rows' own times."""
    times = np.unique(np.abs(y))
    curve = _curve(len(y), times.tolist(), *_at_risk_and_events(y, times))
    return {name: values[1:] for name, values in curve.items()} if 0 in times[:1] else curve


def _curve(rows: int, times: list[float], at_risk: np.ndarray, events: np.ndarray) -> dict[str, Any]:
    """Return a curve from time 0, with 95% intervals from Greenwood's variance on the log-log scale."""
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        spread = np.exp(-_Z * np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))) / np.log(survival))
        low, high = np.where((survival > 0) & (survival < 1), survival ** np.array([spread, 1 / spread]), survival)
    return {
        "time": [0.0, *times],
        "survival": [1.0, *survival.tolist()],
        "at_risk": [rows, *np.round(at_risk).astype(int).tolist()],
        "ci_low": [1.0, *low.tolist()],
        "ci_high": [1.0, *high.tolist()],
    }


def log_rank_sums(groups: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's observed less expected events, and their hypergeometric covariance."""
    times, has_event = times_and_events(np.concatenate(groups))
    event_times = np.unique(times[has_event])
    at_risk, events = np.stack([_at_risk_and_events(y, event_times) for y in groups], axis=1)
    all_at_risk, all_events = at_risk.sum(axis=0), events.sum(axis=0)
    shares = at_risk / all_at_risk
    weights = all_events * (all_at_risk - all_events) / np.maximum(all_at_risk - 1, 1)
    return events.sum(axis=1) - shares @ all_events, np.diag(shares @ weights) - (shares * weights) @ shares.T


def _at_risk_and_events(y: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return two rows: how many are at risk at each of the times, and how many have the event just then."""
    times, has_event = times_and_events(y)
    event_times = np.sort(times[has_event])
    events = np.searchsorted(event_times, at, "right") - np.searchsorted(event_times, at)
    return np.array([len(y) - np.searchsorted(np.sort(times), at), events], float)


def _on_grid(table: LifeTable, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the number at risk and the events in each interval of a grid that is as coarse as the table's, or more."""
    events = np.diff(table.events, prepend=0)
    interval = np.arange(len(events)) // round(step / table.step)
    starts = np.flatnonzero(np.diff(interval, prepend=-1))
    summed = np.bincount(interval, events)
    censored_at_events = np.bincount(interval, events * np.array(table.censored)) / np.maximum(summed, 1)
    censored = np.where(summed > 0, censored_at_events, np.take(table.censored, starts))
    return np.maximum(table.rows - (summed.cumsum() - summed) - censored, summed), summed


def _hides_most_events(tables: Sequence[LifeTable]) -> bool:
    """Return whether the events that were rounded away at whole sites could be half as many as all the others."""
    hidden = sum((table.rounding - 1) // 2 for table in tables if not table.events[-1])
    return 2 * hidden > sum(table.events[-1] for table in tables)
