"""What one device says about the columns of its table: counts, categories, moments and histograms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.tables.consent import MIN_CELL_SIZE
from fedjax_ssp.data.tables.schema.column import MAX_DECLARED_CATEGORIES
from fedjax_ssp.data.tables.schema.histograms import FINER, Histogram
from fedjax_ssp.data.threads import in_threads
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.quantiles import histogram


class TableSummary(NamedTuple):
    """The summary of one device's training rows. The fields' names are sent and stored."""

    columns: list[str]
    rows: int
    given: list[int]  # for each column, the cells that are not missing
    categories: dict[str, list[str]]
    moments: list[list[float]] | None  # for each column: how many numbers, their mean and their variance
    left_out: dict[str, str]  # columns that are no features, with the reason
    non_zero: list[int] | None = None  # for each column, how many of those numbers are not zero
    units: dict[str, str] | None = None
    histograms: dict[str, Histogram] | None = None
    orders: dict[str, list[str]] | None = None  # of the categories whose order is declared
    with_missing: list[str] | None = None  # the columns that lack a value, which rounded counts may not show


class ColumnPart(NamedTuple):
    """One column in one device's summary."""

    table: TableSummary
    place: int

    @property
    def given(self) -> int:
        return self.table.given[self.place]

    @property
    def moments(self) -> list[float] | None:
        return self.table.moments[self.place] if self.table.moments else None


def parts_by_column(summaries: Mapping[str, TableSummary]) -> dict[str, dict[str, ColumnPart]]:
    """Return each column's parts, by device. The columns come in the order in which the summaries first name them."""
    parts: dict[str, dict[str, ColumnPart]] = {}
    for device, table in summaries.items():
        for place, name in enumerate(table.columns):
            parts.setdefault(name, {})[device] = ColumnPart(table, place)
    return parts


class _ColumnSummary(NamedTuple):
    given: int
    categories: list[str] | None = None
    moments: tuple[float, ...] = (0, 0, 0)
    non_zero: int = 0
    unit: str | None = None
    histogram: Histogram | None = None


def summarise(data: Dataset, rows: np.ndarray, min_people: int | None, bins: int = 0) -> TableSummary:
    """Return the exact summary of a device that trusts the coordinator. A site's is in `disclosure/tables.py`.

    A column has a mean and a variance if `min_people` people have a number in it, and never if that is None. The
    histograms are fine enough for so many `bins`.
    """
    info = data.tabular
    names = info.names or []
    group = data.train.group
    counts_people = bins or (min_people or 1) > 1
    people = People(group[rows] if group is not None and counts_people else None, MIN_CELL_SIZE)

    def of_column(at: int) -> _ColumnSummary:
        name = names[at]
        values = data.train.x[:, at].take(rows, mode="clip")
        is_given = ~np.isnan(values)
        numbers = values if is_given.all() else values[is_given]
        if name in info.categories:
            codes = np.flatnonzero(np.bincount(numbers.astype(int)))
            return _ColumnSummary(len(numbers), [info.categories[name][code] for code in codes])
        if not len(numbers):
            return _ColumnSummary(0)
        summary = _ColumnSummary(len(numbers), unit=info.units.get(name))
        with_number = people.take(is_given)
        if bins:
            summary = summary._replace(histogram=histogram(numbers, with_number, FINER * bins))
        if min_people is None or people.count(is_given) < min_people:
            return summary
        non_zero = int(np.count_nonzero(numbers)) if with_number.count(numbers != 0) >= min_people else 0
        return summary._replace(moments=(len(numbers), *_mean_and_variance(numbers)), non_zero=non_zero)

    columns = dict(zip(names, in_threads(of_column, range(len(names)), len(rows)), strict=True))
    return TableSummary(
        names,
        len(rows),
        given=[column.given for column in columns.values()],
        categories={name: column.categories for name, column in columns.items() if column.categories is not None},
        moments=None if min_people is None else [[*map(float, column.moments)] for column in columns.values()],
        left_out=info.left_out,
        non_zero=None if min_people is None else [column.non_zero for column in columns.values()],
        units=info.raw_units | {name: column.unit for name, column in columns.items() if column.unit},
        histograms={name: column.histogram for name, column in columns.items() if column.histogram} if bins else None,
    )


def _mean_and_variance(numbers: np.ndarray) -> list[float]:
    """Return the mean and the variance. Those of a constant are exactly that constant and zero."""
    if numbers[0] == numbers[-1] and (numbers == numbers[0]).all():
        return [float(numbers[0]), 0.0]
    mean = numbers.mean(keepdims=True)
    return [float(mean[0]), float(numbers.var(mean=mean))]


def declared_orders(categories: Mapping[str, list[str]], declared: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the categories of each column that has `declared` levels, in that order. Other levels are not named."""
    orders = {}
    for column in categories.keys() & declared.keys():
        spelt = {name.lower(): name for name in categories[column]} | {name: name for name in categories[column]}
        orders[column] = [spelt[level] for level in declared[column] if level in spelt]
    return dict(sorted(orders.items()))


def is_sound(table: TableSummary) -> bool:
    """Return whether some table could have this summary."""
    rows = table.rows
    counts, means, variances = np.array(table.moments or [[0, 0, 0]], float).T
    return all(
        [
            len(table.columns) == len(set(table.columns)) == len(table.given) > 0,
            all(0 <= given <= rows for given in table.given),
            all(0 <= count <= 2 * rows for count in counts),  # a site rounds these, whether or not it rounds `rows`
            all(set(order) <= set(table.categories.get(name, ())) for name, order in (table.orders or {}).items()),
            table.moments is None or (len(table.moments) == len(table.columns) and are_moments(means, variances)),
            table.categories.keys() <= set(table.columns) and not table.left_out.keys() & set(table.columns),
            table.non_zero is None or (len(table.non_zero) == len(counts) and (table.non_zero <= counts).all()),
            all(len(names) <= MAX_DECLARED_CATEGORIES for names in table.categories.values()),
            all(histogram.is_sound() for histogram in (table.histograms or {}).values()),
        ]
    )


def are_moments(means: Any, variances: Any) -> bool:
    """Return whether float32 values could have these means and variances."""
    return bool((np.abs(means) < 1e39).all() and (np.abs(variances) < 1e78).all() and np.min(variances) >= 0)
