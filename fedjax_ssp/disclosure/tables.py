"""What a site discloses about the columns of its table: a summary to agree on features, or a description."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.survival import LifeTable
from fedjax_ssp.data.tables.levels import listed_levels
from fedjax_ssp.data.tables.schema.file_summary import event_codes_in
from fedjax_ssp.data.tables.schema.histograms import FINER, Histogram
from fedjax_ssp.data.tables.schema.public import listed_in
from fedjax_ssp.data.tables.schema.table_summary import TableSummary, declared_orders
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.disclosure.cells import People, person_numbers, rounded, rounding_step
from fedjax_ssp.disclosure.means import Mean, codes_of, released_mean
from fedjax_ssp.disclosure.quantiles import released_histogram
from fedjax_ssp.disclosure.survival import released_life_table
from fedjax_ssp.inputs.text import column_name

_DESCRIBED_BINS = 5
_FLAG = ("0", "1")  # or no and yes. Both are always named, since that says nothing about anybody.


class Description(NamedTuple):
    """A site's part of Table 1."""

    table: TableSummary
    missing: list[int]  # for each column
    levels: dict[str, dict[str, int]]  # the rows with each category or code that may be named
    unnamed: dict[str, int]  # the rows with any other, where K people or more have one
    capped: list[str]  # the columns in which one person's extreme value was capped
    is_rounded: bool
    life_table: LifeTable | None
    event_codes: list[str] | None  # those of `data.positive` that some row has


class Level(NamedTuple):
    """A category or a numeric code, with its exact counts. These stay at the site."""

    name: str
    rows: int
    people: int


