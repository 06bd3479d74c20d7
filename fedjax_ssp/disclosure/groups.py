"""The groups of `data.by` at a site, and the rule that keeps their means from being subtracted from the site's.

A site sends the mean of each group and that of all its rows. The difference is the mean of the other rows: those with
no group, with a rare one, or in a group whose mean is withheld. So those rows must be fit to have a mean too.
"""

from collections.abc import Collection

import numpy as np

from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.exclusions import excludes_few
from fedjax_ssp.disclosure.means import capped, has_a_mean
from fedjax_ssp.disclosure.tables import SiteTable


def groups_in(table: SiteTable) -> dict[str, np.ndarray]:
    """Return the places among the table's rows of each group that has K people or more."""
    if not table.by:
        return {}
    codes = table.values(table.by)
    spellings = table.data.tabular.spellings[table.by]
    return {
        level.name: np.flatnonzero(codes == spellings.index(level.name))
        for level in table.levels[table.by] or ()
        if level.people >= table.people.min_cell_size
    }


def followed_in(table: SiteTable) -> dict[str, tuple[np.ndarray, People]]:
    """Return the signed times and the people of each group, for the log-rank test."""
    return {name: table.part(places).followed() for name, places in groups_in(table).items()} if table.time else {}


def has_small_count(table: SiteTable) -> bool:
    """Return whether a description has a small cell: in the whole, in a group, in no group, or of excluded rows."""
    if excludes_few(table.data, table.people.min_cell_size):
        return True
    parts = [table]
    if table.by:
        groups = groups_in(table).values()
        parts += [table.part(places) for places in (*groups, other_rows(len(table.rows), groups)) if len(places)]
    return any(part.has_small_cell() or part.has_few_followed() for part in parts)


def other_rows(rows: int, groups: Collection[np.ndarray]) -> np.ndarray:
    """Return the places of the rows that are in none of the groups."""
    is_other = np.ones(rows, bool)
    for places in groups:
        is_other[places] = False
    return np.flatnonzero(is_other)


def values_to_sum(values: np.ndarray, people: People, groups: Collection[np.ndarray]) -> np.ndarray:
    """Return a column as it enters all the means and quantiles, with NaN for a value that enters none.

    The groups and the whole share these values, so a value that is capped in one is capped in the other.
    """
    while True:  # a cap in the whole can change a group, and the reverse
        before, values = values, values.copy()
        is_other = ~np.isnan(values)
        for places in groups:
            given = places[is_other[places]]
            if (safe := safe_values(values[given], people.take(given))) is not None:
                values[given] = safe
                is_other[given] = False
        safe = safe_values(values[is_other], people.take(is_other))
        values[is_other] = np.nan if safe is None else safe
        if (is_given := ~np.isnan(values)).any():
            values[is_given] = capped(values[is_given], people.take(is_given))
        if np.array_equal(values, before, equal_nan=True):
            return values


def safe_values(values: np.ndarray, people: People) -> np.ndarray | None:
    """Return one group's values with the conspicuous ones replaced, or None if it can have no mean."""
    if people.total(len(values)) < people.min_cell_size:
        return None
    values = capped(values, people)
    if has_a_mean(values, people):
        return values
    usual = np.median(values)
    return np.full_like(values, usual) if people.count(values == usual) >= people.min_cell_size else None


def summed_rows(table: SiteTable) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the sets of rows that a description sums over, and for each column which rows enter as they are."""
    groups = groups_in(table).values()
    is_summed = np.ones((len(table.columns), len(table.rows)), bool)
    for place, column in enumerate(table.columns):
        if table.by and table.levels[column] is None:
            values = table.values(column)
            is_summed[place] = values_to_sum(values, table.people, groups) == values
    sets = [table.rows[places] for places in groups]
    if table.time:  # the log-rank sums are over the rows that have both a time and an outcome
        sets += [rows[table.data.train.y[rows, 1] == 1] for rows in sets]
    return [table.rows, *sets], is_summed
