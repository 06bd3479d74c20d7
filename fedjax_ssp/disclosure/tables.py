"""The rows of a site's table, their small cells, and the summary from which the sites agree on features."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.tables.levels import listed_levels
from fedjax_ssp.data.tables.schema.histograms import FINER, Histogram
from fedjax_ssp.data.tables.schema.public import listed_in
from fedjax_ssp.data.tables.schema.table_summary import TableSummary, declared_orders
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.disclosure.cells import People, person_numbers, rounded
from fedjax_ssp.disclosure.means import Mean, codes_of, released_mean
from fedjax_ssp.disclosure.quantiles import released_histogram
from fedjax_ssp.inputs.text import column_name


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
        self.config = config
        self.must_round = False  # even without a small cell, as a protocol may demand
        self.time = column_name(config.data.time_column or "")
        self.by = column_name(config.data.by or "")
        self.levels = {name: self._count_levels(name) for name in self.columns}  # None for a quantity

    def part(self, places: np.ndarray) -> "SiteTable":
        """Return some of the rows. A quantity stays a quantity, however few values it has among them."""
        part = copy.copy(self)
        part.rows = self.rows[places]
        part.people = self.people.take(places)
        part.levels = {name: levels and part._count_levels(name) for name, levels in self.levels.items()}
        return part

    def values(self, column: str) -> np.ndarray:
        return self.data.train.x[:, self.columns.index(column)].take(self.rows)

    def given(self, values: np.ndarray) -> tuple[np.ndarray, People]:
        """Return those of a column's values that are not missing, and the people behind them."""
        is_given = ~np.isnan(values)
        return values[is_given], self.people.take(is_given)

    def followed(self) -> tuple[np.ndarray, People]:
        """Return the signed times of a description's rows that have a time and an outcome, and their people."""
        y = self.data.train.y[self.rows]
        return self.given(np.where(y[:, 1] == 1, y[:, 0], np.nan))

    def has_few_followed(self) -> bool:
        """Return whether a description's rows that have a time and an outcome, or those that lack one, are few."""
        if not self.time:
            return False
        is_followed = self.data.train.y[self.rows, 1] == 1
        return self.people.are_few(is_followed) or self.people.are_few(~is_followed)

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
        return [level.name for level in self.levels[column] or () if self.people.is_small(level.people)]

    def named_levels(self, column: str, only_public: bool = True) -> list[str]:
        """Return the levels that may be named: those that K people have, and those that the config lists."""
        names = [level.name for level in self.levels[column] or () if level.people >= self.people.min_cell_size]
        public = listed_in(self.config).get(column)
        if public is not None and only_public:
            names = [name for name in names if is_among(name, public)]
        # A listed level is named whether or not this site has it, so its name says nothing about the site.
        listed = [*listed_levels(self.config.data).get(column, ()), *(public or ())]
        return names + [name for name in dict.fromkeys(listed) if not is_among(name, names)]

    def summary(self, rounding: int, bins: int, with_means: bool = True) -> TableSummary:
        """Return the summary from which the sites agree on features. `rounding` is the study's."""
        categories = {name: self.named_levels(name) for name in self.data.tabular.categories}
        return self.summary_with(rounding, bins, self._means() if with_means else None, categories)

    def _count_levels(self, column: str) -> list[Level] | None:
        """Return the levels of a column with categories or few codes, or None for any other column."""
        values, people = self._given(column)
        if column in self.data.tabular.categories:
            names, places = self.data.tabular.spellings[column], values.astype(int)
        elif column != self.time and (codes := codes_of(values)) is not None:
            names, places = [f"{code:.12g}" for code in codes], np.searchsorted(codes, values)
        else:
            return None
        counts = zip(names, np.bincount(places).tolist(), people.count_each(places).tolist(), strict=False)
        return [Level(*level) for level in counts if level[1]]

    def _given(self, column: str) -> tuple[np.ndarray, People]:
        return self.given(self.values(column))

    def _means(self) -> dict[str, Mean | None]:
        return {
            name: released_mean(*self._given(name)) for name in self.columns if name not in self.data.tabular.categories
        }

    def summary_with(
        self, rounding: int, bins: int, means: Mapping[str, Mean | None] | None, categories: dict[str, list[str]]
    ) -> TableSummary:
        """Return the rounded counts, the means and any histograms of all the columns."""
        data = self.data
        given, moments, non_zero, with_missing = [], [], [], []
        units = {column: unit for column, unit in data.tabular.units.items() if column not in self.columns}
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


def released_value_labels(
    value_labels: Mapping[str, Mapping[str, str]], named: Mapping[str, list[str]]
) -> dict[str, dict[str, str]]:
    """Return by column the level of each code, for the levels that are `named` anyway."""
    released = {
        column: {code: level for code, level in levels.items() if is_among(level, named.get(column, ()))}
        for column, levels in value_labels.items()
    }
    return {column: levels for column, levels in released.items() if levels}


def _non_zero(values: np.ndarray, people: People, mean: Mean) -> int:
    """Return the values other than zero, rounded as the mean's own count is. A few zeros count as none."""
    is_zero = values == 0
    zeros = 0 if people.are_few(is_zero) else rounded(is_zero.sum(), people.min_cell_size)
    return max(0, mean.rows - zeros)
