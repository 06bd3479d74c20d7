"""Reads a CSV file, and accounts for every one of its lines."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from fedjax_ssp.data.tables.formats.grid import read_grid
from fedjax_ssp.data.tables.formats.table import (
    TEXT,
    TITLE_LINES,
    Table,
    Wanted,
    refuse_repeated,
    refuse_too_wide,
    tidy_table,
)
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import number_or_nan, read_utf8

_SEPARATORS = (",", ";", "\t", "|")
_SPACES = r"\s+"  # between the cells of many files that have no header
_CELLS_AT_ONCE = 10**6


def read_delimited(path: Path, wanted: Wanted) -> Table:
    text = read_utf8(path)
    top = [line[0] for line in itertools.islice(re.finditer(b".*\n|.+", text.data), TITLE_LINES)]
    header_line, separator, names = _find_header(path, [line.decode() for line in top], wanted)
    refuse_repeated(names, f"{path}, line {header_line}")
    if text.min() == 0:
        line = np.count_nonzero(text[: text.argmin()] == ord("\n")) + 1
        raise InputError(f"{path}, line {line}: holds a NUL character. Save the file as UTF-8 text.")
    if not len(body := text[sum(map(len, top[:header_line])) :]):
        raise InputError(f"{path}: no rows below the header")

    numeric = [place for place, name in enumerate(names) if name and separator != ";" and wanted.may_be_numbers(name)]
    for may_be_numbers in (numeric, []) if separator != _SPACES else ():
        if (cells := read_grid(body, separator, len(names), may_be_numbers)) is None:
            break
        table = tidy_table(path, cells.set_axis(cells.index + header_line + 1), names, wanted, separator)
        # Beside decimal commas, `1.200` must be seen as written. So must a row that may be blank, or may say `NA`.
        if not (may_be_numbers and (table.decimal_marks or len(table.cells) < len(cells))):
            return table

    lines = body.tobytes().decode().removesuffix("\n").split("\n")
    separators = np.array([len(line.split()) - 1 if separator == _SPACES else line.count(separator) for line in lines])
    cells = _read_cells(path, body, header_line, separator, len(names))
    spans = 1 + _count_in_cells(cells, "\n") if len(cells) != len(separators) else np.ones(len(cells), int)
    if spans.sum() != len(separators):
        raise InputError(f"{path}: {len(separators):,} lines below the header, but its rows fill {spans.sum():,}")
    starts = np.cumsum(spans) - spans
    widths = 1 + np.add.reduceat(separators, starts) - _count_in_cells(cells, separator)
    cells.index = pd.Index(header_line + 1 + starts)
    if (spans > 1).any():
        _refuse_swallowed_rows(path, enumerate(lines, header_line + 1), cells.iloc[:, :-1], spans, separator)
    if (too_long := (widths > len(names) + 1) | (cells[len(names)].str.strip() != "").to_numpy(bool)).any():
        raise InputError(f"{path}, line {cells.index[too_long.argmax()]}: more cells than the header has columns")
    return tidy_table(path, cells, names, wanted, separator, widths)


def _find_header(path: Path, lines: list[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """Return how many lines come before the rows, the separator and the columns' names."""
    readings = []
    for number, line in enumerate(lines, 1):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            cells = _split(line, separator)
            refuse_too_wide(len(cells), f"{path}, line {number}")
            if cells and "\n" in cells[-1]:  # a quote is still open, as in a header's cell with a line break
                spanned, joined = _whole_row(lines[number - 1 :], separator)
                if names := wanted.header_in(joined):
                    return number + spanned - 1, separator, names
            if names := wanted.header_in(cells):
                return number, separator, names
            readings.append((number, separator, cells))
    first = next((number for number, line in enumerate(lines, 1) if line.strip()), 0)
    if first and wanted.headers:
        cells = _split(re.sub(_SPACES, " ", lines[first - 1].strip()), " ")
        if names := wanted.header_in(cells):
            return first, _SPACES, names
        readings.append((first, _SPACES, cells))
    # `6,5;1,8;0` has three cells either way, and the right reading has the most numbers.
    for number, separator, cells in sorted(readings, key=lambda reading: -sum(map(_is_number, reading[2]))):
        if number != first:
            continue
        whole = wanted.given_header(len(cells))
        shorter = wanted.given_header(len(cells) - 1) if cells[-1:] == [""] else None
        always_ends_empty = all(line.rstrip(" \r\n").endswith(separator) for line in lines if line.strip())
        if whole and shorter and whole[:-1] != shorter and always_ends_empty:
            raise InputError(
                f"{path}, line {number}: ends in an empty cell, so it may or may not have the column "
                f"{min(set(whole) - set(shorter))}. Put a header line above it."
            )
        if names := whole or shorter:
            return number - 1, separator, names
    raise wanted.not_found(path, [cells for _, _, cells in readings])


