"""Merges the devices' summaries of their tables into one list of columns."""

import graphlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.tables.consent import MIN_CELL_SIZE
from fedjax_ssp.data.tables.schema.column import (
    FREE_TEXT,
    TOO_RARE,
    Column,
    is_constant,
    is_free_text,
    no_features,
    refuse_two_kinds,
)
from fedjax_ssp.data.tables.schema.histograms import knots
from fedjax_ssp.data.tables.schema.table_summary import ColumnPart, TableSummary, parts_by_column
from fedjax_ssp.errors import InputError


class Agreement(NamedTuple):
    """The columns that all devices use."""

    table: list[Column]
    left_out: dict[str, str]
    mean_and_variance: tuple[np.ndarray, np.ndarray] | None  # of each feature
    constants: Sequence[tuple[int, float]] = ()  # the place and the value of each column that never varies


def agree_on_columns(
    summaries: Mapping[str, TableSummary], declared: Collection[str], bins: int = 0, needs_means: bool = True
) -> Agreement:
    """Return the columns that the devices' tables give. `declared` are those in `data.categories`.

    `summaries` is keyed by how messages name each device. A column that one device leaves out stays for the others, if
    they have most of the rows.
    """
    tables = list(summaries.values())
    rows = sum(table.rows for table in tables)
    left_out = {name: reason for table in tables for name, reason in table.left_out.items()}
    columns: list[Column] = []
    moments = []
    constants = []
    for name, parts in parts_by_column(summaries).items():
        if 2 * sum(part.table.rows for part in parts.values()) <= rows:
            continue
        is_text = {device: name in part.table.categories for device, part in parts.items() if part.given}
        refuse_two_kinds(name, is_text)
        categories = sorted({level for part in parts.values() for level in part.table.categories.get(name, ())})
        given = sum(part.given for part in parts.values())
        device_moments = np.array([part.moments or [1, 0, 0] for part in parts.values()], float)
        # A site with enough values suppresses their mean only if a few of them differ from the rest.
        is_nearly_constant = any(
            part.moments and not part.moments[0] and part.given >= MIN_CELL_SIZE for part in parts.values()
        )
        has_numbers = device_moments[:, 0].any() or (is_nearly_constant and not needs_means)
        if not given:
            is_rounded = any(table.with_missing is not None for table in tables)
            left_out[name] = f"it is {'empty, or nearly so,' if is_rounded else 'empty'} in every training row"
        elif not (categories or (has_numbers and not any(is_text.values()))):
            left_out[name] = TOO_RARE
        elif name not in declared and is_free_text(len(categories), given):
            left_out[name] = FREE_TEXT
        else:
            left_out.pop(name, None)
            column = _column(name, categories, list(parts.values()), tables, bins)
            mean, variance = _pooled(*device_moments.T)
            if categories:
                never_varies = column.width == 1
            else:
                never_varies = (
                    tables[0].moments is not None and not is_nearly_constant and bool(is_constant(mean, variance))
                )
            if never_varies:
                constants.append((len(columns), mean))
            columns.append(column)
            moments.append((mean, variance))
    if not columns:
        raise no_features("data.source", left_out)
    return Agreement(
        columns, left_out, None if tables[0].moments is None else _of_each_feature(columns, moments), constants
    )


def _column(name: str, categories: list[str], parts: list[ColumnPart], tables: list[TableSummary], bins: int) -> Column:
    is_everywhere = len(parts) == len(tables)
    missing_share = max(1 - part.given / part.table.rows for part in parts) if is_everywhere else 1
    has_missing = sum(part.given for part in parts) < sum(table.rows for table in tables)
    histograms = [table.histograms[name] for table in tables if table.histograms and name in table.histograms]
    return Column(
        name,
        categories or None,
        has_gaps=has_missing or any(name in (table.with_missing or ()) for table in tables),
        unit=next((table.units[name] for table in tables if table.units and name in table.units), ""),
        gap_share=math.ceil(10 * missing_share) / 10,
        knots=knots(histograms, bins) if bins and not categories else None,
        order=merged_order(name, [(table.orders or {}).get(name, []) for table in tables], categories),
    )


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


def _pooled(counts: np.ndarray, means: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    """Return the mean and variance of all the devices' values."""
    shares = counts / max(counts.sum(), 1)
    anchor = means[counts.argmax()]  # one device's, so that a constant column comes out exactly constant
    mean = anchor + shares @ (means - anchor)
    return float(mean), float(shares @ (variances + (means - mean) ** 2))


def _of_each_feature(table: Sequence[Column], moments: list[tuple[float, float]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and variances by feature. An indicator is not scaled, since a rare one would become huge."""
    widths = np.array([column.width for column in table])
    features = np.zeros((2, widths.sum()))
    features[:, np.cumsum(widths) - widths] = np.transpose(moments)
    return features[0], features[1]
