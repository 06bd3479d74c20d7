"""Reads a CSV file with Arrow's parser, and accounts for every one of its lines.

Every cell is read as text. Arrow sets aside the ragged rows, which have more or fewer cells than the header. They are
put back in their places, so that a later message can name the line of any row.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedjax_ssp.data.tables.formats.header import SPACES, Header, find_header, is_number_or_empty
from fedjax_ssp.data.tables.formats.table import TITLE_LINES, Table, Wanted, refuse_repeated, tidy_table
from fedjax_ssp.data.tables.formats.text_arrays import TEXT, holds, is_indented
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import read_utf8

_BLOCK_BYTES = 2**22  # that a thread parses at once; no row may be much longer
_BLOCK_BYTES_PER_COLUMN = 2**13
_SCAN_BYTES = 2**18
_FIRST_LINES = 10
_NEWLINE = ord("\n")
_AFTER_A_QUOTE = '[^"]*(?:""[^"]*)*(?P<closing>"?)'  # the rest of a quoted cell
_TOO_MANY_CELLS = "more cells than the header has columns"


class _ParsedRows(NamedTuple):
    cells: pa.Table  # with the header's columns, and perhaps one more
    starts: np.ndarray  # each row's first line, counted from 0 below the header
    widths: np.ndarray  # the number of cells with which each row was written


def read_delimited(path: Path, wanted: Wanted) -> Table:
    """Read a text file whose cells are separated by commas, semicolons, tabs, bars or spaces."""
    text = read_utf8(path)
    top = [line[0] for line in itertools.islice(re.finditer(b".*\n|.+", text.data), TITLE_LINES)]
    header = find_header(path, [line.decode() for line in top], wanted)
    refuse_repeated(header.names, f"{path}, line {header.lines}")
    if text.min() == 0:
        line = np.count_nonzero(text[: text.argmin()] == _NEWLINE) + 1
        raise InputError(f"{path}, line {line}: holds a NUL character. Save the file as UTF-8 text.")

    body = _without_padding(text[sum(map(len, top[: header.lines])) :], header.separator)
    while len(body) and body[-1] == _NEWLINE:
        body = body[:-1]
    if not len(body):
        raise InputError(f"{path}: no rows below the header")

    rows = _read_rows(path, body, header)
    columns = {place: pd.array(_without_indent(column), TEXT) for place, column in enumerate(rows.cells.columns)}
    cells = pd.DataFrame(columns, index=header.lines + 1 + rows.starts, copy=False)
    if len(header.names) in cells:  # some programs end each row with a separator
        is_filled = cells.pop(len(header.names)).str.strip() != ""
        if is_filled.any():
            raise InputError(f"{path}, line {is_filled.idxmax()}: {_TOO_MANY_CELLS}")
    return tidy_table(path, cells, header.written, wanted, header.separator, rows.widths)


def _read_rows(path: Path, body: np.ndarray, header: Header) -> _ParsedRows:
    line_starts = _line_starts(body)
    width = _usual_width(body, line_starts, header)
    try:
        cells, ragged = _parse(body, header.separator, width)
    except pa.ArrowInvalid as error:
        _refuse_open_quote(path, body, header)
        raise InputError(f"{path}: a row is longer than the limit of {_BLOCK_BYTES // 2**20} MiB") from error

    is_one_row_a_line = len(cells) == len(line_starts)
    if is_one_row_a_line and not any(_open_quotes(body[line_starts[-1] :], header.separator)):
        rows = _ParsedRows(cells, np.arange(len(cells)), np.full(len(cells), width))
    else:
        _refuse_open_quote(path, body, header)
        rows = _with_ragged_rows(path, body, header, cells, ragged)
    rows.widths[body[line_starts[rows.starts]] == _NEWLINE] = 1  # Arrow gives an empty line a whole row of cells
    return rows


def _usual_width(body: np.ndarray, line_starts: np.ndarray, header: Header) -> int:
    """Return the header's width, or one more if the first rows end in a separator. It only makes few rows ragged."""
    lines = body[: line_starts[:_FIRST_LINES][-1]].tobytes().decode().splitlines()
    width = len(header.names)
    has_more = lines and all(
        line.endswith(header.separator) and line.count(header.separator) >= width for line in lines
    )
    return width + 1 if has_more else width


