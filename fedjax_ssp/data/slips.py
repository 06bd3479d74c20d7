"""What a spreadsheet leaves among a table's numbers: a row of totals, and codes for missing values."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fedjax_ssp.tables import Table

_EXTREME, _MAX_CODES, _GLANCE = 1000, 3, 100
_TOTAL = r"\s*((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?\s*"


def refuse_totals(table: Table, numbers: Mapping[str, np.ndarray]) -> None:
    """`numbers` are the table's numeric columns."""
    for row in (len(table.cells) - 1, 0) if len(table.cells) > 4 else ():
        is_sum = [_is_sum_of_the_rest(values, row) for values in numbers.values() if np.isfinite(values[row])]
        first = table.cells.iloc[:, 0]
        is_titled = re.fullmatch(_TOTAL, first.iloc[row].lower()) and (first == first.iloc[row]).sum() == 1
        if is_titled or sum(is_sum) >= max(2, len(is_sum) / 2):
            raise table.error(row, "looks like a row of totals. Delete it.")


def refuse_missing_codes(tables: Sequence[Table], name: str, values: np.ndarray) -> None:
    """A repeated extreme, far beyond all other values, would swamp its column."""
    sizes = np.abs(values)
    largest = np.fmax.reduce(sizes, initial=0)
    is_extreme = sizes > largest / _EXTREME
    # As in 9999997 for refused, 9999998 for unknown and 9999999 for not asked.
    if len(np.unique(sizes[:_GLANCE][is_extreme[:_GLANCE]])) > _MAX_CODES:
        return
    smaller = sizes
    for _ in range(_MAX_CODES):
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
    for table, own in zip(tables, np.split(is_code, np.cumsum([len(one.cells) for one in tables])), strict=False):
        table.require(~own, name, f"is at most {smaller.max():g} in other rows", advice)


def _is_sum_of_the_rest(values: np.ndarray, row: int) -> bool:
    rest = values.sum(where=~np.isnan(values)) - values[row]
    is_close = abs(values[row] - rest) <= 1e-3 * abs(rest)
    return bool(rest and is_close and np.count_nonzero(np.nan_to_num(values)) > 3)
