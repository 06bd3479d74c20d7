"""Adds derived variables to a table as columns, and words what is wrong where an expression has no value."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fedjax_ssp.data.tables.cells import LARGEST, NUMBER_RULE
from fedjax_ssp.data.tables.expression_cells import CellRules, TableCells
from fedjax_ssp.data.tables.formats.table import Coded, Levels, Table
from fedjax_ssp.data.tables.formats.text_arrays import TEXT
from fedjax_ssp.data.threads import in_threads
from fedjax_ssp.errors import InputError
from fedjax_ssp.expressions.evaluation import Evaluator
from fedjax_ssp.expressions.expression import Expression
from fedjax_ssp.expressions.variables import Variables

_REMEDY = "Exclude such rows with data.where, or give them a value or blank() with if_else."
_ADVICE = ". If that means a missing value, put it in data.missing. To compare it, write == and the text in quotes."


class Undefined(NamedTuple):
    """The rows in which an expression has no value: it takes the log of 0, say, or reads a word as a number."""

    expression: Expression
    columns: list[str]  # the raw ones behind it
    cells: TableCells
    rows: np.ndarray  # a mask

    @property
    def by_text(self) -> "Undefined":
        """Those of the rows in which a word is read as a number."""
        texts = [self.cells.numeric[name].is_text for name in self.columns if name in self.cells.numeric]
        return self._replace(rows=self.rows & np.any(texts, axis=0))

    def error(self, remedy: str = _REMEDY) -> InputError:
        """Return the refusal of the first of the rows."""
        table, row = self.cells.table, int(self.rows.argmax())
        key = self.expression.source.key
        for name in self.columns:
            if name in self.cells.numeric and self.cells.numeric[name].is_text[row]:
                return InputError(table.violation(row, name, f"{NUMBER_RULE}, for {key}", _ADVICE))
        cells = ", ".join(f"{name} is {table.cell(row, name)[:40] or 'empty'}" for name in self.columns[:6])
        problem = f"{key}: {self.expression.text} is undefined{f', where {cells}' if cells else ''}"
        causes = "as by log(0), a division by 0, or a condition that is neither 0 nor 1"
        return table.error(row, f"{problem} ({causes}). {remedy}")

    def among(self, kept: Table) -> "Undefined":
        return self._replace(rows=self.rows & self.cells.table.cells.index.isin(kept.cells.index))


class Computation:
    """The values of expressions in one table. Where one is undefined it is NaN, and `undefined` has the rows."""

    def __init__(self, table: Table, variables: Variables, rules: CellRules) -> None:
        self.cells = TableCells(table, rules)
        self.undefined: list[Undefined] = []
        self._variables = variables
        self._evaluator = Evaluator(self.cells, variables)

    def truth(self, condition: Expression) -> np.ndarray:
        return self._defined(condition, self._evaluator.truth(condition))

    def with_variables(self, names: Iterable[str]) -> Table:
        """Return the table with these variables as further columns."""
        table, variables = self.cells.table, self._variables
        originals = {name: variables.original(name) for name in names}
        values = {
            name: self._defined(variables[original], self._evaluator.variable(original))
            for name, original in originals.items()
            if original in variables
        }
        texts = in_threads(lambda name: _as_cells(values[name], variables.levels(name)), [*values], len(table.cells))
        columns = dict(zip(values, texts, strict=True))
        # Two texts are not ranked, or the outcome if_else(died, 'dead', 'alive') would count the living.
        levels = {name: Levels(found, len(found) > 2) for name in values if (found := variables.levels(name))}
        coded, unmarked = {}, set(values)
        for name, original in originals.items():
            if name in values:
                continue
            is_missing = self.cells.is_missing(original)  # by the codes of the original column
            columns[name] = table.cells[original].mask(is_missing, "").array
            if original in table.levels:
                levels[name] = table.levels[original]
            if original in table.coded:
                coded[name] = Coded(table.coded[original].cells.mask(is_missing, ""), table.coded[original].labels)
            if original in table.unmarked:
                unmarked.add(name)
        added = pd.DataFrame({name: columns[name] for name in originals}, index=table.cells.index)
        return replace(
            table,
            cells=pd.concat([table.cells, added], axis=1),
            unmarked=table.unmarked | unmarked,
            levels={**table.levels, **levels},
            coded={**table.coded, **coded},
            computed=table.computed | {*values},
        )

    def _defined(self, expression: Expression, values: np.ndarray | float) -> np.ndarray:
        values = np.broadcast_to(np.asarray(values, float), len(self.cells.table.cells))
        if not (rows := np.abs(values) > LARGEST).any():
            return values
        columns = self._variables.raw_columns(expression.columns)
        self.undefined.append(Undefined(expression, columns, self.cells, rows))
        return np.where(rows, np.nan, values)


def _as_cells(values: np.ndarray, levels: list[str]) -> pd.api.extensions.ExtensionArray:
    """Return numbers as the shortest text that reads back as the same float64, or else the levels that they index."""
    is_missing = np.isnan(values)
    if not levels and ((values == 0) | (values == 1) | is_missing).all():
        levels = ["0", "1"]  # which is far quicker to write
    if levels:
        cells = pa.array([*levels, ""], pa.large_string()).take(np.where(is_missing, len(levels), values).astype(int))
    else:
        cells = pa.array(values + 0.0, mask=is_missing).cast(pa.large_string()).fill_null("")
    return pd.array(cells, TEXT)
