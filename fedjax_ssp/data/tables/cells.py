"""Reads a column's cells as numbers or as categories."""

import graphlib
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_ssp.data.dataset import MAX_NAME_LENGTH
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.text_arrays import TEXT, as_arrow, has_leading_zero
from fedjax_ssp.data.tables.numbers import may_hold_numbers, share_of_numbers
from fedjax_ssp.data.tables.schema.column import MAX_DECLARED_CATEGORIES, codes_in, refuse_two_kinds
from fedjax_ssp.data.tables.spelling import MISSING, MISSING_IN_TEXT, case_errors, category_names, tidied
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import number_or_nan

BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
NUMBER_RULE = "must be a finite number or empty"
_ADVICE = (
    ". If that means a missing value, put it in data.missing. If the column holds categories, put it in "
    "data.categories; if it is no feature, in data.ignore_columns."
)
_FEW = 20  # so many different values may be categories
LARGEST = float(np.finfo(np.float32).max)
_MISSING = -1
_TEXT = -2


class ColumnValues(NamedTuple):
    """A column's values in all the tables. Text with more values than categories may have gets no `values`."""

    values: np.ndarray | None  # of all the tables: numbers, or places in `categories`; NaN for a missing value
    categories: list[str] | None = None
    spellings: list[str] | None = None  # of each category, as typed
    unit: str = ""
    levels: list[str] | None = None  # where their order is declared; spelt as `categories` are

    @property
    def numbers(self) -> np.ndarray | None:
        """The values, if the column is numeric."""
        return self.values if self.categories is None else None


class NumericCells(NamedTuple):
    values: np.ndarray
    is_number: np.ndarray  # and not a word such as yes
    is_text: np.ndarray  # neither a number nor a missing value
    units: dict[str, int]


def read_column(tables: Sequence[Table], name: str, missing: Sequence[str]) -> ColumnValues:
    """Read a column as numbers or as categories, whichever its cells show it to be."""
    if any(name in table.levels for table in tables) or _holds_codes(tables, name):
        return read_categories(tables, name, missing)
    if all(_is_long_text(table, name) for table in tables):
        return ColumnValues(None)
    if not missing and all(_has_no_numbers(table, name) for table in tables):
        return read_categories(tables, name, missing)
    found = [numeric_cells(table, name, missing) for table in tables]
    has_text = any(part.is_text.any() for part in found)
    units = {unit for part in found for unit in part.units}
    if len(units) > 1 and not _are_amounts(found):
        found = [_units_as_text(table, name, part) for table, part in zip(tables, found, strict=True)]
        has_text = True
    if has_text:
        _refuse_stray_text(tables, name, found)
        return read_categories(tables, name, missing)
    return ColumnValues(joined([part.values for part in found]), unit=in_shared_unit(tables, name, found))


def read_numbers(tables: Sequence[Table], name: str, missing: Sequence[str]) -> ColumnValues:
    """Read a column that must be numeric."""
    found = [numeric_cells(table, name, missing) for table in tables]
    for table, part in zip(tables, found, strict=True):
        table.require(~part.is_text, name, NUMBER_RULE)
    return ColumnValues(joined([part.values for part in found]), unit=in_shared_unit(tables, name, found))


def read_categories(
    tables: Sequence[Table], name: str, missing: Sequence[str], corrects_case: bool = True
) -> ColumnValues:
    """Read a column as categories. If it `corrects_case`, a rare `yES` among `yes` is taken for a typing error."""
    if any(_has_too_many(table, name) for table in tables):
        return ColumnValues(None)
    by_table = [typed_categories(table, name, missing, corrects_case) for table in tables]
    levels = declared_levels(tables, name, missing)
    named = category_names([levels, *(spellings for spellings, _ in by_table)])
    typed = dict(sorted({(named[spelling], spelling) for spellings, _ in by_table for spelling in spellings}))
    categories = list(typed)
    values = [codes_in(categories, [named[spelling] for spelling in spellings], codes) for spellings, codes in by_table]
    values = [
        codes.astype(np.float32).take(table.distinct(name)[0]) for table, codes in zip(tables, values, strict=True)
    ]
    in_order = list(dict.fromkeys([*(named[level] for level in levels), *categories])) if levels else None
    return ColumnValues(joined(values), categories, list(typed.values()), levels=in_order)


