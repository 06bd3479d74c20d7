"""Enforces a site's `Consent` while its table is read under the coordinator's keys.

The keys must not choose which line is the header, rename a column, or get at the values of an identifier column.
Away from a site, each of the public functions does nothing.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedjax_ssp.data.checks.identifiers import reason_by_name
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.features import ColumnCandidate, identifier_reason
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import TITLE_LINES
from fedjax_ssp.data.tables.groups import Group
from fedjax_ssp.data.tables.numbers import plain_numbers, share_of_numbers
from fedjax_ssp.data.tables.plan import ReadingPlan
from fedjax_ssp.data.tables.schema.public import listed_in
from fedjax_ssp.data.tables.spelling import MISSING
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs.text import column_name, column_names, number_or_nan

_MAX_CELLS_COMPARED = 10_000
_NAMES_PEOPLE = "it names the site's people"


def require_own_header(plan: ReadingPlan, tables: Sequence[Table]) -> None:
    """Refuse column names that the coordinator has chosen, since a site's rules go by those names."""
    if not (consent := plan.consent):
        return
    for table in tables:
        if plan.has_coordinators_names:
            _refuse_renaming(table, consent)
        elif plan.label and not plan.keys.columns and not _is_sites_own_label(plan, consent):
            _refuse_row_as_header(table, plan.label, plan.ignored)


def _is_sites_own_label(plan: ReadingPlan, consent: Consent) -> bool:
    return plan.label in ("label", *consent.columns) and plan.label not in plan.variables


def require_not_forbidden(plan: ReadingPlan, name: str, key: str) -> None:
    """Refuse a column that an expression or `data.by` reads, in the same words whether or not the table has it."""
    if plan.forbids(name):
        raise Declined(f"{key}: reads the column {name}, which this site's policy does not allow")


def require_no_identifier(plan: ReadingPlan, tables: Sequence[Table], name: str, key: str) -> None:
    """Refuse an identifier that an expression or `data.by` reads. All the rows decide, before any is filtered out."""
    if plan.consent and name not in plan.consent.columns:
        reason = _NAMES_PEOPLE if name == plan.group else identifier_reason(plan, tables, name)
        plan.consent.require_released(name, key, reason)


def with_identifiers(plan: ReadingPlan, tables: Sequence[Table]) -> ReadingPlan:
    """Return the plan with the identifier columns that a site's rows show before `data.where` leaves only some."""
    if not (plan.consent and plan.keys.where):
        return plan
    reasons = {name: identifier_reason(plan, tables, name) for name in tables[0].columns}
    return replace(plan, identifiers={name: reason for name, reason in reasons.items() if reason})


def require_few_values(plan: ReadingPlan, name: str, codes: np.ndarray) -> None:
    """Refuse categories that could be people's ids. The texts of a derived variable are the coordinator's own."""
    if plan.consent and not plan.variables.levels(name):
        plan.consent.require_few_values(plan.origin, name, codes)


def require_released_category(plan: ReadingPlan, tables: Sequence[Table], name: str) -> None:
    """Refuse an identifier column that a key makes categorical, since its categories would be disclosed."""
    if not (plan.consent and name in plan.categories):
        return
    if name in plan.levels:
        key = "data.levels"
    elif name == plan.device:
        key = "data.features"
    elif name in column_names(plan.keys.categories):
        key = "data.categories"
    else:
        key = "privacy.public"
    plan.consent.require_released(name, key, identifier_reason(plan, tables, name))


def require_released_values(
    plan: ReadingPlan, tables: Sequence[Table], candidates: Mapping[str, ColumnCandidate], y: np.ndarray, group: Group
) -> None:
    """Refuse an identifier as the label, the time or the text, and categories that could be people's ids."""
    if not (consent := plan.consent):
        return
    released = [] if plan.has_coordinators_names or "label" in plan.variables else ["label"]  # by the site's own name
    roles = {"data.label_column": plan.label, "data.time_column": plan.time, "data.text_column": plan.text}
    for key, name in roles.items():
        if name and name not in released:
            reason = _NAMES_PEOPLE if name == group.column else identifier_reason(plan, tables, name)
            consent.require_released(name, key, reason)
    if plan.public or group.is_trusted:
        return
    listed = {} if plan.how.describes else listed_in(plan.config)  # a description discloses unlisted levels too
    for name, (read, _) in candidates.items():
        if read.values is not None and read.categories is not None and name not in listed:
            require_few_values(plan, name, read.values)
    if y.dtype.kind == "U" and plan.label and plan.label not in (*released, *listed) and not consent.classes:
        _require_few_classes(plan.origin, consent, plan.label, y)


def _require_few_classes(origin: str, consent: Consent, label: str, y: np.ndarray) -> None:
    """Refuse classes that could be people's ids. For numbers, the likelier cause is the coordinator's config."""
    codes, classes = pd.factorize(y)
    if consent.could_be_ids(label, codes.astype(float)) and np.isfinite([*map(number_or_nan, classes)]).all():
        raise Declined(
            f"data.label_column: {label} is read as classes, but has so many values that they could be people's ids. "
            "If it is a count or a measurement, set data.task to regression, or choose a model.family for numbers. "
            f"If it has classes, list them in privacy.public, or have the site add --allow-column {label}."
        )
    consent.require_few_values(origin, label, codes.astype(float))


def _refuse_row_as_header(table: Table, label: str, ignored: Collection[str]) -> None:
    """Refuse a header that looks like a row. A coordinator who names a cell as the label would learn its whole row."""
    for name in table.columns:
        if name in ignored:
            continue
        cells = (
            table.distinct(name)[1][:_MAX_CELLS_COMPARED].tolist()
            if plain_numbers(table.bytes_in(name)) is None
            else []
        )
        if math.isfinite(number_or_nan(name)) or name in map(column_name, cells):
            raise InputError(
                f"{table.path}: the line that names the label {label} looks like a row, with the cell {name!r}. "
                "If it is the header, say so with a --config that sets data.label_column."
            )


def _refuse_renaming(table: Table, consent: Consent) -> None:
    """Refuse the coordinator's `data.columns` if the site's policy names columns, or the table has its own header."""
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
