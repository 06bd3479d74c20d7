"""Table 1, from the sites' descriptions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.tables.schema.merging import merged_order
from fedjax_ssp.data.tables.spelling import category_names
from fedjax_ssp.disclosure.means import rounded_mean_and_sd
from fedjax_ssp.disclosure.tables import Description
from fedjax_ssp.inputs.text import number_or_nan

ALL = "all"
UNNAMED = "(rare levels)"
_ROWS_IN_REPR = 8


class TableOne(list[dict[str, Any]]):
    """The rows of `table1.csv`. It is a plain list, except that its `repr` shows only the first rows."""

    def __repr__(self) -> str:
        if len(self) <= _ROWS_IN_REPR:
            return super().__repr__()
        first = ",\n ".join(map(repr, self[:_ROWS_IN_REPR]))
        return f"[{first},\n ... and {len(self) - _ROWS_IN_REPR:,} more rows]"


class Cells(NamedTuple):
    """The figures of one column at one site, or at all the sites together."""

    given: int
    missing: int
    levels: Mapping[str, int]
    mean: float | None = None
    sd: float | None = None
    is_rounded: bool = False  # the counts
    is_approximate: bool = False  # the mean and SD, beyond their rounding


class Entry(NamedTuple):
    """One column's part of Table 1."""

    column: str
    levels: list[str]  # none for a quantity
    cells: dict[str, Cells | None]  # by site, with `ALL` last; None where a site discloses nothing


def entries(sites: Mapping[str, Description | None], min_cell_size: int) -> list[Entry]:
    """Return each column's figures at each site, and pooled."""
    answers = [description for description in sites.values() if description]
    found = []
    for column in dict.fromkeys(name for description in answers for name in description.table.columns):
        spelt = category_names([description.levels.get(column, ()) for description in answers])
        is_text = any(column in description.table.categories for description in answers)
        levels = _levels(column, answers, spelt, is_text)
        cells = {site: _cells(description, column, levels, spelt) for site, description in sites.items()}
        cells[ALL] = _pooled([*cells.values()], levels, is_text)
        if min_cell_size > 1:  # a site has rounded the mean of a quantity already
            for site, figures in cells.items():
                if figures and (levels or site == ALL):
                    cells[site] = _with_rounded_mean(figures)
        found.append(Entry(column, levels, cells))
    return found


def csv_rows(table: Sequence[Entry]) -> TableOne:
    """Return the rows of `table1.csv`: for each site, a row for each column and one for each of its levels."""
    rows = TableOne()
    for site in table[0].cells:
        for entry in table:
            blank: dict[str, Any] = {"site": site, "column": entry.column}
            blank |= dict.fromkeys(("level", "count", "missing", "mean", "sd", "rounded", "approximate"))
            cells = entry.cells[site]
            if cells is None:
                rows += [blank | {"level": level} for level in (None, *entry.levels)]
                continue
            blank["rounded"] = cells.is_rounded
            figures = {"count": cells.given, "missing": cells.missing, "mean": cells.mean, "sd": cells.sd}
            rows.append(blank | figures | {"approximate": None if cells.mean is None else cells.is_approximate})
            rows += [blank | {"level": level, "count": cells.levels[level]} for level in entry.levels]
    return rows


def _levels(column: str, answers: Sequence[Description], spelt: Mapping[str, str], is_text: bool) -> list[str]:
    """Return a column's levels in order. A column that is a quantity at any site has none."""
    if any(column in answer.table.columns and column not in answer.levels for answer in answers):
        return []
    names = set(spelt.values())
    orders = [[spelt[level] for level in (answer.table.orders or {}).get(column, ())] for answer in answers]
    levels = merged_order(column, orders, names) or natural_order(names)
    if not is_text:
        levels.sort(key=number_or_nan)
    return [*levels, UNNAMED] if any(column in description.unnamed for description in answers) else levels


def _cells(description: Description | None, column: str, levels: list[str], spelt: Mapping[str, str]) -> Cells | None:
    """Return one site's figures for a column, or None if it discloses none. `spelt` gives each level's spelling."""
    if description is None or column in description.table.left_out:
        return None
    table, counts = description.table, dict.fromkeys(levels, 0)
    if column not in table.columns:
        return Cells(0, table.rows, counts, is_rounded=description.is_rounded)
    place = table.columns.index(column)
    site_levels = {spelt[level]: rows for level, rows in description.levels.get(column, {}).items()}
    if levels:
        counts |= site_levels | ({UNNAMED: description.unnamed[column]} if column in description.unnamed else {})
    cells = Cells(table.given[place], description.missing[place], counts, is_rounded=description.is_rounded)
    if column in table.categories:
        return cells
    if column in description.levels:
        return _with_mean_of_codes(cells, site_levels)
    rows, mean, variance = (table.moments or [])[place]
    if not rows:
        return cells
    return cells._replace(mean=mean, sd=math.sqrt(variance), is_approximate=column in description.capped)


def _with_mean_of_codes(cells: Cells, counts: Mapping[str, int]) -> Cells:
    """Add the mean and SD of a numeric column with few values, from the counts of its levels."""
    counts = {code: rows for code, rows in counts.items() if code != UNNAMED}
    codes, rows = np.array([*map(number_or_nan, counts)]), np.array([*counts.values()])
    # Where rounding has left one code alone, a mean would pass the column off as a constant.
    if rows.sum() < max(2, 0.9 * cells.given) or (cells.is_rounded and np.count_nonzero(rows) < 2):
        return cells
    mean = float(np.average(codes, weights=rows))
    sd = math.sqrt(rows @ (codes - mean) ** 2 / (rows.sum() - 1))
    return cells._replace(mean=mean, sd=sd, is_approximate=cells.is_rounded)


def _pooled(sites: Sequence[Cells | None], levels: list[str], is_text: bool) -> Cells:
    """Pool the sites' figures. A site with too few people adds nothing, which makes the totals approximate."""
    parts = [cells for cells in sites if cells]
    whole = Cells(
        sum(cells.given for cells in parts),
        sum(cells.missing for cells in parts),
        {level: sum(cells.levels[level] for cells in parts) for level in levels},
        is_rounded=len(parts) < len(sites) or any(cells.is_rounded for cells in parts),
    )
    if levels:
        return whole if is_text else _with_mean_of_codes(whole, whole.levels)
    with_mean = [cells for cells in parts if cells.mean is not None and cells.given]
    if not with_mean:
        return whole
    rows, means, sds = np.array([(cells.given, cells.mean, cells.sd) for cells in with_mean]).T
    mean = float(means[0] + np.average(means - means[0], weights=rows))
    squares = (rows - 1) @ sds**2 + rows @ (means - mean) ** 2
    lacks_some = rows.sum() < whole.given
    return whole._replace(
        mean=mean,
        sd=math.sqrt(squares / max(rows.sum() - 1, 1)),
        is_approximate=bool(lacks_some) or any(cells.is_approximate for cells in with_mean),
    )


def _with_rounded_mean(cells: Cells) -> Cells:
    """Round a mean that was worked out here, as a site with the same number of people would."""
    if cells.mean is None or not cells.sd:
        return cells
    mean, sd = rounded_mean_and_sd(cells.mean, cells.sd, max(cells.given, 1))
    return cells._replace(mean=mean, sd=sd)
