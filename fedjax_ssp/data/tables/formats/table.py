"""A table's cells as text, with the line of each row, and the ways to read a column as numbers or names."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_ssp.data.dataset import MAX_NAME_LENGTH
from fedjax_ssp.data.tables.formats.text_arrays import TEXT, as_arrow, end_differently, holds
from fedjax_ssp.data.tables.missing import MissingCodes, codes_for
from fedjax_ssp.data.tables.numbers import (
    amounts,
    may_hold_numbers,
    plain_numbers,
    share_of_numbers,
    shows_groups,
    shows_mark,
)
from fedjax_ssp.errors import InputError, MissingColumn, suggest
from fedjax_ssp.inputs.text import column_name

TITLE_LINES = 30  # at the top of a file, among which the header must be
MAX_COLUMNS = 100_000
_log = logging.getLogger(__name__)


class ParsedNumbers(NamedTuple):
    values: np.ndarray  # NaN for a cell that holds none
    units: dict[str, int]  # each currency or unit, with the first row that has it; the empty one is none
    is_plain: bool = False  # whether all the other cells are known to be missing values


class Levels(NamedTuple):
    """All the levels of a column, in their declared order."""

    names: list[str]
    is_ordered: bool = True  # False for a Categorical whose order does not rank its levels
    codes: list[float] | None = None  # behind value labels
    is_listed: bool = False  # in `data.levels`, and not by the file


class Coded(NamedTuple):
    """A column as a file of Stata, SPSS or SAS stores it."""

    cells: pd.Series  # the codes, as text
    labels: dict[str, str]  # by code, in the codes' order


@dataclass(frozen=True)
class Table:
    """Cells as they are written, indexed by their line in the file."""

    path: Path | str
    cells: pd.DataFrame
    separator: str = ""  # none in a workbook, a Parquet file or a data frame
    cut_short: Mapping[str, int] | None = None  # for a column, the first line that ends before it
    # The columns that say nothing of the file's decimal mark: those of text, and those that were stored as numbers.
    unmarked: frozenset[str] = frozenset()
    expects_commas: bool = False  # as the decimal mark, so that `1.234` needs some proof
    levels: Mapping[str, Levels] = field(default_factory=dict)
    coded: Mapping[str, Coded] = field(default_factory=dict)  # of the columns whose `cells` differ from what is stored
    computed: frozenset[str] = frozenset()  # derived columns, in which there is nothing to guess
    headers: Mapping[str, str] = field(default_factory=dict)  # each column's name as the file spells it
    _distinct: dict[str, tuple[np.ndarray, pd.Series]] = field(default_factory=dict, init=False, repr=False)
    _plain: dict[str, np.ndarray | None] = field(default_factory=dict, init=False, repr=False)
    _repeats: dict[str, bool] = field(default_factory=dict, init=False, repr=False)

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    @property
    def raw_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.computed]

    def bytes_in(self, column: str) -> pa.ChunkedArray:
        """Return a column as Arrow holds it, which spares a wide table much of pandas' overhead."""
        return self._arrays[column]

    @cached_property
    def _arrays(self) -> dict[str, pa.ChunkedArray]:
        return {str(name): as_arrow(cells) for name, cells in self.cells.items()}

    def take(self, rows: np.ndarray) -> "Table":
        coded = {name: column._replace(cells=column.cells[rows]) for name, column in self.coded.items()}
        return replace(self, cells=self.cells[rows], coded=coded)

    def missing_codes(self, missing: MissingCodes | None, column: str) -> list[str]:
        """Return the codes of `data.missing` for a column. A number that was computed is never a code."""
        return [] if column in self.computed else codes_for(missing, column)

    def cell(self, row: int, column: str) -> str:
        return self.bytes_in(column)[row].as_py().strip()

    def place(self, row: int) -> str:
        return f"{'line' if self.separator else 'row'} {self.cells.index[row]}"

    def located(self, row: int, message: str) -> str:
        """Return the message with the file and the row's line before it."""
        return f"{self.path}, {self.place(row)}: {message}"

    def error(self, row: int, message: str) -> InputError:
        return InputError(self.located(row, message))

    def violation(self, row: int, column: str, rule: str, advice: str = "") -> str:
        """Return the message for a cell that breaks a rule, such as "must be a number"."""
        cell = self.cell(row, column)
        return self.located(row, f"{column} {rule}, but is {repr(cell[:80]) if cell else 'empty'}{advice}")

    def require_cells(self, column: str) -> None:
        """Refuse a row that ends before this column, since it may have lost any of its cells."""
        if line := (self.cut_short or {}).get(column):
            raise InputError(f"{self.path}, line {line}: the row ends before the column {column}. Is it cut short?")

    def require(self, valid: np.ndarray, column: str, rule: str, advice: str = "") -> None:
        """Refuse the first row that is not `valid`."""
        if not valid.all():
            self.refuse(int(np.argmin(valid)), column, rule, advice)

    def refuse(self, row: int, column: str, rule: str, advice: str = "") -> NoReturn:
        raise InputError(self.violation(row, column, rule, advice))

    def text(self, column: str) -> np.ndarray:
        """Return a column of names, such as labels or ids. Refuse one that is empty or very long."""
        places, names = self.distinct(column)
        lengths = names.str.len().to_numpy(int)
        self.require((lengths > 0).take(places), column, "must be given")
        self.require((lengths <= MAX_NAME_LENGTH).take(places), column, f"may have {MAX_NAME_LENGTH:,} characters")
        return np.array(names.tolist(), str).take(places)

    def distinct(self, column: str) -> tuple[np.ndarray, pd.Series]:
        """Return each row's place among the column's different cells, and those cells, tidied."""
        if column not in self._distinct:
            coded = self.bytes_in(column).dictionary_encode().combine_chunks()
            cells = pc.utf8_trim_whitespace(coded.dictionary)
            if holds(pa.chunked_array([cells]), "'"):  # which `as_spreadsheet_text` puts before a would-be formula
                cells = pc.replace_substring_regex(cells, r"^'([=+@-])", r"\1")
            tidy = pd.Series(pd.array(cells, TEXT))
            is_ascii = pc.all(pc.string_is_ascii(cells)).as_py()
            self._distinct[column] = coded.indices.to_numpy(), tidy if is_ascii else tidy.str.normalize("NFC")
        return self._distinct[column]

    def has_repeats(self, column: str) -> bool:
        if column not in self._repeats:
            are_different = end_differently(self.bytes_in(column))
            self._repeats[column] = not are_different and len(self.distinct(column)[1]) < len(self.cells)
        return self._repeats[column]

    def numbers(self, column: str, empty: float | None = None) -> np.ndarray:
        """Return finite numbers. Empty cells and an absent column are `empty`, where that is given."""
        if column not in self.cells and empty is not None:
            return np.full(len(self.cells), empty)
        values, units, _ = self.parse_numbers(column)
        for unit, row in units.items():
            if unit:
                self.refuse(row, column, "must be a finite number, with no unit")
        if empty is None:
            self.require(np.isfinite(values), column, "must be a finite number")
            return values
        blank = (self.cells[column].str.strip() == "").to_numpy(bool) | (values == empty)
        self.require(np.isfinite(values) | blank, column, "must be a finite number or empty")
        return np.where(blank, empty, values)

    def plain_numbers(self, column: str) -> np.ndarray | None:
        """Return the values of a column that has only bare numbers and the usual missing values, or else None."""
        if column not in self._plain:
            marks = self._marks_for(column)
            mark = "," if marks == {","} else "."
            self._plain[column] = plain_numbers(self.bytes_in(column), mark) if len(marks) < 2 else None
        return self._plain[column]

    def _marks_for(self, column: str) -> set[str]:
        return set() if column in self.unmarked else self.decimal_marks

    def parse_numbers(self, column: str) -> ParsedNumbers:
        """Return the number in each cell as people type it, and refuse one that can be read in two ways."""
        if (values := self.plain_numbers(column)) is not None:
            return ParsedNumbers(
                values, {"": int(np.argmin(np.isnan(values)))} if np.isfinite(values).any() else {}, True
            )

        places, distinct = self.distinct(column)
        if not may_hold_numbers(cells := as_arrow(distinct)):
            return ParsedNumbers(np.full(len(places), np.nan), {})
        marks = {mark for mark in ".," if shows_mark(cells, mark)} or self._marks_for(column) or {"."}
        found = amounts(distinct, "," if marks == {","} else ".")
        # `1.234` reads two ways, unless that is the one decimal mark, or the column has a number like `1.234,5`.
        doubted = [".", ","]
        if len(marks) == 1:
            doubted = [] if shows_groups(cells) else [*{".", ","} - marks]
        advice = ". Save the numbers without one, or with another count of decimals."
        is_clear = ~np.isin(found.two_ways, doubted)[places]
        self.require(is_clear, column, "must not look as if it had a thousands separator", advice)
        firsts = found.units[np.isfinite(found.values)].drop_duplicates()[:10]
        return ParsedNumbers(found.values[places], {unit: int(np.argmax(places == at)) for at, unit in firsts.items()})

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that the file's numbers show, or else the expected one. Empty with no sign of commas."""
        columns = [cells for name, cells in self._arrays.items() if name not in self.unmarked]
        marked = [cells for cells in columns if holds(cells, ",") and share_of_numbers(cells) > 0.5]
        if not (marked or self.expects_commas):
            return set()
        marked += [cells for cells in columns if holds(cells, ".") and share_of_numbers(cells) > 0.5]
        shown = {mark for mark in ".," if any(shows_mark(cells, mark) for cells in marked)}
        return shown or ({","} if self.expects_commas else set())


