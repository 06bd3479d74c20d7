"""A table's cells, and how they become numbers and names."""

import contextlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.text import column_name, number_or_nan

MAX_NAME_LENGTH = 1000
TITLE_LINES = 30
TEXT = pd.StringDtype("pyarrow")
_MAYBE_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_GROUP_SPACE = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_IN_GROUPS = rf"[+-]?[1-9]\d{{0,2}}({_GROUP_SPACE}\d{{3}})+([.,]\d+)?"
_USUAL_GAPS = ("", "?", "NA", "N/A", "NULL", "null", "None")  # which need not send a column down the slow path
_PLAIN_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """Cells as written, indexed by their line in the file."""

    path: Path | str
    cells: pd.DataFrame
    separator: str = ""  # none in a workbook, a Parquet file or a data frame
    cut_short: Mapping[str, int] | None = None  # for a column, the first line that ends before it

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, {'line' if self.separator else 'row'} {self.cells.index[row]}: {message}")

    def require_cells(self, column: str) -> None:
        """An empty cell is a gap, but a row that ends early may have lost any of its cells."""
        if line := (self.cut_short or {}).get(column):
            raise InputError(f"{self.path}, line {line}: the row ends before the column {column}. Is it cut short?")

    def require(self, valid: np.ndarray, column: str, rule: str, advice: str = "") -> None:
        """Refuse the first row that is not `valid`."""
        if not valid.all():
            row = int(np.argmin(valid))
            cell = self.cells[column].iloc[row].strip()
            raise self.error(row, f"{column} {rule}, but is {repr(cell[:80]) if cell else 'empty'}{advice}")

    def text(self, column: str) -> np.ndarray:
        """Names, such as labels and ids."""
        places, names = self.distinct(column)
        lengths = names.str.len().to_numpy(int)[places]
        self.require(lengths > 0, column, "must be given")
        self.require(lengths <= MAX_NAME_LENGTH, column, f"may have {MAX_NAME_LENGTH:,} characters")
        return np.array(names.tolist(), str)[places]

    def distinct(self, column: str) -> tuple[np.ndarray, pd.Series]:
        """Return each row's place among the column's different cells, and those cells, tidied."""
        places, cells = self.cells[column].factorize()
        # The apostrophe is what `as_spreadsheet_text` puts before a would-be formula.
        return places, pd.Series(cells).str.strip().str.replace(r"^'([=+@-])", r"\1", regex=True).str.normalize("NFC")

    def numbers(self, column: str, empty: float | None = None) -> np.ndarray:
        """Return finite numbers. Empty cells and an absent column are `empty`, where that is given."""
        if column not in self.cells and empty is not None:
            return np.full(len(self.cells), empty)
        values = self.parse_numbers(column)
        if empty is None:
            self.require(np.isfinite(values), column, "must be a finite number")
            return values
        blank = (self.cells[column].str.strip() == "").to_numpy(bool) | (values == empty)
        self.require(np.isfinite(values) | blank, column, "must be a finite number or empty")
        return np.where(blank, empty, values)

    def parse_numbers(self, column: str) -> np.ndarray:
        """Return the column's numbers, with NaN for a cell that holds none."""
        cells = self.cells[column]
        if self.separator != ";":
            with contextlib.suppress(pa.ArrowInvalid):
                given = pa.array(cells.mask(cells.isin(_USUAL_GAPS)))
                given[:100].cast(pa.float64())  # Arrow is slow to refuse a long column of text
                return np.array(given.cast(pa.float64()))
        places, distinct = cells.factorize()
        tidy = pd.Series(distinct).str.strip().str.replace("\N{MINUS SIGN}", "-")
        grouped = tidy.str.fullmatch(_IN_GROUPS).to_numpy(bool)
        tidy[grouped] = tidy[grouped].str.replace(_GROUP_SPACE, "", regex=True)
        # `1,234` reads two ways, and so does `1.234` among decimal commas, unless the column settles it.
        two_ways = tidy.str.fullmatch(_MAYBE_THOUSANDS).to_numpy(bool)
        has_decimal_commas = self.separator == ";" or tidy[~two_ways].str.fullmatch(r"[+-]?\d+,\d+").any()
        marked = tidy.str.contains("." if has_decimal_commas else ",", regex=False).to_numpy(bool)
        doubtful = marked & two_ways
        if (marked == doubtful).all():
            self.require(~doubtful[places], column, "must not look as if it had a thousands separator")
        tidy = tidy.str.replace(",", ".")
        plain = tidy.str.fullmatch(_PLAIN_NUMBER).to_numpy(bool)
        values = np.array(pa.array(tidy.where(plain)).cast(pa.float64()))
        values[~plain] = [number_or_nan(cell) for cell in tidy[~plain].tolist()]
        return values[places]


class Wanted(NamedTuple):
    """How a table's header is known."""

    required: Sequence[str]
    hints: Mapping[str, str]  # what to advise if a column is absent
    headers: Sequence[Sequence[str]] = ()  # for a file that has none

    def header_in(self, cells: Sequence[str]) -> list[str] | None:
        names = [column_name(cell) for cell in cells]
        found = set(names) - {""}
        # In a file with no header, a cell may hold its column's name, as `ill` does in a column of ill and well.
        is_data = bool(self.headers) and len(found & set(self.headers[0])) < min(3, len(found))
        return names if found and set(self.required) <= found and not is_data else None

    def given_header(self, width: int) -> list[str] | None:
        return next((list(header) for header in self.headers if len(header) == width), None)

    def not_found(self, path: Path | str, rows: Sequence[Sequence[str]]) -> InputError:
        """`rows` are the first few, in every reading."""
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
        advice = self.hints.get(missing, "") + suggest(missing, names, 0.8 if missing in self.hints else 0.5)
        return InputError(f"{path}: no column {missing} among {shown}.{advice}")


def tidy_table(
    path: Path | str, cells: pd.DataFrame, names: Sequence[str], separator: str = "", widths: np.ndarray | None = None
) -> Table:
    """`cells` has numbered columns, and `widths` says how many cells each row was written with."""
    blank = (cells[0].str.strip() == "").to_numpy(bool, copy=True)
    maybe_blank = cells[blank]
    blank[blank] = np.all([maybe_blank[place].str.strip() == "" for place in maybe_blank], axis=0)
    if blank.all():
        raise InputError(f"{path}: no rows below the header")
    # A column with no name is a spreadsheet's margin or, in the first place, a data frame's index.
    for place in range(1, len(names)):
        if not names[place] and any(names[:place]) and (cells[place].str.strip() != "").any():
            _log.warning("%s: column %d has no name in the header, and is not read.", path, place + 1)
    named = {place: name for place, name in enumerate(names) if name}
    widths = np.where(blank, len(names), len(names) if widths is None else widths)
    cut_short = {name: cells.index[(widths <= at).argmax()] for at, name in named.items() if at >= widths.min()}
    cells = cells[~blank] if blank.any() else cells
    return Table(path, cells[list(named)].rename(columns=named), separator, cut_short)


def refuse_repeated(names: Sequence[str], where: Path | str) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{where}: the column {repeated[0]} appears twice")
