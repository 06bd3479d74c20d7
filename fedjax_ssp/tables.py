"""The one reader of CSV tables, for data, fleets and availability alike."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.text import column_name, number_or_nan, read_text

_SEPARATORS = (",", ";", "\t", "|")
_TITLE_LINES = 30
_MAYBE_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


@dataclass(frozen=True)
class Table:
    """Cells as written, indexed by their line in the file."""

    path: Path
    cells: pd.DataFrame
    separator: str

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.cells.index[row]}: {message}")

    def require(self, valid: np.ndarray, column: str, rule: str) -> None:
        """Refuse the first row that is not `valid`."""
        if not valid.all():
            row = int(np.argmin(valid))
            cell = self.cells[column].iloc[row].strip()
            raise self.error(row, f"{column} {rule}, but is {repr(cell) if cell else 'empty'}")

    def text(self, column: str) -> np.ndarray:
        # The apostrophe is what `as_spreadsheet_text` puts before a would-be formula.
        cells = self.cells[column].str.strip().str.replace(r"^'([=+@-])", r"\1", regex=True)
        values = cells.str.normalize("NFC").to_numpy(dtype=str)
        self.require(values != "", column, "must be given")
        return values

    def numbers(self, column: str, empty: float | None = None) -> np.ndarray:
        """Return finite numbers. Empty cells and an absent column are `empty`, where that is given."""
        if column not in self.cells and empty is not None:
            return np.full(len(self.cells), empty)
        values = self.parse_numbers(column)
        if empty is None:
            self.require(np.isfinite(values), column, "must be a finite number")
            return values
        blank = (self.cells[column].str.strip() == "").to_numpy() | (values == empty)
        self.require(np.isfinite(values) | blank, column, "must be a finite number or empty")
        return np.where(blank, empty, values)

    def parse_numbers(self, column: str) -> np.ndarray:
        """Return the column's numbers, with NaN for a cell that holds none."""
        cells = self.cells[column]
        if self.separator != ";":
            try:
                return cells.to_numpy(dtype=object).astype(float)
            except ValueError:
                pass
        cells = cells.str.strip().str.replace("\N{MINUS SIGN}", "-")
        self._refuse_thousands(column, cells)
        return np.array([number_or_nan(cell) for cell in cells.str.replace(",", ".")])

    def _refuse_thousands(self, column: str, cells: pd.Series) -> None:
        """`1,234` between commas and `1.234` between semicolons read two ways, unless the column settles it."""
        marked = cells.str.contains("." if self.separator == ";" else ",", regex=False)
        doubtful = marked & cells.str.fullmatch(_MAYBE_THOUSANDS)
        if doubtful.any() and not (marked & ~doubtful).any():
            self.require(~doubtful.to_numpy(), column, "must not look as if it had a thousands separator")


def read_table(path: Path, required: Sequence[str], hints: Mapping[str, str] | None = None) -> Table:
    """Read the table whose header is the first line that names every `required` column."""
    lines = io.StringIO(read_text(path), newline=None)
    header_line, separator, names = _find_header(path, lines, required, hints or {})
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path}, line {header_line}: the column {repeated[0]} appears twice")
    try:
        # One column more than the header has, to notice rows that are too long.
        cells = _read_cells(lines, separator, names=range(len(names) + 1), index_col=False)
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = re.sub(r"(line|row) (\d+)", lambda at: f"line {int(at[2]) + header_line}", str(error).strip())
        raise InputError(f"{path}: the rows do not fit the header on line {header_line}: {cause}") from error
    cells.index += header_line + 1
    maybe_blank = cells[cells[0].str.strip() == ""]
    cells = cells.drop(maybe_blank.index[(maybe_blank.map(str.strip) == "").all(axis=1)])
    if cells.empty:
        raise InputError(f"{path}: no rows below the header")
    if (too_long := cells[len(names)].str.strip() != "").any():
        raise InputError(f"{path}, line {too_long.idxmax()}: more cells than the header has columns")
    # A column with no name is a spreadsheet's margin or a data frame's index.
    named = {position: name for position, name in enumerate(names) if name}
    return Table(path, cells[list(named)].rename(columns=named), separator)


def _read_cells(lines: io.StringIO, separator: str, **options: Any) -> pd.DataFrame:
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        return pd.read_csv(
            lines,
            sep=separator,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            **options,
        )


def _find_header(
    path: Path, lines: io.StringIO, required: Sequence[str], hints: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    nearest: list[str] = []
    for number in range(1, _TITLE_LINES + 1):
        line = lines.readline()
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            try:
                names = [column_name(cell) for cell in _read_cells(io.StringIO(line), separator).iloc[0]]
            except (pd.errors.ParserError, pd.errors.EmptyDataError):
                continue
            if set(required) <= set(names):
                return number, separator, names
            nearest = max(nearest, names, key=lambda found: (len(set(required) & set(found)), len(found)))
    if not nearest:
        raise InputError(f"{path}: the file is empty")
    missing = next(name for name in required if name not in nearest)
    advice = hints.get(missing) or suggest(missing, nearest)
    raise InputError(f"{path}: no column {missing} among {', '.join(nearest[:12])}.{advice}")
