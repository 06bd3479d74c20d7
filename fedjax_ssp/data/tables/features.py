"""Reads the columns beside a table's label, and sets aside those that are no features."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.checks import identifiers
from fedjax_ssp.data.tables.cells import ColumnValues, read_categories, read_column, read_numbers
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.numbers import share_of_numbers
from fedjax_ssp.data.tables.plan import ReadingPlan, TableSet
from fedjax_ssp.data.tables.schema.column import FREE_TEXT, MAX_DECLARED_CATEGORIES, is_free_text
from fedjax_ssp.data.threads import in_threads
from fedjax_ssp.errors import Declined, InputError

_FEW_CLASSES = 10


class ColumnCandidate(NamedTuple):
    """A column that may become a feature: its values, or why it is left out."""

    read: ColumnValues = ColumnValues(None)
    left_out: str | None = None

    @property
    def is_identifier(self) -> bool:
        return self.left_out not in (None, FREE_TEXT)


def require_in_every_table(tables: Sequence[Table], names: Sequence[str], optional: Collection[str] = ()) -> None:
    """Refuse a table that lacks one of these columns, unless it is `optional`, and a row that ends before one."""
    needed = [name for name in names if name not in optional]
    if lacking := [(table, name) for table in tables for name in needed if name not in table.cells]:
        has = {name: next(table.path for table in tables if name in table.cells) for _, name in lacking}
        lines = [f"{table.path}: no column {name}, which {has[name]} has." for table, name in lacking]
        advice = "Give every table the same columns, or put that one in data.ignore_columns."
        raise InputError("\n".join([*lines[:10], advice]))
    for table in tables:
        if table.cut_short:
            for name in names:
                table.require_cells(name)


def read_each(
    tables: TableSet, names: Sequence[str], read: Callable[[str], ColumnCandidate]
) -> dict[str, ColumnCandidate]:
    """Read the columns side by side. A column that is named like an identifier need not be in every table."""
    by_name = {name for name in names if identifiers.reason_by_name(name)}
    require_in_every_table(tables.all, names, optional=by_name)
    order = sorted(names, key=lambda name: name not in by_name)  # ids take longest
    found = dict(zip(order, in_threads(read, order, tables.rows), strict=True))
    return {name: found[name] for name in names}


def by_role(plan: ReadingPlan, tables: Sequence[Table], name: str) -> ColumnCandidate | None:
    """Read a column whose kind follows from the keys. Return None if its values must decide."""
    missing = plan.missing_codes(name)
    is_categorical = name in plan.categories
    if is_categorical and any(name not in table.cells for table in tables):
        raise InputError(f"data.categories: some tables have no column {name}")
    if is_categorical:
        return as_categories(tables, name, missing, corrects_case=not plan.public)
    if plan.is_computed(name) and name != plan.label:
        return ColumnCandidate(read_numbers(tables, name, ()))
    if plan.public:
        return _as_public_numbers(tables, name, missing)
    if name == plan.time:
        return ColumnCandidate(read_column(tables, name, missing))
    if name == plan.label and plan.keys.task == "regression":
        return detected(tables, name, missing)
    if name == plan.label:
        return _as_label(tables, name, missing)
    return None


def by_values(plan: ReadingPlan, tables: Sequence[Table], name: str) -> ColumnCandidate:
    """Read a column as what it looks like. `data.features`, or a site's `--allow-column`, overrules some guesses."""
    missing = plan.missing_codes(name)
    is_wanted = name in (plan.consent.columns if plan.consent else plan.features)
    if not is_wanted and (reason := plan.identifiers.get(name) or identifiers.reason_by_name_and_numbers(tables, name)):
        return ColumnCandidate(left_out=reason)
    candidate = detected(tables, name, missing)
    if not (is_wanted and candidate.left_out):
        return candidate
    if plan.consent:
        return as_categories(tables, name, missing)
    if candidate.left_out == identifiers.MANY_VALUES:
        read = read_categories(tables, name, missing)
        if read.values is not None and not is_free_text(len(read.categories or ()), len(read.values)):
            return ColumnCandidate(read)
    return candidate


