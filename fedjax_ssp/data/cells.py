"""Reads a column's cells as numbers or as categories."""

import logging
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.columns import (
    MAX_DECLARED_CATEGORIES,
    UNSEEN,
    Column,
    codes_in,
    reason_to_leave_out,
    refuse_two_kinds,
)
from fedjax_ssp.data.labels import GAPS, meaning, warn_of_merged
from fedjax_ssp.errors import InputError
from fedjax_ssp.tables import Table
from fedjax_ssp.tables.table import MAX_NAME_LENGTH

_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# Among categories, these may well be an answer.
_GAPS_IN_TEXT = GAPS - {"none", "-", "."}
_ADVICE = ". If it holds categories, put it in data.categories; if it is no feature, in data.ignore_columns."
_log = logging.getLogger(__name__)


class Read(NamedTuple):
    values: list[np.ndarray]  # for each table: numbers, or places in `categories`; NaN for a gap
    categories: list[str] | None = None
    left_out: str | None = None  # why


def read_column(tables: Sequence[Table], name: str, declared: bool, kinds_must_agree: bool) -> Read:
    for table in tables:
        table.require_cells(name)
    if not declared:
        values, is_text = zip(*(_numbers(table, name) for table in tables), strict=True)
        if not any(marks.any() for marks in is_text):
            return Read(list(values))
        _refuse_stray_text(tables, name, values, is_text, kinds_must_agree)
    own = [_categories(table, name) for table in tables]
    categories = sorted({one for known, _ in own for one in known})
    if declared and len(categories) > MAX_DECLARED_CATEGORIES:
        raise InputError(f"data.categories: {name} has more values than the limit of {MAX_DECLARED_CATEGORIES:,}")
    given = sum(int(np.isfinite(codes).sum()) for _, codes in own)
    if not declared and (reason := reason_to_leave_out(len(categories), given)):
        return Read([], left_out=reason)
    return Read([codes_in(categories, *one) for one in own], categories)


def raw_rows(table: Table, columns: Sequence[Column]) -> np.ndarray:
    """New rows, read as the training rows were."""

    def values(column: Column) -> np.ndarray:
        table.require_cells(column.name)
        if column.categories is None:
            numbers, is_text = _numbers(table, column.name)
            table.require(~is_text, column.name, "must be a finite number or empty")
            return numbers
        codes = codes_in(column.categories, *_categories(table, column.name))
        if (unseen := codes == UNSEEN).any():
            first = table.cells[column.name].iloc[unseen.argmax()][:80]
            said = "%s: in %d rows, %s is a category that training did not see, such as %r. It counts as none of them."
            _log.warning(said, table.path, unseen.sum(), column.name, first)
        return codes

    return np.stack([values(column) for column in columns], axis=1)


def texts_in(table: Table, name: str) -> list[str]:
    table.require_cells(name)
    return table.cells[name].str.strip().str.normalize("NFC").tolist()


def _numbers(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers, and which cells are neither a number nor a gap."""
    values = table.parse_numbers(name)
    is_text = np.isnan(values)
    places, words = table.cells[name][is_text].str.strip().str.lower().factorize()
    values[is_text] = np.array([_BOOLEANS.get(word, np.nan) for word in words.tolist()])[places]
    is_text[is_text] = ~words.isin([*GAPS, *_BOOLEANS])[places]
    return values, is_text | (np.abs(values) > np.finfo(np.float32).max)


def _refuse_stray_text(
    tables: Sequence[Table], name: str, values: Sequence[np.ndarray], is_text: Sequence[np.ndarray], each_file: bool
) -> None:
    """Among numbers, text that is rare is a slip, and text such as `5 or more` in many rows is a category."""
    numbers = [np.isfinite(table.parse_numbers(name)) & ~marks for table, marks in zip(tables, is_text, strict=True)]
    if each_file:
        pure = zip(tables, numbers, is_text, strict=True)
        refuse_two_kinds(
            name, {str(one.path): bool(text.any()) for one, plain, text in pure if plain.any() != text.any()}
        )
    count, texts = sum(marks.sum() for marks in numbers), sum(marks.sum() for marks in is_text)
    different = len(np.unique(np.concatenate(values)))
    if count < texts and different <= 20:
        return
    words = np.concatenate(
        [one.cells[name][marks].to_numpy(object) for one, marks in zip(tables, is_text, strict=True)]
    )
    repeats = np.unique(words, return_counts=True)[1]
    if count < texts and different < len(repeats):
        return  # codes, of which some are all digits
    if count > 9 * texts or repeats.min() == 1 or different > 20:
        for table, marks in zip(tables, is_text, strict=True):
            table.require(~marks, name, "must be a finite number or empty", _ADVICE)


def _categories(table: Table, name: str) -> tuple[list[str], np.ndarray]:
    """Return the categories, of which some may be there twice, and each row's place among them."""
    places, cells = table.distinct(name)
    words = cells.str.slice(0, MAX_NAME_LENGTH).str.replace(r"\s+", " ", regex=True).str.lower()
    is_given = ~words.isin(_GAPS_IN_TEXT).to_numpy(bool)
    codes = np.where(is_given, np.cumsum(is_given) - 1, np.nan)
    given = words[is_given].tolist()
    categories = [_one_spelling(word) for word in given]
    warn_of_merged(zip(categories, given, strict=True), f"{table.path}: in the column {name}")
    return categories, codes[places]


def category_name(text: str) -> str:
    """As a cell with this text is read."""
    return _one_spelling(" ".join(unicodedata.normalize("NFC", text)[:MAX_NAME_LENGTH].split()).lower())


def _one_spelling(word: str) -> str:
    """One site writes `3.0` where another writes `3`."""
    number = meaning(word) if word[0] in "0123456789+-." and len(word) < 25 and "e" not in word else word
    return format(number.normalize(), "f") if isinstance(number, Decimal) else word