class SiteTable:
    """Some rows of a site's table, and the figures about them that may leave."""

    def __init__(self, data: Dataset, rows: np.ndarray, config: Config, min_cell_size: int) -> None:
        self.data = data
        self.columns = data.tabular.names or []
        self.people = People(
            None if data.train.group is None else person_numbers(data.train.group[rows]), min_cell_size
        )
        self.rows = rows
        self._config = config
        self._time = column_name(config.data.time_column or "")
        self._levels = {name: self._count_levels(name) for name in self.columns}

    def values(self, column: str) -> np.ndarray:
        return self.data.train.x[:, self.columns.index(column)].take(self.rows)

    def has_small_cell(self) -> bool:
        """Return whether a level, the missing values or the given values of any column are a small cell."""
        for column in self.columns:
            is_missing = np.isnan(self.values(column))
            if self.rare_levels(column) or self.people.are_few(is_missing) or self.people.are_few(~is_missing):
                return True
        return False

    def is_complete(self) -> np.ndarray:
        """Return which rows have no missing value."""
        return ~np.any([np.isnan(self.values(column)) for column in self.columns], axis=0)

    def rare_levels(self, column: str) -> list[str]:
        """Return the categories or codes that 1 to K - 1 people have."""
        return [level.name for level in self._levels[column] or () if self.people.is_small(level.people)]

    def named_levels(self, column: str, only_public: bool = True) -> list[str]:
        """Return the levels that may be named: those that K people have, and those that the config lists."""
        names = [level.name for level in self._levels[column] or () if level.people >= self.people.min_cell_size]
        public = listed_in(self._config).get(column)
        if public is not None and only_public:
            names = [name for name in names if is_among(name, public)]
        # A listed level is named whether or not this site has it, so its name says nothing about the site.
        listed = [*listed_levels(self._config.data).get(column, ()), *(public or ())]
        return names + [name for name in dict.fromkeys(listed) if not is_among(name, names)]

    def summary(self, rounding: int, bins: int, with_means: bool = True) -> TableSummary:
        """Return the summary from which the sites agree on features. `rounding` is the study's."""
        categories = {name: self.named_levels(name) for name in self.data.tabular.categories}
        return self._summary(rounding, bins, self._means() if with_means else None, categories)

    def description(self) -> Description | None:
        """Return the site's part of Table 1, or None if it has too few people."""
        people = self.people
        if people.total(len(self.rows)) < people.min_cell_size:
            return None
        y = self.data.train.y[self.rows]
        is_followed = y[:, 1] == 1 if self._time else np.ones(len(y), bool)
        rounding = rounding_step(self.has_small_cell() or people.are_few(~is_followed), people.min_cell_size)

        levels, unnamed = {}, {}
        for column, counted in self._levels.items():
            if counted is None:
                continue
            if column in self.data.tabular.categories:
                names = self.named_levels(column, only_public=False)
            elif {level.name for level in counted} <= {*_FLAG}:
                names = list(_FLAG)
            else:
                names = [level.name for level in counted if level.people >= people.min_cell_size]
            levels[column], others = _split(counted, names, rounding)
            # A level that is not named has under K people, so a count of K for it would mean just K - 1 or K - 2.
            if sum(level.people for level in others) >= people.min_cell_size:
                unnamed[column] = rounded(sum(level.rows for level in others), rounding)
        means = self._means()
        categories = {name: list(levels[name]) for name in self.data.tabular.categories}
        table = self._summary(rounding, _DESCRIBED_BINS, means, categories)
        # The cells of these histograms would cross those of the levels, or of the life table.
        for column in (*levels, self._time):
            (table.histograms or {}).pop(column, None)
        return Description(
            table,
            [rounded(np.isnan(self.values(column)).sum(), rounding) for column in self.columns],
            levels,
            unnamed,
            [column for column, mean in means.items() if mean and mean.is_capped],
            rounding > 1,
            released_life_table(y[is_followed, 0], people.take(is_followed), rounding) if self._time else None,
            event_codes_in(self.data, self._config.data),
        )

    def _count_levels(self, column: str) -> list[Level] | None:
        """Return the levels of a column with categories or few codes, or None for any other column."""
        values, people = self._given(column)
        if column in self.data.tabular.categories:
            names, places = self.data.tabular.spellings[column], values.astype(int)
        elif column != self._time and (codes := codes_of(values)) is not None:
            names, places = [f"{code:.12g}" for code in codes], np.searchsorted(codes, values)
        else:
            return None
        counts = zip(names, np.bincount(places).tolist(), people.count_each(places).tolist(), strict=False)
        return [Level(*level) for level in counts if level[1]]

    def _given(self, column: str) -> tuple[np.ndarray, People]:
        """Return a column's values that are not missing, and the people behind them."""
        values = self.values(column)
        is_given = ~np.isnan(values)
        return values[is_given], self.people.take(is_given)

    def _means(self) -> dict[str, Mean | None]:
        return {
            name: released_mean(*self._given(name)) for name in self.columns if name not in self.data.tabular.categories
        }

    def _summary(
        self, rounding: int, bins: int, means: Mapping[str, Mean | None] | None, categories: dict[str, list[str]]
    ) -> TableSummary:
        """Return the rounded counts, the means and any histograms of all the columns."""
        data = self.data
        given, moments, non_zero, with_missing = [], [], [], []
        units: dict[str, str] = {}
        histograms: dict[str, Histogram] = {}
        for column in self.columns:
            values, people = self._given(column)
            given.append(rounded(len(values), rounding))
            if len(values) < len(self.rows):
                with_missing.append(column)
            mean = means and means.get(column)
            moments.append([mean.rows, mean.mean, mean.sd**2] if mean else [0.0, 0.0, 0.0])
            non_zero.append(_non_zero(values, people, mean) if mean else 0)
            if column in data.tabular.categories or people.total(len(values)) < people.min_cell_size:
                continue
            if column in data.tabular.units:
                units[column] = data.tabular.units[column]
            if bins:
                histograms[column] = released_histogram(values, people, FINER * bins)
        return TableSummary(
            self.columns,
            rounded(len(self.rows), rounding),
            given,
            categories,
            None if means is None else moments,
            data.tabular.left_out,
            None if means is None else non_zero,
            units,
            histograms if bins else None,
            declared_orders(categories, data.tabular.levels),
            with_missing,
        )


def _split(counted: list[Level], names: list[str], rounding: int) -> tuple[dict[str, int], list[Level]]:
    """Return the rounded rows of each level that may be named, and all the other levels."""
    rows = dict.fromkeys(names, 0)
    others = []
    for level in counted:
        name = level.name if level.name in rows else _spelling_among(level.name, names)
        if name is None:
            others.append(level)
        else:
            rows[name] += level.rows
    return {name: rounded(count, rounding) for name, count in rows.items()}, others


def _spelling_among(level: str, names: list[str]) -> str | None:
    return next((name for name in names if is_among(level, [name])), None)


def _non_zero(values: np.ndarray, people: People, mean: Mean) -> int:
    """Return the values other than zero, rounded as the mean's own count is. A few zeros count as none."""
    is_zero = values == 0
    zeros = 0 if people.are_few(is_zero) else rounded(is_zero.sum(), people.min_cell_size)
    return max(0, mean.rows - zeros)
