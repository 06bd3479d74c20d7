"""Reads the rows to predict from, in the columns, categories and units that a model was trained on."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.cells import NUMBER_RULE, numeric_cells, typed_categories
from fedjax_ssp.data.tables.derived import Computation, Undefined
from fedjax_ssp.data.tables.expression_cells import rules_of_model
from fedjax_ssp.data.tables.expression_checks import require_same_coding
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.missing import codes_for
from fedjax_ssp.data.tables.schema.column import UNSEEN, Column, codes_in
from fedjax_ssp.data.tables.value_labels import Use, use_by_model, with_value_labels
from fedjax_ssp.data.threads import in_threads
from fedjax_ssp.errors import InputError

_UNLIKELY = 1e-3  # the chance below which a column that is empty in every row is taken for a mistake
_log = logging.getLogger(__name__)


def with_models_variables(table: Table, encoding: Encoding, config: Config) -> Table:
    """Return the table with the derived columns that a model needs, in place of any that it has by their names."""
    derived, undefined = _derived(table, encoding, config)
    if undefined:
        raise undefined[0].error("Leave such rows out, or use the command predict, which leaves their cells empty.")
    return derived


def predictable_rows(table: Table, encoding: Encoding, config: Config) -> np.ndarray:
    """Return which rows have all of a model's variables defined, and warn of the others."""
    is_defined = np.ones(len(table.cells), bool)
    undefined = _derived(table, encoding, config)[1]
    for found in undefined:
        if found.by_text.rows.any():  # a mistake in the file
            raise found.by_text.error()
    for found in undefined:
        if (rows := found.rows & is_defined).any():
            is_defined &= ~rows
            if not is_defined.any():
                raise found.error("So no row can have a prediction.")
            count = f"Rows with no prediction for this reason: {rows.sum():,} of {len(rows):,}. Their cells are empty."
            _log.warning("%s", found._replace(rows=rows).error(count))
    return is_defined


def _derived(table: Table, encoding: Encoding, config: Config) -> tuple[Table, list[Undefined]]:
    names = encoding.tabular.names or []
    variables = config.expressions.variables.used_by(names)
    if not variables:
        return table, []
    table = replace(table, cells=table.cells.drop(columns=list(variables), errors="ignore"))
    raw = variables.raw_columns(names)
    table = _expecting(table, encoding, set(table.columns) - set(raw))
    computation = Computation(table, variables, rules_of_model(encoding, config))
    require_same_coding(computation.cells, variables, variables.values())
    derived = computation.with_variables(name for name in names if name in variables)
    for name, found in computation.cells.numeric.items():
        trained = encoding.tabular.raw_units.get(name)
        for unit, row in found.units.items():
            if trained and unit not in ("", trained):
                table.refuse(row, name, f"must be in {trained}, as in training")
    return derived, computation.undefined


def _expecting(table: Table, encoding: Encoding, not_numbers: set[str]) -> Table:
    """Return the table with what training has shown about the decimal mark."""
    expects_commas = table.expects_commas or (encoding.tabular.has_decimal_commas and bool(table.separator))
    return replace(table, unmarked=table.unmarked | not_numbers, expects_commas=expects_commas)


def with_models_value_labels(table: Table, encoding: Encoding) -> Table:
    """Return the table with each coded column written as in training, whether this file has value labels or not."""
    tabular = encoding.tabular
    uses = {
        column.name: use_by_model(encoding, column.name, Use(codes_for(tabular.missing, column.name)))
        for column in tabular.columns or ()
        if column.name in table.coded or column.name in tabular.value_labels
    }
    (decoded,), _ = with_value_labels([table], uses.get, tabular.value_labels)
    return decoded


def raw_rows(table: Table, encoding: Encoding) -> np.ndarray:
    """Return a row of numbers and category codes for each of the table's rows."""
    tabular = encoding.tabular
    columns = tabular.columns or []
    not_numbers = set(table.columns) - {column.name for column in columns if column.categories is None}
    table = _expecting(table, encoding, not_numbers)
    # The table keeps what is parsed here. The checks below stay in one thread, so their warnings keep their order.
    in_threads(table.plain_numbers, [name for name in table.columns if name not in not_numbers], len(table.cells))
    x = np.empty((len(table.cells), len(columns)), order="F")
    for at, column in enumerate(columns):
        table.require_cells(column.name)
        x[:, at] = _new_values(table, column, table.missing_codes(tabular.missing, column.name))
        if np.isnan(x[:, at]).all() and column.gap_share ** len(x) < _UNLIKELY:
            raise InputError(f"{table.path}: the column {column.name} is empty in every row, but the model needs it")
    return x


def _new_values(table: Table, column: Column, missing: Sequence[str]) -> np.ndarray:
    name = column.name
    if column.categories is not None:
        codes = codes_in(column.categories, *typed_categories(table, name, missing, corrects_case=False))
        codes = codes.take(table.distinct(name)[0])
        warn_of_unseen(table, name, codes)
        return codes
    found = numeric_cells(table, name, missing)
    table.require(~found.is_text, name, NUMBER_RULE)
    for unit, row in found.units.items():
        if unit not in ("", column.unit):
            table.refuse(row, name, f"must be in {column.unit}, as in training" if column.unit else NUMBER_RULE)
    return found.values


def warn_of_unseen(table: Table, name: str, codes: np.ndarray) -> None:
    if (unseen := codes == UNSEEN).any():
        message = "%s: in %d rows, %s is a category that training did not see, such as %r. It counts as none of them."
        _log.warning(message, table.path, unseen.sum(), name, table.cell(int(unseen.argmax()), name)[:80])
