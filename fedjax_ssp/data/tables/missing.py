"""Which codes `data.missing` gives for a column."""

from collections.abc import Mapping, Sequence

from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.inputs.text import column_name

ALL_COLUMNS = "*"
# A list is for all columns. A table is by column.
MissingCodes = list[str] | dict[str, list[str]]


def _by_column(missing: MissingCodes | None) -> dict[str, list[str]]:
    if isinstance(missing, Mapping):
        return {column_name(name): codes for name, codes in missing.items()}
    return {ALL_COLUMNS: missing} if missing else {}


def codes_for(missing: MissingCodes | None, column: str) -> list[str]:
    """Return the codes that mean a missing value in this column."""
    by_column = _by_column(missing)
    return [*by_column.get(ALL_COLUMNS, ()), *by_column.get(column, ())]


def says_real(missing: MissingCodes | None, column: str) -> bool:
    """Return whether an empty list says that the column's suspicious values are real."""
    by_column = _by_column(missing)
    return missing == [] or by_column.get(column) == [] or by_column.get(ALL_COLUMNS) == []


def columns_named(missing: MissingCodes | None) -> list[str]:
    return [name for name in _by_column(missing) if name != ALL_COLUMNS]


def line_with(missing: MissingCodes | None, column: str, codes: Sequence[str]) -> str:
    """Return the config's line with these codes added for the column. With none, the line says its values are real."""
    by_column = _by_column(missing)
    by_column[column] = [*by_column.get(column, ()), *codes] if codes else []
    return config_line("data.missing", by_column)
