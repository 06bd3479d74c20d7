"""Table 1, from the sites' descriptions. A figure that rests on a hidden cell is marked, and is in no file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.analysis.description import Description
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.encoding import pooled
from fedjax_ssp.data.spelling import category_names

ALL = "all"


class Count(NamedTuple):
    rows: int = 0
    is_exact: bool = False

    @property
    def exact(self) -> int | None:
        return self.rows if self.is_exact else None


class Cells(NamedTuple):
    """Of one column at one site, or at all."""

    given: Count = Count()
    missing: Count = Count()
    levels: Mapping[str, Count] = {}
    moments: tuple[float, float, float] | None = None  # of how many values, their mean and their variance
    lacks_a_few: bool = False  # whether those leave out a site's values, which were too few to be told

    @property
    def mean_and_deviation(self) -> tuple[float, float] | None:
        if self.moments is None:
            return None
        count, mean, variance = self.moments
        return mean, math.sqrt(variance * count / max(count - 1, 1))


class Entry(NamedTuple):
    column: str
    is_text: bool
    levels: list[str]  # none for a quantity
    cells: dict[str, Cells]  # by site, with `ALL` last


def entries(sites: Mapping[str, Description | None]) -> list[Entry]:
    told = [one for one in sites.values() if one]
    found = []
    for column in dict.fromkeys(name for one in told for name in one.table.columns):
        spelled = category_names([[*one.levels.get(column, ()), *one.hidden.get(column, ())] for one in told])
        is_text = any(column in one.table.categories for one in told)
        is_coded = is_text or all(column in one.levels for one in told if column in one.table.columns)
        levels = natural_order({*spelled.values()}) if is_coded else []
        cells = {site: _cells(one, column, levels, spelled) for site, one in sites.items()}
        found.append(Entry(column, is_text, levels, cells | {ALL: _whole([*cells.values()], levels, is_text)}))
    return found


def csv_rows(table: Sequence[Entry]) -> list[dict[str, Any]]:
    rows = []
    for site in table[0].cells:
        for entry in table:
            cells = entry.cells[site]
            mean, deviation = (not cells.lacks_a_few and cells.mean_and_deviation) or (None, None)
            blank = {"site": site, "column": entry.column} | dict.fromkeys(("level", "count", "missing", "mean", "sd"))
            rows.append(
                blank | {"count": cells.given.exact, "missing": cells.missing.exact, "mean": mean, "sd": deviation}
            )
            if entry.is_text or entry.cells[ALL].moments is None:  # codes whose mean is hidden
                rows += [
                    blank | {"level": level, "count": cells.levels.get(level, Count()).exact} for level in entry.levels
                ]
    return rows


def _cells(one: Description | None, column: str, levels: list[str], spelled: Mapping[str, str]) -> Cells:
    if one is None or column in one.table.left_out:
        return Cells()
    table = one.table
    if column not in table.columns:
        return Cells(Count(0, True), Count(table.rows, True), dict.fromkeys(levels, Count(0, True)))
    at, is_exact = table.columns.index(column), column not in one.inexact
    told = {spelled[level]: Count(rows, True) for level, rows in one.levels.get(column, {}).items()}
    others = Count(0, is_exact and sum(count.rows for count in told.values()) == table.given[at])
    count, mean, variance = (table.moments or [])[at]
    return Cells(
        Count(table.given[at], is_exact),
        Count(table.rows - table.given[at], is_exact),
        {level: told.get(level, others) for level in levels},
        (count, mean, variance) if count else None,
    )


def _whole(parts: Sequence[Cells], levels: list[str], is_text: bool) -> Cells:
    def total(counts: list[Count]) -> Count:
        return Count(sum(one.rows for one in counts), all(one.is_exact for one in counts))

    whole = Cells(
        total([one.given for one in parts]),
        total([one.missing for one in parts]),
        {level: total([one.levels.get(level, Count()) for one in parts]) for level in levels},
    )
    told = np.array([one.moments for one in parts if one.moments])
    if is_text or not len(told) or told[:, 0].sum() < 0.95 * whole.given.rows:
        return whole
    lacks_a_few = any(one.moments is None and one.given.exact != 0 for one in parts)
    mean, variance = pooled(told[:, 1:], told[:, 0])
    return whole._replace(moments=(float(told[:, 0].sum()), float(mean), float(variance)), lacks_a_few=lacks_a_few)