def declared_levels(tables: Sequence[Table], name: str, missing: Sequence[str]) -> list[str]:
    """Return the levels that the tables declare for a column, in an order that agrees with each table's."""
    orders = {}
    for table in tables:
        if name in table.levels:
            names = pd.Series(table.levels[name].names, dtype=TEXT).str.strip()
            is_blank = names.str.lower().isin(MISSING_IN_TEXT).to_numpy(bool) | is_missing(names, missing)
            levels = [tidied(level[:MAX_NAME_LENGTH]) for level in names[~is_blank].tolist()]
            orders[str(table.path)] = list(dict.fromkeys(levels))
    sorter = graphlib.TopologicalSorter[str]()
    for levels in orders.values():
        for place, level in enumerate(levels):
            sorter.add(level, *levels[max(0, place - 1) : place])
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        paths = ", ".join(orders)
        line = config_line("data.levels", {name: max(orders.values(), key=len)})
        raise InputError(f"{paths}: declare the levels of {name} in different orders. Choose one, as {line}") from None


def texts_in(table: Table, name: str) -> list[str]:
    table.require_cells(name)
    return table.cells[name].str.strip().str.normalize("NFC").tolist()


def is_missing(cells: pd.Series, missing: Sequence[str]) -> np.ndarray:
    """Return whether each cell is one of the codes in `data.missing`, compared as text."""
    if not missing:
        return np.zeros(len(cells), bool)
    words = cells.str.lower().str.replace(r"^(-?[0-9]+)[.,]0*$", r"\1", regex=True)
    return words.isin(pd.Series([*map(tidied, missing)], dtype=TEXT).str.lower()).to_numpy(bool)


