"""A hash of each row of a site's table that stays the same from one study to the next."""

from collections.abc import Sequence

import numpy as np

from fedjax_ssp.data.hashing import hashes_of, scrambled
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.numbers import plain_numbers
from fedjax_ssp.data.tables.spelling import MISSING
from fedjax_ssp.inputs.text import number_or_nan


def row_identities(tables: Sequence[Table]) -> np.ndarray:
    """Return a hash of all the cells of each row, whichever columns a study uses."""
    parts = []
    for table in tables:
        hashes = np.zeros(len(table.cells), np.uint64)
        for column in table.columns:
            hashes += scrambled(hashes_of([column.encode()]), _cell_hashes(table, column))
        parts.append(hashes)
    return np.concatenate(parts)


def number_bits(values: np.ndarray) -> np.ndarray:
    """Return the bits of each number, with one pattern for zero and one for a missing value."""
    return np.fmin(values + 0.0, np.inf).view(np.uint64)


def _cell_hashes(table: Table, column: str) -> np.ndarray:
    if (values := plain_numbers(table.bytes_in(column))) is not None:  # the same hashes as below, sooner
        return number_bits(values)
    places, cells = table.distinct(column)
    numbers = np.array([number_or_nan(cell) for cell in cells])
    is_word = np.isnan(numbers) & ~cells.str.lower().isin(MISSING).to_numpy(bool)
    return np.where(is_word, hashes_of(cell.encode() for cell in cells), number_bits(numbers))[places]
