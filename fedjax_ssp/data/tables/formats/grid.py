"""The quick reader of CSV files in which each line is one whole row. `delimited.py` reads all others."""

import codecs
import csv
import itertools
import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedjax_ssp.data.tables.formats.table import TEXT
from fedjax_ssp.data.tables.numbers import DIGITS, USUAL_GAPS, plain_numbers, starts_with
from fedjax_ssp.data.threads import in_threads

_BLOCK_BYTES, _BYTES_A_COLUMN, _SAMPLE_BYTES, _SCAN_BYTES = 2**22, 2**13, 2**16, 2**18
_NEWLINE, _ZERO = ord("\n"), ord("0")
_LINE_END = re.compile(b"\n")


def read_grid(
    body: np.ndarray, separator: str, columns: int, may_be_numbers: Collection[int] = ()
) -> pd.DataFrame | None:
    """Return the cells in these bytes, or None if the file is not regular.

    Of `may_be_numbers`, a column of bare numbers comes as float64, with NaN for a missing value. Its text would take
    longer than all the rest.
    """
    while len(body) and body[-1] == _NEWLINE:
        body = body[:-1]
    if not len(body):
        return None
    blocks = _blocks(body, max(_BLOCK_BYTES, _BYTES_A_COLUMN * columns))
    counts = in_threads(lambda block: _count_lines_and_zeros(block, separator), blocks, len(body) // columns)
    numeric = _numeric_at_the_top(body, separator, columns, may_be_numbers)
    grid = _joined(blocks, counts, separator, columns, numeric)
    if grid is None and numeric:
        grid = _joined(blocks, counts, separator, columns, [])
    if grid is None:
        return None
    pa.default_memory_pool().release_unused()  # the parser's
    kinds = [TEXT if column.type == pa.large_string() else pd.ArrowDtype(column.type) for column in grid]
    return pd.DataFrame(dict(enumerate(map(pd.array, grid, kinds))), copy=False)


def _blocks(body: np.ndarray, size: int) -> list[np.ndarray]:
    """Of whole lines, without the last one's end."""
    ends = [-1]
    while found := _LINE_END.search(body.data, ends[-1] + size):
        ends.append(found.start())
    return [body[before + 1 : end] for before, end in itertools.pairwise([*ends, len(body)])]


def _joined(
    blocks: Sequence[np.ndarray], counts: Sequence[tuple[int, int]], separator: str, columns: int, numeric: list[int]
) -> list[pa.ChunkedArray] | None:
    """Each block's numbers go straight to their place, so that they are never in memory twice."""
    starts = np.cumsum([0, *(lines for lines, _ in counts)])
    numbers = dict(zip(numeric, np.empty((len(numeric), starts[-1])), strict=True))

    def texts_of(at: int) -> dict[int, pa.ChunkedArray] | None:
        block, (lines, leading_zeros) = blocks[at], counts[at]
        if (grid := _parsed(block, separator, columns, numbers)) is None or len(grid[0]) != lines:
            return None
        texts = {place: column for place, column in enumerate(grid) if place not in numbers}
        in_texts = (starts_with(column, "0", DIGITS).sum() for column in texts.values())
        if numeric and leading_zeros and leading_zeros > sum(in_texts):
            return None
        for place, column in numbers.items():
            column[starts[at] : starts[at + 1]] = grid[place].to_numpy()
        return texts

    found = in_threads(texts_of, range(len(blocks)), sum(map(len, blocks)) // columns)
    if len(parts := [texts for texts in found if texts is not None]) < len(blocks):
        return None
    chunks = {place: [chunk for part in parts for chunk in part[place].chunks] for place in parts[0]}
    return [pa.chunked_array([numbers[place]] if place in numbers else chunks[place]) for place in range(columns)]


def _is_left_open(block: np.ndarray, separator: str) -> bool:
    end = block[-_SAMPLE_BYTES:].tobytes()
    line = (end if b"\n" in end else block.tobytes()).rpartition(b"\n")[2]
    try:
        next(csv.reader([line.decode(errors="replace")], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False


def _parsed(block: np.ndarray, separator: str, columns: int, numeric: Collection[int]) -> list[pa.ChunkedArray] | None:
    if block[:3].tobytes() == codecs.BOM_UTF8 or _is_left_open(block, separator):  # Arrow would let both pass
        return None
    types = {str(place): pa.float64() if place in numeric else pa.large_string() for place in range(columns)}
    try:
        grid = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(block)),
            pyarrow.csv.ReadOptions(column_names=list(types), block_size=min(len(block) + 1, 2**30), use_threads=False),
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


def _numeric_at_the_top(body: np.ndarray, separator: str, columns: int, candidates: Collection[int]) -> list[int]:
    top = body[: max(_SAMPLE_BYTES, 256 * columns)]
    top = top if len(top) == len(body) else top[: max(0, top.tobytes().rfind(b"\n"))]
    grid = _parsed(top, separator, columns, ()) if candidates else None

    def is_numeric(cells: pa.ChunkedArray) -> bool:
        numbers = plain_numbers(cells)
        return numbers is not None and not (np.isnan(numbers).all() or starts_with(cells, "0", DIGITS).any())

    return [place for place in candidates if is_numeric(grid[place])] if grid else []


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
