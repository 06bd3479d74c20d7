"""How a table's columns become features. It is settled from the devices' summaries, and never from their rows."""

import graphlib
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil

from fedjax_ssp.data.dataset import Dataset, natural_order
from fedjax_ssp.data.tables.consent import FEWEST_PEOPLE
from fedjax_ssp.data.tables.histograms import FINER, Histogram, knots
from fedjax_ssp.data.threads import in_threads
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.quantiles import histogram
from fedjax_ssp.errors import InputError

MAX_CATEGORIES, MAX_DECLARED_CATEGORIES = 1000, 10_000
UNSEEN = -1
FREE_TEXT = "it looks like free text, with too many different values"
TOO_RARE = "each of its values is too rare at every site to be disclosed"
_FEW_CATEGORIES = 20
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Column:
    """In raw rows, a category is its place in `categories` and a missing value is NaN."""

    name: str
    categories: list[str] | None = None  # None for numbers
    has_gaps: bool = False  # in training; a feature then says where
    unit: str = ""  # or currency, with which all its numbers were written
    gap_share: float = 0.5  # the highest on any device, rounded up to a tenth
    knots: list[float] | None = None  # under `data.bins`; a feature rises from 0 to 1 between each two
    order: list[str] | None = None  # of the categories, if the config or the file declares one

    @property
    def levels(self) -> list[str]:
        """The categories in the order in which they are shown. The first is the default reference."""
        return self.order or natural_order(self.categories or ())

    @property
    def width(self) -> int:
        numbers = len(self.knots) - 1 if self.knots else 1
        return (numbers if self.categories is None else len(self.categories)) + self.has_gaps

    @property
    def is_coded(self) -> bool:
        """Whether one code is stored in place of its features."""
        return self.categories is not None and self.width > 1

    @property
    def stored_width(self) -> int:
        return 1 if self.is_coded else self.width


class TableSummary(NamedTuple):
    """Of one device's training rows."""

    columns: list[str]
    rows: int
    given: list[int]  # the cells of each column that are not missing
    categories: dict[str, list[str]]
    moments: list[list[float]] | None  # for each column: of how many numbers, their mean and their variance
    left_out: dict[str, str]  # with the reason
    non_zero: list[int] | None = None  # how many of those numbers are
    units: dict[str, str] | None = None
    histograms: dict[str, Histogram] | None = None
    orders: dict[str, list[str]] | None = None  # of the categories whose order is declared
    with_missing: list[str] | None = None  # the columns that lack a value, which rounded counts may not show


class _Told(NamedTuple):
    """Of one column."""

    given: int
    categories: list[str] | None = None
    moments: tuple[float, ...] = (0, 0, 0)
    non_zero: int = 0
    unit: str | None = None
    histogram: Histogram | None = None


class Agreement(NamedTuple):
    table: list[Column]
    left_out: dict[str, str]
    mean_and_variance: tuple[np.ndarray, np.ndarray] | None  # of each feature
    constants: Sequence[tuple[int, float]] = ()  # the place and the value of each column that never varies


def is_free_text(different: int, given: int) -> bool:
    return different > min(MAX_CATEGORIES, max(_FEW_CATEGORIES, given / 2))


def is_constant(mean: Any, variance: Any) -> np.ndarray:
    return np.sqrt(variance) <= 1e-14 * np.abs(mean)


def summarise(data: Dataset, rows: np.ndarray, fewest: int | None, bins: int = 0) -> TableSummary:
    """Return the exact summary of a device that trusts the coordinator. A site's is in `disclosure/tables.py`.

    A column has a mean and a variance if `fewest` people have a number in it, and never for None. The histograms are
    fine enough for so many `bins`.
    """
    group = data.train.group
    people = People(group[rows] if group is not None and (bins or (fewest or 1) > 1) else None, FEWEST_PEOPLE)

    def of_column(at: int) -> _Told:
        name, values = columns[at], data.train.x[:, at].take(rows, mode="clip")
        is_given = ~np.isnan(values)
        numbers = values if is_given.all() else values[is_given]
        if name in data.tabular.categories:
            codes = np.flatnonzero(np.bincount(numbers.astype(int)))
            return _Told(len(numbers), [data.tabular.categories[name][code] for code in codes])
        if not len(numbers):
            return _Told(0)
        told, own = _Told(len(numbers), unit=data.tabular.units.get(name)), people.take(is_given)
        if bins:
            told = told._replace(histogram=histogram(numbers, own, FINER * bins))
        if fewest is None or people.count(is_given) < fewest:
            return told
        non_zero = int(np.count_nonzero(numbers)) if own.count(numbers != 0) >= fewest else 0
        return told._replace(moments=(len(numbers), *_mean_and_variance(numbers)), non_zero=non_zero)

    columns = data.tabular.names or []
    told = dict(zip(columns, in_threads(of_column, range(len(columns)), len(rows)), strict=True))
    return TableSummary(
        columns,
        len(rows),
        given=[one.given for one in told.values()],
        categories={name: one.categories for name, one in told.items() if one.categories is not None},
        moments=None if fewest is None else [[*map(float, one.moments)] for one in told.values()],
        left_out=data.tabular.left_out,
        non_zero=None if fewest is None else [one.non_zero for one in told.values()],
        units={name: one.unit for name, one in told.items() if one.unit},
        histograms={name: one.histogram for name, one in told.items() if one.histogram} if bins else None,
    )


