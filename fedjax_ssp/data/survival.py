"""Times to an event. A label is the time, with a minus sign if the follow-up ended without the event."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.data.small_cells import People, cuts

_INTERVALS = 15


class LifeTable(NamedTuple):
    """How many have had the event, and how many were censored, up to some round times."""

    at_risk: int  # at the start
    events: list[tuple[float, int]]
    censored: list[tuple[float, int]]
    has_few_events: bool = False

    def is_sound(self) -> bool:
        series = [np.array([(0, 0), *one], float) for one in (self.events, self.censored)]
        rise = all(len(one) <= 100 and np.isfinite(one).all() and (np.diff(one, axis=0) >= 0).all() for one in series)
        return bool(rise and sum(one[-1, 1] for one in series) <= self.at_risk)


def times_and_events(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.abs(y), ~np.signbit(y)


def life_table(y: np.ndarray, people: People, told_rows: int | None = None) -> LifeTable:
    """Counts grow by a smallest cell at least, and it ends while as many people are still at risk.

    A few events are told as half a smallest cell, by the end. To tell only the time before them would favour survival.
    """
    order = np.argsort(np.abs(y))
    (times, has_event), people = times_and_events(y[order]), people.take(order)
    latest = times[::-1] if people.ids is None else times[::-1][np.sort(np.unique(people.ids[::-1], True)[1])]
    horizon = float(latest[people.fewest - 1]) if len(latest) >= people.fewest else 0
    if horizon < 1e-30:
        return LifeTable(0, [], [])
    unit = 10.0 ** math.floor(math.log10(horizon / _INTERVALS))
    step = next(factor * unit for factor in (1, 2, 5, 10) if horizon <= _INTERVALS * factor * unit)
    grid = [float(f"{step * number:.3g}") for number in range(1, math.ceil(horizon / step))]

    def series(among: np.ndarray) -> list[tuple[float, int]]:
        own, rows = people.take(among), int(among.sum())
        reached = np.searchsorted(times[among], grid, "right").tolist()

        def may_be_told(part: slice) -> bool:
            return not own.take(part).are_few(np.ones(rows, bool)[part])

        whole = [rows] * may_be_told(slice(rows)) if rows in reached else []
        told = {0, *cuts(reached, rows, may_be_told), *whole}
        return [(end, count) for end, count in zip(grid, reached, strict=True) if count in told]

    are_few = people.are_few(has_event)
    events = [(grid[-1], people.fewest // 2)] if are_few else series(has_event)
    return LifeTable(len(y) if told_rows is None else told_rows, events, series(~has_event), are_few)


def kaplan_meier(tables: Sequence[LifeTable]) -> dict[str, Any]:
    """Of all their people. Between the times that a table tells, its censorings are spread evenly."""
    tables = [table for table in tables if table.events]
    if {table.has_few_events for table in tables if table.events[-1][1]} == {True}:  # it would rest on guesses alone
        tables = []
    grid = np.unique([0.0, *(end for table in tables for end, _ in (*table.events, *table.censored))])
    grid = grid[grid <= max((table.events[-1][0] for table in tables), default=0)]
    at_risk, events, censored = np.zeros((3, len(grid) - 1))
    for table in tables:
        left = np.interp(grid, *np.array([(0, 0), *table.censored]).T)
        died = _events_by(grid, table, left)
        is_followed = grid[1:] <= table.events[-1][0]
        at_risk += is_followed * (table.at_risk - died - left)[:-1]
        events += is_followed * np.diff(died)
        censored += is_followed * np.diff(left)
    survival = np.cumprod(1 - events / np.maximum(at_risk - censored / 2, 1))
    return {"time": grid.tolist(), "survival": [1.0, *survival.clip(0, 1).tolist()]}


def _events_by(grid: np.ndarray, table: LifeTable, censored: np.ndarray) -> np.ndarray:
    """Between the times that the table tells, they are spread as those at risk are."""
    times, counts = np.array([(0, 0), *table.events]).T
    at_risk = np.maximum(table.at_risk - np.interp(grid, times, counts) - censored, 1)
    exposure = np.append(0, np.cumsum(np.diff(grid) * (at_risk[1:] + at_risk[:-1])))
    return np.interp(exposure, np.interp(times, grid, exposure), counts)
