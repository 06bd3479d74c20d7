"""A table's raw columns as an expression reads them, by the rules that hold for any other column."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.cells import BOOLEANS, NumericCells, in_shared_unit, numeric_cells, typed_categories
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.levels import listed_levels, places_among
from fedjax_ssp.data.tables.missing import MissingCodes, codes_for, says_real
from fedjax_ssp.data.tables.spelling import MISSING, is_among, meaning, tidied
from fedjax_ssp.data.tables.value_labels import Use, with_value_labels
from fedjax_ssp.inputs.text import column_names


class CellRules(NamedTuple):
    """What the config or a model says about the raw columns."""

    missing: MissingCodes | None = None
    categories: Mapping[str, Sequence[str]] = {}  # the columns that are declared so, with any levels that are listed
    value_labels: Mapping[str, Mapping[str, str]] = {}  # by column and code, for a table that has none of its own
    compares_rows: bool = True  # whether one row may change how another is read


def rules_of_model(encoding: Encoding, config: Config) -> CellRules:
    """Return the rules by which a saved model's expressions read new rows."""
    known = {column.name: column.categories for column in encoding.tabular.columns or () if column.categories}
    categories: dict[str, list[str]] = {name: [] for name in column_names(config.data.categories)}
    categories |= known | listed_levels(config.data)
    return CellRules(encoding.tabular.missing, categories, encoding.tabular.value_labels)


class TableCells:
    """The `Cells` of a table. A cell that should be a number and is none reads as undefined."""

    def __init__(self, table: Table, rules: CellRules) -> None:
        self.table = table
        self.rules = rules
        self.numeric: dict[str, NumericCells] = {}  # the columns that have been read as quantities

    def numbers(self, column: str) -> np.ndarray:
        if column not in self.numeric:
            table = self._as_codes(column, is_quantity=True)
            self.numeric[column] = numeric_cells(table, column, self._missing(column))
            in_shared_unit([table], column, [self.numeric[column]])
        found = self.numeric[column]
        return np.where(found.is_text, np.inf, found.values) if found.is_text.any() else found.values

    def equals(self, column: str, value: str | float) -> np.ndarray:
        table = self._as_codes(column)
        text = tidied(value if isinstance(value, str) else repr(value))
        labels = self._labels(column)
        if codes := [code for code, label in labels.items() if is_among(tidied(label), [text])]:
            text = text if text in labels else codes[0]
        number = BOOLEANS.get(text.lower(), value)
        if isinstance(number, str) or (isinstance(value, str) and (labels or column in self.rules.categories)):
            return self._has_text(table, column, text)
        found = numeric_cells(table, column, self._missing(column))
        is_equal = (found.values == number) & ~self._has_a_suffix(table, column, found)
        return np.where(self.is_missing(column), np.nan, is_equal)

    def is_missing(self, column: str) -> np.ndarray:
        table = self._as_codes(column)
        if column not in self.rules.categories:
            found = numeric_cells(table, column, self._missing(column))
            # Among words, `none` and `-` may well be answers.
            if not self.rules.compares_rows or np.isfinite(found.values).sum() > found.is_text.sum():
                return np.isnan(found.values) & ~found.is_text
        _, places = typed_categories(table, column, self._missing(column), corrects_case=False)
        return np.isnan(places).take(table.distinct(column)[0])

    def known_values(self, column: str) -> list[str]:
        """Return the column's different cells, its value labels, and the levels that are declared for it."""
        declared = self.table.levels[column].names if column in self.table.levels else []
        cells = self.table.distinct(column)[1].tolist()
        return [*self._labels(column).values(), *declared, *self.rules.categories.get(column, ()), *cells]

    def is_of_another_kind(self, column: str, value: str | float) -> bool:
        """Return whether a word is compared with nothing but bare codes, or a number with nothing but words."""
        if self._labels(column):
            return False
        found = numeric_cells(self.table, column, self._missing(column))
        if not isinstance(value, str):
            return bool(found.is_text.any()) and not np.isfinite(found.values).any()
        is_word = not any(map(str.isdigit, value)) and value.lower() not in (*BOOLEANS, *MISSING)
        return is_word and bool(found.is_number.any()) and not found.is_text.any()

    def _has_text(self, table: Table, column: str, text: str) -> np.ndarray:
        spellings, places = typed_categories(table, column, self._missing(column), self.rules.compares_rows)
        known = [*self.rules.categories.get(column, ()), *(spellings if self.rules.compares_rows else ())]
        levels = _with_other_words([*dict.fromkeys(map(tidied, known))], text)
        wanted, *found = places_among(levels, [text, *spellings])
        is_equal = [
            place == wanted or (not isinstance(meaning(text), str) and meaning(spelling) == meaning(text))
            for place, spelling in zip(found, spellings, strict=True)
        ]
        by_cell = np.array([*is_equal, np.nan], float)[np.nan_to_num(places, nan=-1).astype(int)]
        return by_cell.take(table.distinct(column)[0])

    @staticmethod
    def _has_a_suffix(table: Table, column: str, found: NumericCells) -> np.ndarray:
        """Return which cells are categories such as `2a`, whose letter is not the unit of the whole column."""
        if len(found.units) < 2:
            return np.zeros(len(found.values), bool)
        places, cells = table.distinct(column)
        return found.is_number & cells.str.contains(r"[^-+.,\d ]").to_numpy(bool)[places]

    def _missing(self, column: str) -> list[str]:
        return codes_for(self.rules.missing, column)

    def _labels(self, column: str) -> Mapping[str, str]:
        coded = self.table.coded.get(column)
        return coded.labels if coded else self.rules.value_labels.get(column, {})

    def _as_codes(self, column: str, is_quantity: bool = False) -> Table:
        """Return a table in which a column with value labels holds its codes."""
        self.table.require_cells(column)
        if not (labels := self._labels(column)):
            return self.table
        refuses_unknown = is_quantity and not says_real(self.rules.missing, column)
        use = Use(self._missing(column), labels=labels, refuses_unknown=refuses_unknown, is_category=False)
        use = use if is_quantity else use._replace(is_category=True, named=list(labels))
        (table,), _ = with_value_labels([self.table], {column: use}.get, [column])
        return replace(table, unmarked=table.unmarked | {column})


def _with_other_words(levels: Collection[str], text: str) -> list[str]:
    """Return the levels and the text, unless that is one of them in another case."""
    alike = [level for level in levels if level.lower() == text.lower()]
    return [*levels] if len(alike) == 1 or text in alike else [*levels, text]