def _parse(text: np.ndarray | bytes, separator: str, width: int) -> tuple[pa.Table, dict[str, int]]:
    """Return the cells of the rows that have `width` cells, and the text of each other row with its own width."""
    ragged = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.text] = row.actual_columns
        return "skip"

    types = {str(place): pa.large_string() for place in range(width)}
    block = max(_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * width)
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(text)),
        pyarrow.csv.ReadOptions(column_names=list(types), block_size=block, use_threads=len(text) > block),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
    )
    return cells, ragged


def _with_ragged_rows(
    path: Path, body: np.ndarray, header: Header, regular: pa.Table, ragged: Mapping[str, int]
) -> _ParsedRows:
    """Return all the rows in the file's order. A short row is filled with empty cells, and a long one is refused."""
    width = len(header.names)
    texts = sorted(ragged, key=ragged.__getitem__)
    lines = body.tobytes().decode().removeprefix("\ufeff").split("\n")
    order, starts = _in_file_order(path, lines, _line_spans(regular), texts)
    widths = np.array([regular.num_columns] * len(regular) + [ragged[text] for text in texts])[order]
    line_numbers = header.lines + 1 + starts
    if (too_long := widths > width + 1).any():
        raise InputError(f"{path}, line {line_numbers[too_long.argmax()]}: {_TOO_MANY_CELLS}")

    parts = [regular]
    for ragged_width, group in itertools.groupby(texts, ragged.__getitem__):
        parts.append(_parse("\n".join([*group, ""]).encode(), header.separator, ragged_width)[0])
    joined = pa.concat_tables(parts, promote_options="default").take(order)
    cells = pa.table([column.fill_null("") for column in joined.columns], joined.column_names)

    if (spans := np.diff(starts, append=len(lines))).max() > 1:
        frame = cells.select(range(width)).to_pandas(types_mapper=lambda _: TEXT)
        if (row := _first_swallowing_row(frame, lines, starts, spans, header.separator)) is not None:
            raise InputError(
                f"{path}, line {line_numbers[row]}: a quote opens a cell that swallows the rows below it. "
                'Delete the quote, or put the whole cell in quotes and write the one inside as "".'
            )
    return _ParsedRows(cells, starts, widths)