def identifier_reason(plan: ReadingPlan, tables: Sequence[Table], name: str) -> str | None:
    """Return why a column that is not read as a feature is an identifier, or None if it is not one."""
    if plan.is_computed(name):
        return None
    if name in plan.identifiers:
        return plan.identifiers[name]
    if plan.public:
        return identifiers.reason_by_name(name)
    return identifiers.reason_by_name_and_numbers(tables, name) or detected_identifier(tables, name)


def detected_identifier(tables: Sequence[Table], name: str) -> str | None:
    """Return why `detected` takes a column for an identifier. Data-entry errors in the column do not matter."""
    try:
        candidate = detected([table for table in tables if name in table.cells], name, ())
    except InputError:
        return None
    return candidate.left_out if candidate.is_identifier else None


def require_listed_features(plan: ReadingPlan, candidates: Mapping[str, ColumnCandidate], group: str | None) -> None:
    """Refuse a column of `data.features` that is not used. With a model, the caller names any column that it lacks."""
    if plan.how.model or plan.text:
        return
    for name in plan.features:
        reason = "it names people" if name == group else candidates.get(name, ColumnCandidate()).left_out
        if not reason or name in plan.ignored:
            continue
        if plan.consent and name != group:
            plan.consent.require_released(name, "data.features", reason)
        line = config_line("data.categories", [*plan.keys.categories, name])
        advice = "." if name == plan.group else f", or make it a category: {line}"
        raise InputError(f"data.features: {name} is no feature, since {reason}. Take it out{advice}")


def detected(tables: Sequence[Table], name: str, missing: Sequence[str]) -> ColumnCandidate:
    """Read a column as numbers or categories, unless its name or its values show an identifier or free text."""
    if tables and name in tables[0].computed:
        return ColumnCandidate(read_column(tables, name, ()))
    if reason := identifiers.reason_by_name(name):
        for table in tables:
            if name in table.cells and reason != identifiers.DATES:
                table.has_repeats(name)  # cached for the search for people, while other threads read other columns
        return ColumnCandidate(left_out=reason)
    if identifiers.holds_dates(tables, name):
        return ColumnCandidate(left_out=identifiers.DATES)
    read = read_column(tables, name, missing)
    if read.values is None:
        largest = max(tables, key=lambda table: len(table.cells))
        is_diverse = identifiers.has_many_values(np.where(largest.cells[name] == "", np.nan, largest.distinct(name)[0]))
        return ColumnCandidate(left_out=identifiers.MANY_VALUES if is_diverse else FREE_TEXT)
    if read.categories is None:
        return ColumnCandidate(read)
    if identifiers.has_many_values(read.values):
        return ColumnCandidate(left_out=identifiers.MANY_VALUES)
    is_free = is_free_text(len(read.categories), int(np.isfinite(read.values).sum()))
    return ColumnCandidate(left_out=FREE_TEXT) if is_free else ColumnCandidate(read)


def as_categories(
    tables: Sequence[Table], name: str, missing: Sequence[str], corrects_case: bool = True
) -> ColumnCandidate:
    if (read := read_categories(tables, name, missing, corrects_case)).values is None:
        raise InputError(f"data.categories: {name} has more values than the limit of {MAX_DECLARED_CATEGORIES:,}")
    return ColumnCandidate(read)


def _as_label(tables: Sequence[Table], name: str, missing: Sequence[str]) -> ColumnCandidate:
    """Read the label as a column to describe. A few different labels are classes, whatever they look like."""
    if len({cell for table in tables for cell in table.distinct(name)[1][: 2 * _FEW_CLASSES]}) <= _FEW_CLASSES:
        return as_categories(tables, name, missing)
    return detected(tables, name, missing)


def _as_public_numbers(tables: Sequence[Table], name: str, missing: Sequence[str]) -> ColumnCandidate:
    """Read a column that `privacy.public` does not list as categorical, without detecting anything from its values."""
    if reason := identifiers.reason_by_name(name):
        return ColumnCandidate(left_out=reason)
    try:
        return ColumnCandidate(read_numbers(tables, name, missing))
    except InputError:
        if any(share_of_numbers(table.bytes_in(name)) > 0.5 for table in tables):
            raise
    raise Declined(
        f"privacy.public: the categories of {name} would have to be read from the rows. "
        "List them there, or put the column in data.ignore_columns."
    )
