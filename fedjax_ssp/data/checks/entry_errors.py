"""Finds data-entry errors: a row of totals, units or headings among the data, and codes for a missing value."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fedjax_ssp.data.checks.findings import Check, Finding
from fedjax_ssp.data.dataset import MAX_SITES
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import by_table, first_violation
from fedjax_ssp.data.tables.missing import MissingCodes, line_with, says_real
from fedjax_ssp.data.tables.numbers import sample_of, share_of_numbers
from fedjax_ssp.data.tables.spelling import MISSING
from fedjax_ssp.inputs.text import column_name, number_or_nan

_HUGE = 1000  # times as large as all other values
_MAX_CODES = 3
_FIRST_ROWS = 100  # a look at these rules out most columns
_SHARED = 0.01  # of the rows
_MIN_OTHERS = 10
_TOTAL = r"\s*((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?\s*"


def totals_row(table: Table, numbers: Sequence[np.ndarray]) -> Iterator[Finding]:
    """Find a first or last row that is titled as a total, or is the sum of the rest in half the numeric columns."""
    if len(table.cells) <= 4:
        return
    for row in (len(table.cells) - 1, 0):
        if _is_titled_total(table, row) or _is_mostly_sums(numbers, row):
            yield Finding("totals", table.located(row, "looks like a row of totals. Delete it."))


def _is_titled_total(table: Table, row: int) -> bool:
    first = table.columns[0]
    title = table.cell(row, first)
    return bool(re.fullmatch(_TOTAL, title, re.IGNORECASE) and (table.cells[first].str.strip() == title).sum() == 1)


def _is_mostly_sums(numbers: Sequence[np.ndarray], row: int) -> bool:
    given = [values for values in numbers if np.isfinite(values[row])]
    allowed_misses = len(given) - max(2, math.ceil(len(given) / 2))
    misses = (values for values in given if not _is_sum_of_the_rest(values, row))
    return allowed_misses >= 0 and len(list(itertools.islice(misses, allowed_misses + 1))) <= allowed_misses


def _is_sum_of_the_rest(values: np.ndarray, row: int) -> bool:
    some = values[1:_FIRST_ROWS]
    if len(values) > _FIRST_ROWS and (np.nan_to_num(some) >= 0).all() and np.nansum(some) > 2 * abs(values[row]):
        return False  # some of the rest are more already
    rest = np.nansum(values) - values[row]
    is_close = abs(values[row] - rest) <= 1e-3 * abs(rest)
    return bool(rest and is_close and np.count_nonzero(np.nan_to_num(values)) > 3)


def units_row(table: Table) -> Iterator[Finding]:
    """Find a first row that has no number, has text above a column of numbers, and shares no cell with another."""
    if len(table.cells) < 2:
        return
    firsts = {}
    for name in table.raw_columns:
        cell = table.cell(0, name)
        if np.isfinite(number_or_nan(cell.replace(",", "."))):
            return
        if cell.lower() not in MISSING:
            firsts[name] = cell
    are_above_numbers = (
        share_of_numbers(table.bytes_in(name)[:1]) == 0 and _are_numbers(table.bytes_in(name)[1:_FIRST_ROWS])
        for name in firsts
    )
    if any(are_above_numbers) and all((table.cells[name] == cell).sum() <= 1 for name, cell in firsts.items()):
        shown = ", ".join(list(firsts.values())[:4])[:80]
        yield Finding("units", table.located(0, f"looks like a row of units or headings ({shown}). Delete it."))


def _are_numbers(cells: pa.ChunkedArray) -> bool:
    return bool(sample_of(cells)) and share_of_numbers(cells) == 1


def repeated_header(table: Table, label: str) -> Iterator[Finding]:
    """Find a row that repeats the header, as where two files were pasted together."""
    places, cells = table.distinct(label)
    likely = cells[cells.str.lower().str.startswith(label[:1])]
    if not (named := [at for at, cell in likely.items() if column_name(cell) == label]):
        return
    for row in np.flatnonzero(np.isin(places, named))[:9]:
        if [column_name(table.cell(row, name)) for name in table.raw_columns] == table.raw_columns:
            problem = "repeats the header. Delete it, or give each table a file of its own."
            yield Finding("repeated header", table.located(row, problem))


def missing_codes(
    tables: Sequence[Table], name: str, values: np.ndarray, missing: MissingCodes | None
) -> Iterator[Finding]:
    """Find values that look like codes for a missing value, as 999 does among ages."""
    if says_real(missing, name) or name in tables[0].computed:
        return
    if codes := _huge_codes(values):
        yield from _first_code("huge code", tables, name, values, codes, missing)
    elif codes := _outlying_codes(values):
        yield from _first_code("outlying code", tables, name, values, codes, missing)
    elif 1 < len(tables) <= MAX_SITES:  # as each table would, if it were a site
        for table, part in zip(tables, by_table(tables, values), strict=True):
            if codes := _outlying_codes(part):
                yield from _first_code("outlying code", [table], name, part, codes, missing)


def _first_code(
    check: Check,
    tables: Sequence[Table],
    name: str,
    values: np.ndarray,
    codes: list[float],
    missing: MissingCodes | None,
) -> Iterator[Finding]:
    """Find the first row with one of the codes, and say how to declare them."""
    is_code = np.isin(values, codes)
    others = values[~is_code]
    written = [repr(code).removesuffix(".0") for code in codes]
    advice = (
        f".\n  If that means a missing value: {line_with(missing, name, written)}"
        f"\n  If it is real: {line_with(missing, name, [])}"
    )
    rule = f"lies from {np.nanmin(others):g} to {np.nanmax(others):g} in other rows"
    if message := first_violation(tables, ~is_code, name, rule, advice):
        yield Finding(check, message)


def missing_times(
    table: Table, name: str, times: np.ndarray, has_event: np.ndarray, missing: MissingCodes | None
) -> Iterator[Finding]:
    """Find codes for a missing value among times to an event.

    Many people are censored when a study ends, which may be long after the last event. So a time of censoring may lie
    far out, as long as it is not huge.
    """
    for finding in missing_codes([table], name, times, missing):
        if finding.check == "huge code":
            yield finding
    for finding in missing_codes([table], name, np.where(has_event, times, np.nan), missing):
        yield Finding("outlying code", finding.message)


def _huge_codes(values: np.ndarray) -> list[float]:
    """Return any repeated extremes that are a thousand times as large as all other values."""
    largest = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    some = np.abs(values[:_FIRST_ROWS])
    if len(np.unique(some[some > largest / _HUGE])) > _MAX_CODES:
        return []
    sizes = smaller = np.abs(values)
    for _ in range(_MAX_CODES):  # as in 9999997 for refused, 9999998 for unknown and 9999999 for not asked
        extreme = np.fmax.reduce(smaller, initial=0)
        smaller = np.where(smaller < extreme, smaller, 0)
        if 0 < _HUGE * smaller.max(initial=0) < extreme:
            codes = values[sizes >= extreme]
            return np.unique(codes).tolist() if len(codes) > 1 else []
    return []


def _outlying_codes(values: np.ndarray) -> list[float]:
    """Return the non-zero values that 1% of the rows share, farther from ten or more others than their whole range."""
    min_rows = max(2, _SHARED * len(values))
    sample = np.unique(values[:_FIRST_ROWS][np.isfinite(values[:_FIRST_ROWS])])
    if len(sample) > 2 * _MAX_CODES + 1:  # most columns then need no sorting, since real values span these two
        low, high = sample[_MAX_CODES], sample[-1 - _MAX_CODES]
        if np.count_nonzero((values < 2 * low - high) | (values > 2 * high - low)) < min_rows:
            return []
    different, rows = np.unique(values[np.isfinite(values)], return_counts=True)
    shared = different[rows >= min_rows]
    for below, above in itertools.product(range(_MAX_CODES, -1, -1), repeat=2):
        real = different[below : max(0, len(different) - above)]
        if len(real) < _MIN_OTHERS:
            continue
        outside = different[(different < real[0]) | (different > real[-1])]
        distances = np.maximum(real[0] - outside, outside - real[-1])
        # A rare value counts as a code only beside a shared one, as 998 does beside 999.
        codes = [value for value in outside.tolist() if (np.abs(shared - value) < _MAX_CODES).any()]
        is_apart = (distances > real[-1] - real[0]).all() and len(codes) == len(outside)
        if is_apart and any(code != 0 and code in shared for code in codes):
            return [code for code in codes if code != 0]
    return []