class Wanted(NamedTuple):
    """What the caller expects of a table, by which its header is recognised."""

    required: Sequence[str]
    hints: Mapping[str, str]  # what to advise if a column is absent
    headers: Sequence[Sequence[str]] = ()  # for a file that has none
    keeps_empty_rows: bool = False  # where each row is due an answer

    def header_in(self, cells: Sequence[str]) -> list[str] | None:
        """Return these cells if they are the header, or else None."""
        found = set(map(column_name, cells)) - {""}
        # In a file with no header, a cell may hold its column's name, as `ill` does in a column of ill and well.
        is_data = bool(self.headers) and len(found & set(self.headers[0])) < min(3, len(found))
        return list(cells) if found and set(self.required) <= found and not is_data else None

    def given_header(self, width: int) -> list[str] | None:
        return next((list(header) for header in self.headers if len(header) == width), None)

    def not_found(self, path: Path | str, rows: Sequence[Sequence[str]]) -> InputError:
        """Return the error for a file with no such header. `rows` are its first few, split in every way tried."""
        if not any(map(any, rows)):
            return InputError(f"{path}: the file is empty")
        read = [[column_name(cell) for cell in row] for row in rows]
        names = max(read, key=lambda found: (len(set(self.required) & set(found)), len(found)))
        if self.headers and set(self.required) & set(names) in (set(), set(self.required)):
            return InputError(
                f"{path}: data.columns names {len(self.headers[0])} columns, but the first row has another number "
                f"of cells, and the widest near it has {len(names)}"
            )
        missing = next(name for name in self.required if name not in names)
        shown = ", ".join(name[:40] for name in names[:12]) + (", ..." if len(names) > 12 else "")
        advice = self.hints.get(missing, "") + suggest(missing, names)
        return MissingColumn(f"{path}: no column {missing} among {shown}.{advice}", missing)