def in_one_unit(table: Table, name: str, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's numbers, with NaN for a missing value, and which cells hold a number. Refuse mixed units."""
    in_shared_unit([table], name, [found := numeric_cells(table, name, missing)])
    return found.values, found.is_number


def numeric_cells(table: Table, name: str, missing: Sequence[str]) -> NumericCells:
    """Return each cell's number, with 1 for yes and 0 for no, and which cells hold other text."""
    values, units, is_plain = table.parse_numbers(name)
    is_number = np.isfinite(values)
    is_text = np.zeros(len(values), bool)
    if not is_plain:
        places, cells = table.distinct(name)
        kinds = _kinds_of_word(cells, missing)[places]
        is_text = ~is_number & (kinds == _TEXT)
        values = np.where(kinds >= 0, kinds, values) if kinds.max() >= 0 else values
    if missing:
        values = np.where(np.isin(values, [*map(number_or_nan, missing)]), np.nan, values)
        units = {unit: row for unit, row in units.items() if unit or len(units) == 1 or not np.isnan(values[row])}
    is_huge = (values > LARGEST) | (values < -LARGEST)
    return NumericCells(values, is_number & ~is_huge, is_text | is_huge, units)


def words_for_no_and_yes(table: Table, name: str, values: np.ndarray) -> list[str] | None:
    """Return the words that were read as 0 and 1, in the style of the commonest, so that a rare one says nothing."""
    if name not in table.cells or not ((values == 0) | (values == 1) | np.isnan(values)).all():
        return None
    places, cells = table.distinct(name)
    for word in cells.iloc[np.argsort(-np.bincount(places, minlength=len(cells)), kind="stable")]:
        if word.lower() in BOOLEANS:
            style = str.upper if word.isupper() else str.lower if word.islower() else str.capitalize
            return [*map(style, ("no", "yes") if word.lower() in ("no", "yes") else ("false", "true"))]
    return None


def _kinds_of_word(cells: pd.Series, missing: Sequence[str]) -> np.ndarray:
    """Return for each cell the number of a word such as yes, or else `_MISSING` or `_TEXT`."""
    known = dict.fromkeys(MISSING, _MISSING) | BOOLEANS
    places = pc.index_in(pc.utf8_lower(as_arrow(cells)), pa.array(list(known), pa.large_string())).fill_null(-1)
    return np.where(
        is_missing(cells, missing), _MISSING, np.array([*known.values(), _TEXT], np.int8)[places.to_numpy()]
    )


def _has_too_many(table: Table, name: str) -> bool:
    return len(table.distinct(name)[1]) > MAX_DECLARED_CATEGORIES


def _is_long_text(table: Table, name: str) -> bool:
    is_long = len(table.cells) > MAX_DECLARED_CATEGORIES and table.plain_numbers(name) is None
    return is_long and share_of_numbers(table.bytes_in(name)) == 0 and _has_too_many(table, name)


def _has_no_numbers(table: Table, name: str) -> bool:
    """Return whether a column is plain words, which need no closer look."""
    if table.plain_numbers(name) is not None or share_of_numbers(table.bytes_in(name)):
        return False
    cells = table.distinct(name)[1]
    return not may_hold_numbers(as_arrow(cells)) and bool((_kinds_of_word(cells, ()) == _TEXT).any())


def joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _holds_codes(tables: Sequence[Table], name: str) -> bool:
    """Return whether a column has numbers with leading zeros, which are codes. Refuse a few among real numbers."""
    marks = [has_leading_zero(table.bytes_in(name)) for table in tables]
    if not (rows := sum(map(np.count_nonzero, marks))):
        return False
    cells = pd.concat([table.distinct(name)[1] for table in tables])
    lengths = cells[cells.str.fullmatch(r"[\d.,]+")].str.len()
    if 100 * rows < sum(map(len, marks)) and len(lengths) > max(_FEW, 0.9 * len(cells)) and lengths.nunique() > 1:
        for table, is_code in zip(tables, marks, strict=True):
            advice = ". Delete the zero or, if the column holds codes, put it in data.categories."
            table.require(~is_code, name, "must have no leading zero, as its other numbers have none", advice)
    return True


def _are_amounts(found: Sequence[NumericCells]) -> bool:
    """Return whether these are numbers in several units, and not categories such as `2a` or codes such as `1402XK`."""
    values = np.concatenate([part.values[part.is_number] for part in found])
    is_mostly_numbers = len(values) > sum(part.is_text.sum() for part in found)
    differ_by_file = all(len(part.units) <= 1 for part in found)
    has_few_units = len({unit for part in found for unit in part.units}) <= 5
    return differ_by_file or (is_mostly_numbers and has_few_units and len(np.unique(values)) > _FEW)


def _units_as_text(table: Table, name: str, found: NumericCells) -> NumericCells:
    places, cells = table.distinct(name)
    has_unit = found.is_number & ~cells.str.fullmatch(r"[-+.,\d ]+([eE][-+]?\d+)?").to_numpy(bool)[places]
    return found._replace(is_number=found.is_number & ~has_unit, is_text=found.is_text | has_unit)


def in_shared_unit(tables: Sequence[Table], name: str, found: Sequence[NumericCells]) -> str:
    """Return the unit of all the numbers, and refuse a second one."""
    places = [(unit, table, row) for table, part in zip(tables, found, strict=True) for unit, row in part.units.items()]
    usual, first_table, first_row = places[0] if places else ("", tables[0], 0)
    for unit, table, row in places:
        if unit == usual:
            continue
        other = f"{first_table.cell(first_row, name)[:80]!r} in {first_table.path}, {first_table.place(first_row)}"
        table.refuse(row, name, f"must have one unit throughout, that of {other}", _ADVICE)
    return usual


def _refuse_stray_text(tables: Sequence[Table], name: str, found: Sequence[NumericCells]) -> None:
    """Refuse rare text among numbers as a data-entry error. Text such as `5 or more` in many rows is a category."""
    pure = [
        (table, part) for table, part in zip(tables, found, strict=True) if part.is_number.any() != part.is_text.any()
    ]
    refuse_two_kinds(name, {str(table.path): bool(part.is_text.any()) for table, part in pure})
    count = sum(part.is_number.sum() for part in found)
    texts = sum(part.is_text.sum() for part in found)
    different = len(np.unique(np.concatenate([part.values[part.is_number] for part in found])))
    if count < texts and different < _FEW:
        return
    repeats = pd.concat(
        [table.cells[name][part.is_text] for table, part in zip(tables, found, strict=True) if part.is_text.any()]
    ).value_counts()
    if count < texts and different < len(repeats):
        return  # codes, of which some are all digits
    if count > 9 * texts or repeats.min() == 1 or different >= _FEW:
        for table, part in zip(tables, found, strict=True):
            table.require(~part.is_text, name, NUMBER_RULE, _ADVICE)


def typed_categories(
    table: Table, name: str, missing: Sequence[str], corrects_case: bool
) -> tuple[list[str], np.ndarray]:
    """Return the spellings, perhaps with repeats, and each distinct cell's index among them, or NaN if missing."""
    places, cells = table.distinct(name)
    typed = cells.tolist()
    is_given = np.array([cell.lower() not in MISSING_IN_TEXT for cell in typed], bool) & ~is_missing(cells, missing)
    spellings = [tidied(cell[:MAX_NAME_LENGTH]) for cell in itertools.compress(typed, is_given)]
    if corrects_case:
        rows: Counter[str] = Counter()
        for spelling, count in zip(spellings, np.bincount(places)[is_given].tolist(), strict=True):
            rows[spelling] += count
        declared = {tidied(level) for level in table.levels[name].names} if name in table.levels else set()
        corrections = {wrong: meant for wrong, meant in case_errors(rows).items() if not {wrong, meant} <= declared}
        spellings = [corrections.get(spelling, spelling) for spelling in spellings]
    return spellings, np.where(is_given, np.cumsum(is_given) - 1, np.nan)
