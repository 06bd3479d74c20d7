"""A table's cells, and how they become numbers and names."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.text import number_or_nan

MAX_NAME_LENGTH = 1000
TEXT = pd.StringDtype("pyarrow")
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
                return np.array(pa.array(cells.mask(cells == "")).cast(pa.float64()))
        places, distinct = cells.factorize()
        tidy = pd.Series(distinct).str.strip().str.replace("\N{MINUS SIGN}", "-")
        # `1,234` between commas and `1.234` between semicolons read two ways, unless the column settles it.
        marked = tidy.str.contains("." if self.separator == ";" else ",", regex=False).to_numpy(bool)
        doubtful = marked & tidy.str.fullmatch(_MAYBE_THOUSANDS).to_numpy(bool)
        if (marked == doubtful).all():
            self.require(~doubtful[places], column, "must not look as if it had a thousands separator")
        return np.array([number_or_nan(cell) for cell in tidy.str.replace(",", ".").tolist()])[places]


def refuse_repeated(names: Sequence[str], where: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{where}: the column {repeated[0]} appears twice")


def no_such_column(
    path: Path | str, names: Sequence[str], required: Sequence[str], hints: Mapping[str, str]
) -> InputError:
    missing = next(name for name in required if name not in names)
    shown = ", ".join(name[:40] for name in names[:12]) + (", ..." if len(names) > 12 else "")
    return InputError(f"{path}: no column {missing} among {shown}.{hints.get(missing) or suggest(missing, names)}")