def tidy_table(
    path: Path | str,
    cells: pd.DataFrame,
    header: Sequence[str],
    wanted: Wanted,
    separator: str = "",
    widths: np.ndarray | None = None,
) -> Table:
    """Return a `Table` without the blank rows and the unnamed columns.

    `cells` has numbered columns, and `widths` says with how many cells each row was written.
    """
    names = [*map(column_name, header)]
    blank = np.ones(len(cells), bool)
    for place in cells:
        if not blank.any():
            break
        blank[blank] = _is_blank(cells[place] if blank.all() else cells[place][blank])
    if blank.all():
        raise InputError(f"{path}: no rows below the header")
    if wanted.keeps_empty_rows:
        # An empty line is a row only in a table of one column.
        blank &= False if widths is None else widths < len(names)
    # A column with no name is a spreadsheet's margin or, in the first place, a data frame's index.
    for place, name in enumerate(names):
        if name or not any(names[:place]):
            continue
        if (filled := 1 - _is_blank(cells[place][~blank]).mean()) > 0.5:
            raise InputError(f"{path}: column {place + 1} has no name in the header. Name it, or delete it.")
        if filled:
            _log.warning("%s: column %d has no name in the header, and is not read.", path, place + 1)
    named = {place: name for place, name in enumerate(names) if name}
    widths = np.where(blank, len(names), len(names) if widths is None else widths)
    narrowest = widths.min()
    cut_short = {name: cells.index[(widths <= at).argmax()] for at, name in named.items() if at >= narrowest}
    cells = cells[~blank] if blank.any() else cells
    cells = cells if len(named) == cells.shape[1] else cells[list(named)]
    cells = cells.set_axis(list(named.values()), axis=1)
    headers = dict(zip(names, header, strict=True))
    return Table(path, cells, separator, cut_short, expects_commas=separator == ";", headers=headers)


def _is_blank(cells: pd.Series) -> np.ndarray:
    return (cells.str.strip() == "").to_numpy(bool)


def refuse_too_wide(columns: int, where: Path | str) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{where}: has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Is it transposed?")


def refuse_repeated(names: Sequence[str], where: Path | str) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{where}: the column {repeated[0]} appears twice")


def first_violation(tables: Sequence[Table], valid: np.ndarray, column: str, rule: str, advice: str) -> str | None:
    """Return the message for the first row that is not `valid`, which has the rows of each table in turn."""
    for table, part in zip(tables, by_table(tables, valid), strict=True):
        if not part.all():
            return table.violation(int(np.argmin(part)), column, rule, advice)
    return None


def require_in_all(tables: Sequence[Table], valid: np.ndarray, column: str, rule: str, advice: str) -> None:
    if message := first_violation(tables, valid, column, rule, advice):
        raise InputError(message)


def by_table(tables: Sequence[Table], values: np.ndarray) -> list[np.ndarray]:
    """Split values, which are those of each table's rows in turn, by table."""
    return np.split(values, np.cumsum([len(table.cells) for table in tables])[:-1])
