"""A site's part of Table 1: the figures of all its rows, and of each group of `data.by`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.survival import LifeTable, LogRankSums
from fedjax_ssp.data.tables.schema.file_summary import event_codes_in
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.disclosure.cells import rounded, rounded_shares, rounding_step
from fedjax_ssp.disclosure.exclusions import released_ineligible
from fedjax_ssp.disclosure.groups import followed_in, groups_in, has_small_count, safe_values, values_to_sum
from fedjax_ssp.disclosure.means import Mean, mean_of_quantity, released_mean
from fedjax_ssp.disclosure.quantiles import Bars, released_bars, released_histogram
from fedjax_ssp.disclosure.survival import released_life_table, released_log_rank
from fedjax_ssp.disclosure.tables import Level, SiteTable, released_value_labels
from fedjax_ssp.inputs.text import column_name

_HISTOGRAM_CELLS = 20
_FLAG = ("0", "1")  # or no and yes. Both are always named, since that says nothing about anybody.


class Group(NamedTuple):
    """The figures of one group at a site. The fields mean what those of `Description` and of its table do."""

    rows: int
    given: list[int]
    missing: list[int]
    levels: dict[str, dict[str, int]]
    unnamed: dict[str, int]
    moments: list[list[float]]
    capped: list[str]
    bars: dict[str, Bars]
    life_table: LifeTable | None


class Description(NamedTuple):
    """A site's part of Table 1."""

    table: TableSummary
    missing: list[int]  # for each column
    levels: dict[str, dict[str, int]]  # the rows with each category or code that may be named
    unnamed: dict[str, int]  # the rows with any other, where K people or more have one
    capped: list[str]  # the columns whose mean has a few values capped or left out
    is_rounded: bool
    life_table: LifeTable | None
    event_codes: list[str] | None  # those of `data.positive` that some row has
    bars: dict[str, Bars]  # of each quantity, for its quartiles
    headers: dict[str, str]  # each column's name as the file spells it
    answers: dict[str, list[str]]  # the words, such as No and Yes, that were read as 0 and 1
    groups: dict[str, Group]
    log_rank: LogRankSums | None
    ineligible: list[int] | None  # the rows that `data.where` has left out
    value_labels: Mapping[str, dict[str, str]] = {}  # by column, the level of each code, if that level is named


def released_description(table: SiteTable) -> Description | None:
    """Return the site's part of Table 1, or None if it has too few people."""
    if table.people.total(len(table.rows)) < table.people.min_cell_size:
        return None
    return _Describer(table).description()


