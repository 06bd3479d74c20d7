"""Keeps a coordinator from choosing which line of a site's table is the header, or what it says."""

import math
from collections.abc import Collection

from fedjax_ssp.data.checks.identifiers import reason_by_name
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import TITLE_LINES
from fedjax_ssp.data.tables.numbers import plain_numbers, share_of_numbers
from fedjax_ssp.data.tables.spelling import MISSING
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name, number_or_nan

_GLANCE = 10_000


def refuse_row_as_header(table: Table, label: str, ignored: Collection[str]) -> None:
    """The header is the line that names the label. A coordinator who names a cell would be told its whole row."""
    for name in (name for name in table.columns if name not in ignored):
        cells = table.distinct(name)[1][:_GLANCE].tolist() if plain_numbers(table.bytes_in(name)) is None else []
        if math.isfinite(number_or_nan(name)) or name in map(column_name, cells):
            raise InputError(
                f"{table.path}: the line that names the label {label} looks like a row, with the cell {name!r}. "
                "If it is the header, say so with a --config that sets data.label_column."
            )


def refuse_renaming(table: Table, consent: Consent) -> None:
    """For a table that is read under the coordinator's `data.columns`."""
    advice = "Give a --config of your own that sets data.columns."
    has_rules = consent.forbidden or consent.only or consent.translation or set(consent.columns) - {"label"}
    if has_rules or consent.group_column not in (None, "none"):
        raise InputError(
            f"{table.path}: this site's policy names columns, but the coordinator names them all. {advice}"
        )
    for row in range(min(TITLE_LINES, len(table.cells))):
        cells = {name: table.cell(row, name) for name in table.columns}
        if not any(math.isfinite(number_or_nan(cell)) for cell in cells.values()) and any(
            _looks_like_a_heading(table, name, cell) for name, cell in cells.items()
        ):
            raise table.error(row, f"looks like a header, but the coordinator names the columns otherwise. {advice}")


def _looks_like_a_heading(table: Table, column: str, cell: str) -> bool:
    if cell.lower() in MISSING or not cell[0].isalpha() or (table.cells[column].str.strip() == cell).sum() > 1:
        return False
    return bool(reason_by_name(column_name(cell))) or share_of_numbers(table.bytes_in(column)) >= 0.5
