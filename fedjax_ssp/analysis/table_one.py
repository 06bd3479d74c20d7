"""Table 1, from the sites' descriptions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.analysis import quartiles, standardised_differences
from fedjax_ssp.analysis.description_groups import Cohort, levels_of
from fedjax_ssp.analysis.quartiles import NO_QUARTILES, Distribution, Quartiles
from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.description import Description
from fedjax_ssp.disclosure.means import rounded_mean_and_sd
from fedjax_ssp.inputs.text import column_name, number_or_nan

ALL = "all"
UNNAMED = "(rare levels)"
_ROWS_IN_REPR = 5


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
    quartiles: Quartiles = NO_QUARTILES

    def percent(self, level: str) -> float | None:
        """Return a level's share of all the levels' counts, so that the shares add up to 100 even if rounded."""
        counted = sum(self.levels.values())
        return 100 * self.levels[level] / counted if counted else None


BySite = dict[str, Cells | None]  # with `ALL` last; None where a site discloses nothing


class Entry(NamedTuple):
    """One column's part of Table 1."""

    column: str
    label: str  # as the user spells it
    levels: dict[str, str]  # each level, and how the user spells it; none for a column with many numbers
    is_quantity: bool  # whether its SMD is that of a mean. It is for numbers with more than two values.
    cells: BySite
    groups: dict[str, BySite]
    smd: dict[str, float | None]  # by site


class _Column(NamedTuple):
    """What the sites together make of a column."""

    name: str
    levels: dict[str, str]
    of_spelling: dict[str, str]
    is_text: bool


def entries(everyone: Cohort, groups: Mapping[str, Cohort], config: Config) -> list[Entry]:
    """Return each column's figures at each site and pooled, for all the rows and for each group."""
    answers = [description for description in everyone.sites.values() if description]
    labels = {name: header for answer in reversed(answers) for name, header in answer.headers.items()}
    labels |= {column_name(written): written for written in config.data.derive}
    conditions = {name for name, variable in config.expressions.variables.items() if variable.type == "condition"}
    min_cell_size = config.privacy.smallest_cell
    found = []
    for name in dict.fromkeys(name for description in answers for name in description.table.columns):
        column = _column(name, everyone, answers)
        if name in conditions and list(column.levels) == ["0", "1"]:
            column = column._replace(levels={"0": "No", "1": "Yes"})
        cells = _by_site(column, everyone)
        by_group = {label: _by_site(column, group) for label, group in groups.items()}
        whole = cells[ALL]
        is_quantity = bool(whole and whole.mean is not None and len(column.levels) not in (1, 2))
        compared = [] if name == column_name(config.data.by or "") else by_group.values()
        smd = {site: _smd([group[site] for group in compared], is_quantity) for site in cells}
        if min_cell_size > 1:  # a site has rounded the mean of a quantity already
            for by_site in (cells, *by_group.values()):
                for site, figures in by_site.items():
                    if figures and (column.levels or site == ALL):
                        by_site[site] = _with_rounded_mean(figures)
        label = " ".join(labels.get(name, name).split())
        found.append(Entry(name, label, column.levels, is_quantity, cells, by_group, smd))
    return found


def csv_rows(table: Sequence[Entry]) -> TableOne:
    """Return the rows of `table1.csv`: for each group and site, a row for each column and one for each level."""
    rows = TableOne()
    for group in (None, *table[0].groups):
        for site in table[0].cells:
            for entry in table:
                rows += _rows_of(entry, group, site)
    return rows


def _rows_of(entry: Entry, group: str | None, site: str) -> list[dict[str, Any]]:
    blank: dict[str, Any] = {"site": site, "column": entry.column}
    blank |= dict.fromkeys(("level", "count", "missing", "mean", "sd", "rounded", "approximate", "group", "percent"))
    blank |= dict.fromkeys(("median", "q1", "q3", "smd", "column_label", "level_label"))
    blank |= {"group": group, "column_label": entry.label}
    rows = [blank, *(blank | {"level": level, "level_label": label} for level, label in entry.levels.items())]
    cells = (entry.cells if group is None else entry.groups[group])[site]
    if cells is None:
        return rows
    rows[0] |= {"count": cells.given, "missing": cells.missing, "mean": cells.mean, "sd": cells.sd}
    rows[0] |= {"approximate": None if cells.mean is None else cells.is_approximate, "smd": entry.smd[site]}
    rows[0] |= zip(("q1", "median", "q3"), cells.quartiles, strict=True)
    for row in rows[1:]:
        row |= {"count": cells.levels[row["level"]], "percent": cells.percent(row["level"])}
    return [row | {"rounded": cells.is_rounded} for row in rows]


def _column(name: str, everyone: Cohort, answers: Sequence[Description]) -> _Column:
    """Return a column's levels in order. A column that is a quantity at any site has none."""
    levels, of_spelling = levels_of(name, everyone.sites)
    if any(name in answer.table.columns and name not in answer.levels for answer in answers):
        levels = {}
    elif any(name in answer.unnamed for answer in answers):
        levels[UNNAMED] = UNNAMED
    return _Column(name, levels, of_spelling, any(name in answer.table.categories for answer in answers))


def _by_site(column: _Column, cohort: Cohort) -> BySite:
    """Return a column's figures at each site, and pooled."""
    levels = list(column.levels)
    by_site = {site: _cells(answer, column.name, levels, column.of_spelling) for site, answer in cohort.sites.items()}
    whole = _pooled([*by_site.values()], levels, column.is_text)
    distributions = []
    for site, cells in by_site.items():
        if cells and (distribution := _distribution(column.name, cohort, site, cells)):
            distributions.append(distribution)
            if cells.mean is not None:
                by_site[site] = cells._replace(quartiles=quartiles.quartiles([distribution]))
    if whole.mean is not None:
        whole = whole._replace(quartiles=quartiles.quartiles(distributions))
    return by_site | {ALL: whole}


def _distribution(column: str, cohort: Cohort, site: str, cells: Cells) -> Distribution | None:
    """Return what is known of a site's values of a numeric column."""
    description = cohort.sites[site]
    if not description or column in description.table.categories:
        return None
    if counts := description.levels.get(column):
        return quartiles.of_counts(np.array([*map(number_or_nan, counts)]), np.array([*counts.values()]))
    if cells.mean is None or cells.sd is None:
        return None
    if table := cohort.exact.get(site):
        return quartiles.of_counts(*np.unique(table.given(table.values(column))[0].astype(float), return_counts=True))
    return quartiles.of_bars(description.bars[column], cells.mean, cells.sd) if column in description.bars else None


def _smd(groups: Sequence[Cells | None], is_quantity: bool) -> float | None:
    """Return the standardised difference between those of the groups that have figures."""
    given = [cells for cells in groups if cells]
    if is_quantity:
        means = [(cells.mean, cells.sd or 0.0) for cells in given if cells.mean is not None]
        return standardised_differences.of_means(means)
    return standardised_differences.of_levels(
        [[*cells.levels.values()] for cells in given if any(cells.levels.values())]
    )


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
    if column in table.categories or not all(np.isfinite(number_or_nan(level)) for level in site_levels):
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
    # A count that is rounded to 0 may stand for a few rows.
    lacks_some = rows.sum() < whole.given or any(cells.is_rounded and not cells.given for cells in parts)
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