def _in_file_order(path: Path, lines: list[str], spans: list[int], ragged: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return for each row of the file its place among the regular rows and then the ragged ones, and its first line.

    `spans` has the number of lines of each regular row. Arrow's threads do not number the ragged rows, so those are
    recognised by their text.
    """
    by_first_line = defaultdict(list)
    for place, text in enumerate(ragged, len(spans)):
        by_first_line[text.partition("\n")[0]].append((place, text.split("\n")))
    order, starts = [], []
    line = regular = 0
    while line < len(lines):
        for place, row_lines in by_first_line.get(lines[line], ()):
            if lines[line : line + len(row_lines)] == row_lines:
                order.append(place)
                span = len(row_lines)
                break
        else:
            if regular == len(spans):
                break
            order.append(regular)
            span = spans[regular]
            regular += 1
        starts.append(line)
        line += span
    if line != len(lines) or regular != len(spans):
        raise InputError(f"{path}: {len(lines):,} lines below the header, but its rows fill {line:,}")
    return np.array(order), np.array(starts)


def _line_spans(cells: pa.Table) -> list[int]:
    """Return the number of lines that each row fills."""
    spans = np.ones(len(cells), int)
    for column in cells.columns:
        if holds(column, "\n"):
            spans += pc.count_substring(column, "\n").to_numpy()
    return spans.tolist()


def _quoted_cell(separator: str) -> bytes:
    """Return a pattern for a cell that starts with a quote. Group 1 is the cell, without its padding."""
    return rf'(?<![^{re.escape(separator)}\n]) *("{_AFTER_A_QUOTE})'.encode()


def _without_padding(body: np.ndarray, separator: str) -> np.ndarray:
    """Remove the spaces that Arrow would misread: those before an opening quote, and runs that are one separator."""
    if separator == SPACES:
        pattern = _quoted_cell(separator) + rb"| +(?![^\n])|(?<![^ \n]) +"
        return np.frombuffer(re.sub(pattern, rb"\1", body.tobytes().replace(b"\t", b" ")), np.uint8)
    pieces = (body[at : at + _SCAN_BYTES + 1] for at in range(0, len(body), _SCAN_BYTES))
    if any(_may_pad_a_quote(piece, separator) for piece in pieces):
        return np.frombuffer(re.sub(_quoted_cell(separator), rb"\1", body.tobytes()), np.uint8)
    return body


def _may_pad_a_quote(text: np.ndarray, separator: str) -> bool:
    """Return whether only spaces lie between some quote and a cell's start. A quoted cell may also end in spaces."""
    spaces = np.flatnonzero((text[:-1] == ord(" ")) & (text[1:] == ord('"')))
    if not len(spaces):
        return False
    others = np.flatnonzero(text != ord(" "))
    before = np.searchsorted(others, spaces) - 1
    return bool(before[0] < 0 or np.isin(text[others[before]], [ord(separator), _NEWLINE]).any())


def _without_indent(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.ascii_ltrim(column, " ") if is_indented(column) else column


def _line_starts(text: np.ndarray) -> np.ndarray:
    pieces = range(0, len(text), _SCAN_BYTES)
    return np.concatenate([[0], *(at + 1 + np.flatnonzero(text[at : at + _SCAN_BYTES] == _NEWLINE) for at in pieces)])


def _open_quotes(text: np.ndarray, separator: str) -> Iterator[re.Match[bytes]]:
    """Yield the cells, in text without padding, whose quote is never closed."""
    # A pattern that starts with a plain character is found far sooner than one that first looks behind.
    pattern = rf'"(?<![^{re.escape(separator)}\n]"){_AFTER_A_QUOTE}'.encode()
    return (cell for cell in re.finditer(pattern, text.data) if not cell["closing"])


def _refuse_open_quote(path: Path, body: np.ndarray, header: Header) -> None:
    """Refuse a quote that is never closed. Arrow would take the rest of the file for one cell."""
    for cell in _open_quotes(body, header.separator):
        line = header.lines + 1 + np.count_nonzero(body[: cell.start()] == _NEWLINE)
        raise InputError(f"{path}, line {line}: a quote is never closed")


def _first_swallowing_row(
    cells: pd.DataFrame, lines: list[str], starts: np.ndarray, spans: np.ndarray, separator: str
) -> int | None:
    """Return the first row of which two lines each look like a whole row, as when stray quotes have joined them."""
    separators = len(cells.columns) - 1
    lines_like_rows = {
        row: [line for line in lines[starts[row] : starts[row] + spans[row]] if line.count(separator) == separators]
        for row in np.flatnonzero(spans > 1).tolist()
    }
    if not (suspects := {row: found for row, found in lines_like_rows.items() if len(found) > 1}):
        return None

    numeric = []
    repeated_values = {}
    for place, (_, column) in enumerate(cells.items()):
        given = column[~column.str.contains("\n")].str.strip()
        given = given[given != ""]
        if len(given) and given[:1000].map(is_number_or_empty).mean() > 0.9:
            numeric.append(place)
        if 0 < 2 * len(distinct := given.unique()) <= len(given):
            repeated_values[place] = set(distinct.tolist())

    def is_row(line: str) -> bool:
        parts = [part.strip().strip('"') for part in line.split(separator)]
        if numeric:
            fitting = [parts[place] for place in numeric if is_number_or_empty(parts[place])]
            return 2 * len(fitting) >= len(numeric) and any(fitting)
        return not repeated_values or any(parts[place] in values for place, values in repeated_values.items())

    return next((row for row, found in suspects.items() if sum(map(is_row, found)) > 1), None)
