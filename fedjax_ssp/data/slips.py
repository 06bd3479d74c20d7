"""What a spreadsheet leaves among a table's numbers: a row of totals, and codes for missing values."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from fedjax_ssp.data.tables import Table
from fedjax_ssp.data.tables.table import require_in_all

_EXTREME, _MAX_CODES, _GLANCE = 1000, 3, 100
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


def refuse_missing_codes(tables: Sequence[Table], name: str, values: np.ndarray) -> None:
    """A repeated extreme, far beyond all other values, would swamp its column."""
    largest, some = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0)), np.abs(values[:_GLANCE])
    if len(np.unique(some[some > largest / _EXTREME])) > _MAX_CODES:
        return
    sizes = smaller = np.abs(values)
    for _ in range(_MAX_CODES):  # as in 9999997 for refused, 9999998 for unknown and 9999999 for not asked
        extreme = np.fmax.reduce(smaller, initial=0)
        smaller = np.where(smaller < extreme, smaller, 0)
        if 0 < _EXTREME * smaller.max(initial=0) < extreme:
            break
    else:
        return
    is_code = sizes >= extreme
    if is_code.sum() < 2:
        return
    advice = (
        f". If that means a missing value, set data.missing = [{values[is_code.argmax()]:.15g}]. "
        "If it is real, set data.missing = []."
    )
    require_in_all(tables, ~is_code, name, f"is at most {smaller.max():g} in other rows", advice)


def _is_sum_of_the_rest(values: np.ndarray, row: int) -> bool:
    some = values[1:_GLANCE]
    if len(values) > _GLANCE and (np.nan_to_num(some) >= 0).all() and np.nansum(some) > 2 * abs(values[row]):
        return False  # some of the rest are more already
    rest = np.nansum(values) - values[row]
    is_close = abs(values[row] - rest) <= 1e-3 * abs(rest)
    return bool(rest and is_close and np.count_nonzero(np.nan_to_num(values)) > 3)
