"""What a spreadsheet leaves among a table's numbers: a row of totals or units, and codes for missing values."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import require_in_all
from fedjax_ssp.data.tables.missing import MissingCodes, line_with
from fedjax_ssp.data.tables.numbers import sample_of, share_of_numbers
from fedjax_ssp.data.tables.spelling import MISSING
from fedjax_ssp.inputs.text import number_or_nan

_EXTREME, _MAX_CODES, _GLANCE = 1000, 3, 100
_SHARED = 0.01  # of the rows
_FEWEST_OTHERS = 10
_MAX_SITES = 64
_TOTAL = r"\s*((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?\s*"


def refuse_totals(table: Table, numbers: Mapping[str, np.ndarray]) -> None:
    """`numbers` are the table's numeric columns."""
    first = table.columns[0]
    for row in (len(table.cells) - 1, 0) if len(table.cells) > 4 else ():
        given = [values for values in numbers.values() if np.isfinite(values[row])]
        is_titled = re.fullmatch(_TOTAL, title := table.cell(row, first), re.IGNORECASE)
        if is_titled and (table.cells[first].str.strip() == title).sum() == 1:
            raise table.error(row, "looks like a row of totals. Delete it.")
        misses = (values for values in given if not _is_sum_of_the_rest(values, row))
        most = len(given) - max(2, -(-len(given) // 2))
        if most >= 0 and len(list(itertools.islice(misses, most + 1))) <= most:
            raise table.error(row, "looks like a row of totals. Delete it.")


def refuse_units(table: Table) -> None:
    """Refuse a first row that has no number, has text above a column of numbers, and shares no cell with another."""
    if len(table.cells) < 2:
        return
    firsts = {}
    for name in table.columns:
        cell = table.cell(0, name)
        if np.isfinite(number_or_nan(cell.replace(",", "."))):
            return
        if cell.lower() not in MISSING:
            firsts[name] = cell
    are_above_numbers = (
        share_of_numbers(table.bytes_in(name)[:1]) == 0 and _are_numbers(table.bytes_in(name)[1:_GLANCE])
        for name in firsts
    )
    if any(are_above_numbers) and all((table.cells[name] == cell).sum() <= 1 for name, cell in firsts.items()):
        raise table.error(
            0, f"looks like a row of units or headings ({', '.join(list(firsts.values())[:4])[:80]}). Delete it."
        )


def _are_numbers(cells: pa.ChunkedArray) -> bool:
    return bool(sample_of(cells)) and share_of_numbers(cells) == 1


def refuse_missing_codes(
    tables: Sequence[Table], name: str, values: np.ndarray, missing: MissingCodes | None, is_strict: bool
) -> None:
    """Refuse values that look like codes for a missing value. `is_strict` is `Rules.obeys_declarations`."""
    codes = _swamping(values)
    if is_strict and not codes:
        codes = _far_and_shared(values)
    if is_strict and not codes and 1 < len(tables) <= _MAX_SITES:  # as each would, if it were a site
        ends = np.cumsum([len(table.cells) for table in tables])
        codes = sorted({code for part in np.split(values, ends[:-1]) for code in _far_and_shared(part)})
    if not codes:
        return
    is_code = np.isin(values, codes)
    others = values[~is_code]
    written = [repr(code).removesuffix(".0") for code in codes]
    advice = (
        f".\n  If that means a missing value: {line_with(missing, name, written)}"
        f"\n  If it is real: {line_with(missing, name, [])}"
    )
    rule = f"lies from {np.nanmin(others):g} to {np.nanmax(others):g} in other rows"
    require_in_all(tables, ~is_code, name, rule, advice)


def _swamping(values: np.ndarray) -> list[float]:
    """Return any repeated extremes that are a thousand times as large as all other values."""
    largest, some = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0)), np.abs(values[:_GLANCE])
    if len(np.unique(some[some > largest / _EXTREME])) > _MAX_CODES:
        return []
    sizes = smaller = np.abs(values)
    for _ in range(_MAX_CODES):  # as in 9999997 for refused, 9999998 for unknown and 9999999 for not asked
        extreme = np.fmax.reduce(smaller, initial=0)
        smaller = np.where(smaller < extreme, smaller, 0)
        if 0 < _EXTREME * smaller.max(initial=0) < extreme:
            codes = values[sizes >= extreme]
            return np.unique(codes).tolist() if len(codes) > 1 else []
    return []


def _far_and_shared(values: np.ndarray) -> list[float]:
    """Return the non-zero values that 1% of the rows share, farther from ten or more others than their whole range."""
    fewest_rows = max(2, _SHARED * len(values))
    sample = np.unique(values[:_GLANCE][np.isfinite(values[:_GLANCE])])
    if len(sample) > 2 * _MAX_CODES + 1:  # most columns then need no sorting, since real values span these two
        low, high = sample[_MAX_CODES], sample[-1 - _MAX_CODES]
        if np.count_nonzero((values < 2 * low - high) | (values > 2 * high - low)) < fewest_rows:
            return []
    different, rows = np.unique(values[np.isfinite(values)], return_counts=True)
    shared = different[rows >= fewest_rows]
    for below, above in itertools.product(range(_MAX_CODES, -1, -1), repeat=2):
        real = different[below : max(0, len(different) - above)]
        if len(real) < _FEWEST_OTHERS:
            continue
        outside = different[(different < real[0]) | (different > real[-1])]
        distances = np.maximum(real[0] - outside, outside - real[-1])
        # A rare value counts as a code only beside a shared one, as 998 does beside 999.
        codes = [value for value in outside.tolist() if (np.abs(shared - value) < _MAX_CODES).any()]
        is_apart = (distances > real[-1] - real[0]).all() and len(codes) == len(outside)
        if is_apart and any(code != 0 and code in shared for code in codes):
            return [code for code in codes if code != 0]
    return []


def _is_sum_of_the_rest(values: np.ndarray, row: int) -> bool:
    some = values[1:_GLANCE]
    if len(values) > _GLANCE and (np.nan_to_num(some) >= 0).all() and np.nansum(some) > 2 * abs(values[row]):
        return False  # some of the rest are more already
    rest = np.nansum(values) - values[row]
    is_close = abs(values[row] - rest) <= 1e-3 * abs(rest)
    return bool(rest and is_close and np.count_nonzero(np.nan_to_num(values)) > 3)