class _Describer:
    """Settles the rounding, the names and the caps once for a site, so that all its figures share them."""

    def __init__(self, table: SiteTable) -> None:
        self._table = table
        self._groups = groups_in(table)
        self._everyone = np.arange(len(table.rows))
        self._rounding = rounding_step(table.must_round or has_small_count(table), table.people.min_cell_size)
        self._names = {column: self._named(column) for column in table.columns if table.levels[column] is not None}
        self._quantities = {column: table.values(column) for column in table.columns if column not in self._names}
        if table.by:
            for column, values in self._quantities.items():
                self._quantities[column] = values_to_sum(values, table.people, self._groups.values())

    def description(self) -> Description:
        table, info = self._table, self._table.data.tabular
        means = {column: self._mean_of_all(column) for column in table.columns if column not in info.categories}
        whole = self._figures(self._everyone, means)
        groups = {name: self._group(places) for name, places in self._groups.items()}
        whole, groups = _with_rounded_counts(whole, groups, table.by, self._rounding)
        categories = {column: self._names[column] for column in info.categories}
        summary = table.summary_with(self._rounding, 0, means, categories)
        histograms = {
            column: released_histogram(*table.given(self._quantities[column]), _HISTOGRAM_CELLS)
            for column in whole.bars
        }
        return Description(
            summary._replace(histograms=histograms),
            whole.missing,
            whole.levels,
            whole.unnamed,
            whole.capped,
            self._rounding > 1,
            whole.life_table,
            event_codes_in(table.data, table.config.data),
            whole.bars,
            # The header of a column that the site's policy has renamed stays here.
            {name: header for name, header in info.headers.items() if column_name(header) == name in table.columns},
            info.answers,
            groups,
            self._log_rank(),
            released_ineligible(table.data, self._rounding),
            released_value_labels(info.value_labels, categories),
        )

    def _named(self, column: str) -> list[str]:
        """Return the categories or codes that may be named. Every group is counted under the same names."""
        table = self._table
        counted = table.levels[column] or []
        if column in table.data.tabular.categories:
            return table.named_levels(column, only_public=False)
        if {level.name for level in counted} <= {*_FLAG}:
            return list(_FLAG)
        return [level.name for level in counted if level.people >= table.people.min_cell_size]

    def _mean_of_all(self, column: str) -> Mean | None:
        table = self._table
        if table.by and column in self._quantities:
            return mean_of_quantity(*table.given(self._quantities[column]))
        return released_mean(*table.given(table.values(column)))

    def _group(self, places: np.ndarray) -> Group:
        means = {}
        for column, values in self._quantities.items():
            given = places[~np.isnan(values[places])]
            people = self._table.people.take(given)
            if safe_values(values[given], people) is not None:
                means[column] = mean_of_quantity(values[given], people)
        return self._figures(places, means)

    def _figures(self, places: np.ndarray, means: Mapping[str, Mean | None]) -> Group:
        """Return the figures of some of the rows, given the means that they may have. The counts are still exact."""
        table = self._table
        part = table if places is self._everyone else table.part(places)
        given, missing, moments, capped, bars = [], [], [], [], {}
        for column in table.columns:
            values = part.values(column)
            is_given = ~np.isnan(values)
            given.append(int(is_given.sum()))
            missing.append(int((~is_given).sum()))
            mean = means.get(column)
            moments.append([mean.rows, mean.mean, mean.sd**2] if mean else [0.0, 0.0, 0.0])
            if not mean or column not in self._quantities:
                continue
            summed = self._quantities[column][places]
            if mean.is_capped or (summed != values)[is_given].any():
                capped.append(column)
            if column != table.time:  # whose bars would cross the cells of the life table
                bars[column] = released_bars(*part.given(summed))

        levels, unnamed = {}, {}
        for column, names in self._names.items():
            levels[column], others = _split(part.levels[column] or [], names)
            # A level that is not named has under K people, so a count of K for it would mean just K - 1 or K - 2.
            if sum(level.people for level in others) >= table.people.min_cell_size:
                unnamed[column] = sum(level.rows for level in others)
        life_table = released_life_table(*part.followed(), 1) if table.time else None
        return Group(len(places), given, missing, levels, unnamed, moments, capped, bars, life_table)

    def _log_rank(self) -> LogRankSums | None:
        table = self._table
        if not (table.by and table.time):
            return None
        return released_log_rank(followed_in(table), bool(table.rare_levels(table.by)), self._rounding)


def _with_rounded_counts(whole: Group, groups: dict[str, Group], by: str, step: int) -> tuple[Group, dict[str, Group]]:
    """Round the counts, with the groups' sizes adding up to the whole's.

    The other counts go to the nearest multiple. To make them add up too would double the variance of a difference.
    """
    sizes = rounded_shares([group.rows for group in groups.values()], whole.rows, step)
    whole = _rounded(whole, rounded(whole.rows, step), step)
    released = {}
    for (name, group), size in zip(groups.items(), sizes, strict=True):
        released[name] = _rounded(group, size, step)
        whole.levels[by][name] = released[name].levels[by][name] = size
    return whole, released


def _rounded(group: Group, size: int, step: int) -> Group:
    """Return a group with this rounded size, and with each other count rounded to no more than that."""

    def near(count: int) -> int:
        return min(rounded(count, step), size)

    return group._replace(
        rows=size,
        given=[*map(near, group.given)],
        missing=[*map(near, group.missing)],
        levels={column: {name: near(rows) for name, rows in levels.items()} for column, levels in group.levels.items()},
        unnamed={column: near(rows) for column, rows in group.unnamed.items()},
        life_table=group.life_table and group.life_table._replace(rows=near(group.life_table.rows)),
    )


def _split(counted: list[Level], names: list[str]) -> tuple[dict[str, int], list[Level]]:
    """Return the rows of each level that may be named, and all the other levels."""
    rows = dict.fromkeys(names, 0)
    others = []
    for level in counted:
        name = level.name if level.name in rows else _spelling_among(level.name, names)
        if name is None:
            others.append(level)
        else:
            rows[name] += level.rows
    return rows, others


def _spelling_among(level: str, names: list[str]) -> str | None:
    return next((name for name in names if is_among(level, [name])), None)