def _is_number(cell: str) -> bool:
    return not cell or bool(np.isfinite(number_or_nan(cell.replace(",", "."))))


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _whole_row(lines: list[str], separator: str) -> tuple[int, list[str]]:
    """Return how many lines the first row spans, and its cells. It has none if its quotes do not pair up."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return 0, []
    return reader.line_num, cells


def _count_in_cells(cells: pd.DataFrame, character: str) -> np.ndarray:
    total = np.zeros(len(cells), int)
    for place in cells:
        if character == _SPACES or cells[place].str.contains(character, regex=False).any():
            total += cells[place].str.count(_SPACES if character == _SPACES else re.escape(character)).to_numpy(int)
    return total


def _read_cells(path: Path, body: np.ndarray, header_line: int, separator: str, columns: int) -> pd.DataFrame:
    """With one column more than the header has, for the separator that some programs put at a row's end."""
    options = {"dtype": TEXT, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    layout = {"sep": separator, "header": None, "names": range(columns + 1), "index_col": False}
    with io.BytesIO(body.data) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.ParserWarning)  # of long rows, which the caller names
        try:
            with pd.read_csv(file, chunksize=max(1000, _CELLS_AT_ONCE // columns), **layout, **options) as parts:
                return pd.concat(parts).apply(lambda cells: cells.str.lstrip(" "))
        except pd.errors.ParserError as error:
            # pandas counts lines from 1, and rows from 0.
            at = re.search(r"(line|row) (\d+)", str(error))
            line = f", line {int(at[2]) + header_line + (at[1] == 'row')}" if at else ""
            cause = "a quote is never closed" if "EOF" in str(error) else "more cells than the header has columns"
            raise InputError(f"{path}{line}: {cause}") from error


def _refuse_swallowed_rows(
    path: Path, lines: Iterable[tuple[int, str]], cells: pd.DataFrame, spans: np.ndarray, separator: str
) -> None:
    """Text may span lines. But if two of those look like whole rows, a stray quote has joined them."""
    usual = {place: cells[place][~cells[place].str.contains("\n")].str.strip() for place in cells}
    given = {place: column[column != ""] for place, column in usual.items()}
    numeric = [place for place in cells if len(given[place]) and given[place][:1000].map(_is_number).mean() > 0.9]
    known = {place: set(given[place]) for place in cells if 0 < 2 * given[place].nunique() <= len(given[place])}

    def is_row(line: str) -> bool:
        parts = [part.strip().strip('"') for part in line.split(separator)]
        if len(parts) != len(cells.columns):
            return False
        if numeric:
            fitting = [parts[place] for place in numeric if _is_number(parts[place])]
            return 2 * len(fitting) >= len(numeric) and any(fitting)
        return not known or any(parts[place] in values for place, values in known.items())

    row_of = {
        line: first
        for first, span in zip(cells.index[spans > 1], spans[spans > 1], strict=True)
        for line in range(first, first + span)
    }
    seen = set()
    for first in (row_of[number] for number, line in lines if number in row_of and is_row(line)):
        if first in seen:
            raise InputError(
                f"{path}, line {first}: a quote opens a cell that swallows the rows below it. "
                'Delete the quote, or put the whole cell in quotes and write the one inside as "".'
            )
        seen.add(first)
