"""Reads a table's cells as formats 1 and 2 did: each by itself, with no units and no codes for missing values."""

import unicodedata
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

from fedjax_ssp.data.dataset import MAX_NAME_LENGTH
from fedjax_ssp.data.tables.cells import BOOLEANS, ColumnValues
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.new_rows import warn_of_unseen
from fedjax_ssp.data.tables.numbers import plain_numbers
from fedjax_ssp.data.tables.schema.column import Column, codes_in, is_free_text
from fedjax_ssp.data.tables.spelling import MISSING, MISSING_IN_TEXT
from fedjax_ssp.inputs.text import number_or_nan

_SPACE = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"


def read_column(tables: Sequence[Table], name: str, is_declared: bool) -> ColumnValues:
    values, is_text = zip(*(_numbers(table, name) for table in tables), strict=True)
    if not is_declared and not any(marks.any() for marks in is_text):
        return ColumnValues(np.concatenate(values))
    by_table = [_categories(table, name) for table in tables]
    categories = sorted({level for known, _ in by_table for level in known})
    codes = np.concatenate([codes_in(categories, known, places) for known, places in by_table])
    given = int(np.isfinite(codes).sum())
    if not is_declared and (is_free_text(len(categories), given) or len(categories) == given >= 10):
        return ColumnValues(None)
    return ColumnValues(codes, categories, categories)


def raw_rows(table: Table, columns: Sequence[Column]) -> np.ndarray:
    def values(column: Column) -> np.ndarray:
        table.require_cells(column.name)
        if column.categories is None:
            numbers, is_text = _numbers(table, column.name)
            table.require(~is_text, column.name, "must be a finite number or empty")
            return numbers
        codes = codes_in(column.categories, *_categories(table, column.name))
        warn_of_unseen(table, column.name, codes)
        return codes

    return np.stack([values(column) for column in columns], axis=1)


def parse_numbers(table: Table, name: str) -> np.ndarray:
    """Return the number in each cell, with either decimal mark, or NaN."""
    if (values := plain_numbers(table.bytes_in(name))) is not None:
        return values
    places, cells = table.distinct(name)
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    is_grouped = cells.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({_SPACE}\d{{3}})+([.,]\d+)?")
    cells = cells.mask(is_grouped, cells.str.replace(_SPACE, "", regex=True))
    if table.separator != ";" and not cells.str.fullmatch(r"[+-]?(\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+)").any():
        is_doubtful = cells.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").to_numpy(bool)
        table.require(~is_doubtful[places], name, "must not look as if it had a thousands separator")
    return np.array([number_or_nan(cell.replace(",", ".")) for cell in cells.tolist()])[places]


def _numbers(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    values = parse_numbers(table, name)
    words = table.cells[name].str.strip().str.lower()
    for word, number in BOOLEANS.items():
        values = np.where((words == word).to_numpy(bool), number, values)
    is_text = np.isnan(values) & ~words.isin(MISSING).to_numpy(bool)
    return values, is_text | (np.abs(values) > np.finfo(np.float32).max)


def _categories(table: Table, name: str) -> tuple[list[str], np.ndarray]:
    places, cells = table.distinct(name)
    words = [" ".join(unicodedata.normalize("NFC", cell)[:MAX_NAME_LENGTH].split()).lower() for cell in cells.tolist()]
    is_given = np.array([word not in MISSING_IN_TEXT for word in words])
    categories = [_one_spelling(word) for word in words if word not in MISSING_IN_TEXT]
    return categories, np.where(is_given, np.cumsum(is_given) - 1, np.nan)[places]


def _one_spelling(word: str) -> str:
    if word[0] not in "0123456789+-." or len(word) >= 25 or "e" in word:
        return word
    try:
        number = Decimal(word.replace(",", "."))
    except InvalidOperation:
        return word
    return format(number.normalize(), "f") if number.is_finite() else word
