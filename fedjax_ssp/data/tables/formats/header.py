"""Finds a CSV file's header line and its separator, from the columns that the caller requires."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.tables.formats.table import Wanted, refuse_too_wide
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name, number_or_nan

_SEPARATORS = (",", ";", "\t", "|")
SPACES = " "  # any run of spaces and tabs, as between the cells of many files that have no header


class Header(NamedTuple):
    lines: int  # above the first row
    separator: str
    written: list[str]

    @property
    def names(self) -> list[str]:
        return [*map(column_name, self.written)]


class _Split(NamedTuple):
    """One way to cut a line into cells."""

    line: int
    separator: str
    cells: list[str]


def find_header(path: Path, lines: list[str], wanted: Wanted) -> Header:
    """Return the first of `lines` that names the required columns, or else the header that `wanted` gives."""
    splits = []
    for number, line in enumerate(lines, 1):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            cells = _split(line, separator)
            refuse_too_wide(len(cells), f"{path}, line {number}")
            if cells and "\n" in cells[-1]:  # a quote is still open, as in a header's cell with a line break
                spanned, joined = _whole_row(lines[number - 1 :], separator)
                if names := wanted.header_in(joined):
                    return Header(number + spanned - 1, separator, names)
            if names := wanted.header_in(cells):
                return Header(number, separator, names)
            splits.append(_Split(number, separator, cells))
    first = next((number for number, line in enumerate(lines, 1) if line.strip()), 0)
    if first and wanted.headers:
        cells = _split(SPACES.join(lines[first - 1].split()), SPACES)
        if names := wanted.header_in(cells):
            return Header(first, SPACES, names)
        splits.append(_Split(first, SPACES, cells))
    if header := _given_header(path, lines, [split for split in splits if split.line == first], wanted):
        return header
    raise wanted.not_found(path, [split.cells for split in splits])


def _given_header(path: Path, lines: list[str], first_row: list[_Split], wanted: Wanted) -> Header | None:
    """Return the header of `wanted` that is as wide as the first row, in one of the ways to split that row."""
    # `6,5;1,8;0` has three cells either way, and the right split has the most numbers.
    for number, separator, cells in sorted(first_row, key=lambda split: -sum(map(is_number_or_empty, split.cells))):
        whole = wanted.given_header(len(cells))
        shorter = wanted.given_header(len(cells) - 1) if cells[-1:] == [""] else None
        always_ends_empty = all(line.rstrip(" \r\n").endswith(separator) for line in lines if line.strip())
        if whole and shorter and whole[:-1] != shorter and always_ends_empty:
            raise InputError(
                f"{path}, line {number}: ends in an empty cell, so it may or may not have the column "
                f"{min(set(whole) - set(shorter))}. Put a header line above it."
            )
        if names := whole or shorter:
            return Header(number - 1, separator, names)
    return None


def is_number_or_empty(cell: str) -> bool:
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
