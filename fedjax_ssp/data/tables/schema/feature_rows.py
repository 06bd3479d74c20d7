"""Turns a table's raw rows into the model's features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.errors import InputError

_LARGEST = float(np.finfo(np.float32).max)


def require_room(origin: str, rows: int, widths: Mapping[str, int]) -> None:
    """Refuse features that would not fit in memory. `widths` has the number of features of each column."""
    if 8 * rows * sum(widths.values()) > psutil.virtual_memory().total:
        widest = max(widths, key=widths.__getitem__)
        raise InputError(
            f"{origin}: the features of {rows:,} rows do not fit in memory; {widest} alone makes {widths[widest]:,}. "
            "Put it in data.ignore_columns, or lower data.bins."
        )


def compact_rows(
    table: Sequence[Column], x: np.ndarray, scaling: Sequence[tuple[float, float]], dtype: Any = np.float32
) -> np.ndarray:
    """Return the features of raw rows, with one code in place of each one-hot vector. `features_of` expands those.

    A missing number is imputed with the mean. `scaling` has each column's mean and standard deviation. They are applied
    in float64, so that a large offset costs no digits.
    """
    rows = np.empty((sum(column.stored_width for column in table), len(x)), dtype)
    start = 0
    for column, values, (mean, sd) in zip(table, x.T, scaling, strict=True):
        features = rows[start : start + column.stored_width]
        is_missing = np.isnan(values)
        start += column.stored_width
        if column.categories is not None:
            codes = np.where(is_missing, len(column.categories), values)
            features[:] = codes if column.is_coded else codes == 0
            continue
        if column.knots:
            ends = np.array(column.knots)[:, None]
            features[: len(ends) - 1] = ((np.where(is_missing, mean, values) - ends[:-1]) / np.diff(ends, axis=0)).clip(
                0, 1
            )
        else:
            features[0] = ((values - mean) / sd).clip(-_LARGEST, _LARGEST)
            np.copyto(features[0], 0, where=is_missing)
        if column.has_gaps:
            features[-1] = is_missing
    return rows.T


def features_of(table: Sequence[Column], compact: Any) -> Any:
    """Return compact rows with each code expanded to a one-hot vector. Works on JAX arrays, and on its own result."""
    if compact.shape[-1] == sum(column.width for column in table):
        return compact
    sources: list[int] = []
    codes: list[float] = []
    start = 0
    for column in table:
        sources += [start] * column.width if column.is_coded else range(start, start + column.width)
        codes += range(column.width) if column.is_coded else [np.nan] * column.width
        start += column.stored_width
    expanded = compact[..., np.array(sources)]
    return expanded * np.isnan(codes) + (expanded == np.array(codes, np.float32))
