"""The quick reader of CSV files in which each line is one whole row. `delimited.py` reads all others."""

import codecs
import csv
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedjax_ssp.data.tables.numbers import DIGITS, USUAL_GAPS, plain_numbers, starts_with
from fedjax_ssp.data.tables.table import TEXT

_BLOCK_BYTES, _BYTES_A_COLUMN, _SAMPLE_BYTES, _SCAN_BYTES = 2**21, 2**13, 2**16, 2**18
_NEWLINE, _ZERO = ord("\n"), ord("0")


def read_grid(
    body: np.ndarray, separator: str, columns: int, may_be_numbers: Collection[int] = ()
) -> pd.DataFrame | None:
    """Return the cells in these bytes, or None if the file is not regular.

    Of `may_be_numbers`, a column of bare numbers comes as float64. Its text would take longer than all the rest.
    """
    while len(body) and body[-1] == _NEWLINE:
        body = body[:-1]
    last_line = body[-_BLOCK_BYTES:].tobytes().rpartition(b"\n")[2]
    if not len(body) or body[:3].tobytes() == codecs.BOM_UTF8 or _is_left_open(last_line, separator):
        return None
    numeric = _numeric_at_the_top(body, separator, columns, may_be_numbers)
    with ThreadPoolExecutor(1) as beside:
        counting = beside.submit(_count_lines_and_zeros, body, separator)
        grid = _parsed(body, separator, columns, numeric)
        lines, leading_zeros = counting.result()
    texts = [] if grid is None else [column for place, column in enumerate(grid) if place not in numeric]
    in_texts = (starts_with(one, "0", DIGITS).sum() for one in texts)
    if numeric and (grid is None or (leading_zeros and leading_zeros > sum(in_texts))):
        return read_grid(body, separator, columns)
    if grid is None or len(grid[0]) != lines:
        return None
    kinds = [pd.ArrowDtype(pa.float64()) if place in numeric else TEXT for place in range(columns)]
    return pd.DataFrame(dict(enumerate(map(pd.array, grid, kinds))), copy=False)


def _is_left_open(line: bytes, separator: str) -> bool:
    try:
        next(csv.reader([line.decode(errors="replace")], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False


def _parsed(body: np.ndarray, separator: str, columns: int, numeric: Collection[int]) -> list[pa.ChunkedArray] | None:
    types = {str(place): pa.float64() if place in numeric else pa.large_string() for place in range(columns)}
    try:
        grid = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(body)),
            pyarrow.csv.ReadOptions(column_names=list(types), block_size=max(_BLOCK_BYTES, _BYTES_A_COLUMN * columns)),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=USUAL_GAPS, check_utf8=False),
        ).columns
    except pa.ArrowInvalid:
        return None
    for place in (place for place in range(columns) if place not in numeric):
        if (is_spaced := starts_with(grid[place], " ")).any():
            grid[place] = pc.ascii_ltrim(grid[place], " ")
            if (is_spaced & starts_with(grid[place], '"')).any():  # Arrow has taken that quote for text
                return None
    return grid


def _numeric_at_the_top(body: np.ndarray, separator: str, columns: int, candidates: Collection[int]) -> set[int]:
    top = body[: max(_SAMPLE_BYTES, 256 * columns)]
    top = top if len(top) == len(body) else top[: max(0, top.tobytes().rfind(b"\n"))]
    grid = _parsed(top, separator, columns, ()) if candidates else None

    def is_numeric(cells: pa.ChunkedArray) -> bool:
        numbers = plain_numbers(cells)
        return numbers is not None and not (np.isnan(numbers).all() or starts_with(cells, "0", DIGITS).any())

    return {place for place in candidates if is_numeric(grid[place])} if grid else set()


def _count_lines_and_zeros(body: np.ndarray, separator: str) -> tuple[int, int]:
    """The second is at least the number of cells that begin as `007` does."""
    lines, zeros = 1, int(body[:1].tobytes() == b"0" and body[1:2].tobytes().isdigit())
    ends_a_cell, may_open_one, is_in_a_word = np.zeros((3, 256), bool)
    ends_a_cell[[ord(separator), _NEWLINE]] = may_open_one[[ord(" "), ord('"')]] = True
    is_in_a_word[[byte for byte in range(128) if chr(byte).isalnum()]] = True
    for start in range(0, len(body), _SCAN_BYTES):
        part = body[start : start + _SCAN_BYTES + 2]
        lines += int(np.count_nonzero(part[:_SCAN_BYTES] == _NEWLINE))
        before = part[:-2]
        is_likely = (part[1:-1] == _ZERO) & (part[2:] - _ZERO < 10) & ((before < ord("-")) | (before == ord(separator)))
        places = start + np.flatnonzero(is_likely)
        is_opened = may_open_one[body[places]] & ~(is_in_a_word[body[places - 1]] & (places > 0))
        zeros += int(np.count_nonzero(ends_a_cell[body[places]] | is_opened))
    return lines, zeros