def declared_orders(categories: Mapping[str, list[str]], declared: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the categories of each column that has `declared` levels, in that order. Other levels are not named."""
    orders = {}
    for column in categories.keys() & declared.keys():
        spelt = {name.lower(): name for name in categories[column]} | {name: name for name in categories[column]}
        orders[column] = [spelt[level] for level in declared[column] if level in spelt]
    return dict(sorted(orders.items()))


def merged_order(column: str, orders: Sequence[list[str]], categories: Collection[str]) -> list[str] | None:
    """Return the categories in an order that agrees with each device's, or None if no device declares one."""
    if not any(orders):
        return None
    sorter = graphlib.TopologicalSorter[str]({level: [] for order in orders for level in order})
    for order in orders:
        for earlier, later in itertools.pairwise(order):
            sorter.add(later, earlier)
    try:
        declared = list(sorter.static_order())
    except graphlib.CycleError:
        raise InputError(f"data.levels: the files put the levels of {column} in different orders. List them.") from None
    return declared + natural_order(set(categories) - set(declared))


def _mean_and_variance(numbers: np.ndarray) -> list[float]:
    """Of a constant, exactly that and zero."""
    if numbers[0] == numbers[-1] and (numbers == numbers[0]).all():
        return [float(numbers[0]), 0.0]
    mean = numbers.mean(keepdims=True)
    return [float(mean[0]), float(numbers.var(mean=mean))]


def agree_on_columns(
    summaries: Mapping[str, TableSummary], declared: Collection[str], bins: int = 0, needs_means: bool = True
) -> Agreement:
    """`summaries` is keyed by how to name each device, and `declared` are the columns in `data.categories`.

    A column that a device leaves out stays for the others, if they have most of the rows.
    """
    every = list(summaries.values())
    places = [{name: at for at, name in enumerate(one.columns)} for one in every]
    rows = sum(one.rows for one in every)
    left_out = {name: reason for one in every for name, reason in one.left_out.items()}
    table, moments, nearly_constant = [], [], set()
    for name in dict.fromkeys(name for one in every for name in one.columns):
        own = {who: (one, at[name]) for (who, one), at in zip(summaries.items(), places, strict=True) if name in at}
        if 2 * sum(one.rows for one, _ in own.values()) <= rows:
            continue
        is_text = {who: name in one.categories for who, (one, at) in own.items() if one.given[at]}
        refuse_two_kinds(name, is_text)
        categories = sorted({category for one, _ in own.values() for category in one.categories.get(name, ())})
        total = sum(one.given[at] for one, at in own.values())
        own_moments = np.array([one.moments[at] if one.moments else [1, 0, 0] for one, at in own.values()], float)
        # A site with enough values keeps their mean to itself only if a few differ from the rest.
        hides_a_few = any(
            one.moments and not one.moments[at][0] and one.given[at] >= FEWEST_PEOPLE for one, at in own.values()
        )
        has_numbers = own_moments[:, 0].any() or (hides_a_few and not needs_means)
        if not total:
            is_rounded = any(one.with_missing is not None for one in every)
            left_out[name] = f"it is {'empty, or nearly so,' if is_rounded else 'empty'} in every training row"
        elif not (categories or (has_numbers and not any(is_text.values()))):
            left_out[name] = TOO_RARE
        elif name not in declared and is_free_text(len(categories), total):
            left_out[name] = FREE_TEXT
        else:
            left_out.pop(name, None)
            missing = max(1 - one.given[at] / one.rows for one, at in own.values()) if len(own) == len(every) else 1
            unit = next((one.units[name] for one in every if one.units and name in one.units), "")
            told = [one.histograms[name] for one in every if one.histograms and name in one.histograms]
            ends = knots(told, bins) if bins and not categories else None
            has_gaps = total < rows or any(name in (one.with_missing or ()) for one in every)
            order = merged_order(name, [(one.orders or {}).get(name, []) for one in every], categories)
            table.append(Column(name, categories or None, has_gaps, unit, math.ceil(10 * missing) / 10, ends, order))
            moments.append(_pooled(*own_moments.T))
            if hides_a_few:
                nearly_constant.add(name)
    if not table:
        raise no_features("data.source", left_out)

    has_moments = every[0].moments is not None
    constants = [
        (at, mean)
        for at, (column, (mean, variance)) in enumerate(zip(table, moments, strict=True))
        if (column.width == 1 if column.categories else has_moments and is_constant(mean, variance))
        and (column.categories or column.name not in nearly_constant)
    ]
    return Agreement(table, left_out, _of_each_feature(table, moments) if has_moments else None, constants)


def refuse_two_kinds(name: str, is_text: Mapping[str, bool]) -> None:
    if len(set(is_text.values())) > 1:
        with_text, with_numbers = (next(who for who in is_text if is_text[who] == kind) for kind in (True, False))
        raise InputError(
            f"{with_text}: the column {name} holds text, but in {with_numbers} it holds numbers. "
            "Code it alike, or put it in data.categories or data.ignore_columns."
        )


def no_features(origin: str, left_out: Mapping[str, str]) -> InputError:
    reasons = "".join(f" {name} is left out: {reason}." for name, reason in list(left_out.items())[:5])
    advice = " Text is read by model.pretrained, from data.text_column." if left_out else ""
    return InputError(f"{origin}: no feature columns beside the label.{reasons}{advice}")


def _pooled(counts: np.ndarray, means: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    shares = counts / max(counts.sum(), 1)
    anchor = means[counts.argmax()]  # one device's, so that a constant column comes out exactly constant
    mean = anchor + shares @ (means - anchor)
    return float(mean), float(shares @ (variances + (means - mean) ** 2))


def _of_each_feature(table: Sequence[Column], moments: list[tuple[float, float]]) -> tuple[np.ndarray, np.ndarray]:
    """A feature that is 0 or 1 stays so: scaled, a rare one would be huge."""
    widths = np.array([column.width for column in table])
    features = np.zeros((2, widths.sum()))
    features[:, np.cumsum(widths) - widths] = np.transpose(moments)
    return features[0], features[1]


def recoding(
    columns: list[str], categories: Mapping[str, list[str]], table: Sequence[Column]
) -> Callable[[np.ndarray], np.ndarray]:
    """Turns raw rows with one reader's columns and codes into those that were agreed. An absent column is missing."""
    place = {name: at for at, name in enumerate(columns)}
    sources = [place.get(column.name, 0) for column in table]
    absent = [at for at, column in enumerate(table) if column.name not in place]
    codes = {
        at: _new_codes(column.categories or [], categories[column.name])
        for at, column in enumerate(table)
        if column.name in categories
    }

    def recoded(x: np.ndarray) -> np.ndarray:
        x = x[:, sources]
        x[:, absent] = np.nan
        for at, new in codes.items():
            x[:, at] = new[np.fmax(x[:, at], -1).astype(int)]
        return x

    return recoded


def codes_in(wanted: Sequence[str], known: Sequence[str], codes: np.ndarray) -> np.ndarray:
    return _new_codes(wanted, known)[np.fmax(codes, -1).astype(int)]


def _new_codes(wanted: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """For each known category, and then for a missing value. Case counts only where `wanted` tells spellings apart."""
    place = {category: at for at, category in enumerate(wanted)}
    told_apart = {category.lower() for category in wanted if category != category.lower()}
    names = (one if one.lower() in told_apart else one.lower() for one in known)
    return np.array([*(place.get(name, UNSEEN) for name in names), np.nan])


def require_room(origin: str, rows: int, widths: Mapping[str, int]) -> None:
    """For so many features of each column."""
    if 8 * rows * sum(widths.values()) > psutil.virtual_memory().total:
        widest = max(widths, key=widths.__getitem__)
        raise InputError(
            f"{origin}: the features of {rows:,} rows do not fit in memory; {widest} alone makes {widths[widest]:,}. "
            "Put it in data.ignore_columns, or lower data.bins."
        )


def compact_rows(
    table: Sequence[Column], x: np.ndarray, scaling: Sequence[tuple[float, float]], dtype: Any = np.float32
) -> np.ndarray:
    """The features of raw rows, but with one code in place of a column's categories, which `features_of` spreads out.

    A missing number is read as the mean. `scaling` has each column's mean and deviation. They are applied in float64,
    so a large offset costs no digits.
    """
    rows, start = np.empty((sum(column.stored_width for column in table), len(x)), dtype), 0
    for column, values, (mean, deviation) in zip(table, x.T, scaling, strict=True):
        own, is_missing = rows[start : start + column.stored_width], np.isnan(values)
        start += column.stored_width
        if column.categories is not None:
            codes = np.where(is_missing, len(column.categories), values)
            own[:] = codes if column.is_coded else codes == 0
            continue
        if column.knots:
            ends = np.array(column.knots)[:, None]
            own[: len(ends) - 1] = ((np.where(is_missing, mean, values) - ends[:-1]) / np.diff(ends, axis=0)).clip(0, 1)
        else:
            own[0] = ((values - mean) / deviation).clip(-_LARGEST, _LARGEST)
            np.copyto(own[0], 0, where=is_missing)
        if column.has_gaps:
            own[-1] = is_missing
    return rows.T


def features_of(table: Sequence[Column], compact: Any) -> Any:
    """One for each number, ramp, category and kind of missing value. Works on JAX arrays, and on its own result."""
    if compact.shape[-1] == sum(column.width for column in table):
        return compact
    sources: list[int] = []
    codes: list[float] = []
    start = 0
    for column in table:
        sources += [start] * column.width if column.is_coded else range(start, start + column.width)
        codes += range(column.width) if column.is_coded else [np.nan] * column.width
        start += column.stored_width
    spread = compact[..., np.array(sources)]
    return spread * np.isnan(codes) + (spread == np.array(codes, np.float32))
