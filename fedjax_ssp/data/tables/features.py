"""Reads the columns beside a table's label, and sets aside those that are no features."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.data.checks import identifiers
from fedjax_ssp.data.tables.cells import Read, read_categories, read_column, read_numbers
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.numbers import share_of_numbers
from fedjax_ssp.data.tables.schema.column import FREE_TEXT, MAX_DECLARED_CATEGORIES, is_free_text
from fedjax_ssp.data.threads import in_threads
from fedjax_ssp.errors import Declined, InputError

_FEW_CLASSES = 10


class Feature(NamedTuple):
    read: Read = Read(None)
    left_out: str | None = None  # why

    @property
    def is_held_back(self) -> bool:
        return self.left_out not in (None, FREE_TEXT)


def detected(tables: Sequence[Table], name: str, missing: Sequence[str]) -> Feature:
    """By its name and its values."""
    if reason := identifiers.reason_by_name(name):
        for table in (table for table in tables if name in table.cells and reason != identifiers.DATES):
            table.has_repeats(name)  # the search for people needs it, and here other columns are read meanwhile
        return Feature(left_out=reason)
    if identifiers.holds_dates(tables, name):
        return Feature(left_out=identifiers.DATES)
    read = read_column(tables, name, missing)
    if read.values is None:
        largest = max(tables, key=lambda table: len(table.cells))
        is_diverse = identifiers.has_many_values(np.where(largest.cells[name] == "", np.nan, largest.distinct(name)[0]))
        return Feature(left_out=identifiers.MANY_VALUES if is_diverse else FREE_TEXT)
    if read.categories is None:
        return Feature(read)
    if identifiers.has_many_values(read.values):
        return Feature(left_out=identifiers.MANY_VALUES)
    is_free = is_free_text(len(read.categories), int(np.isfinite(read.values).sum()))
    return Feature(left_out=FREE_TEXT) if is_free else Feature(read)


def reason_to_hold_back(tables: Sequence[Table], name: str) -> str | None:
    """Of a column that is not read as a feature, so that a slip in it does no harm."""
    try:
        feature = detected(tables, name, ())
    except InputError:
        return None
    return feature.left_out if feature.is_held_back else None


def as_categories(tables: Sequence[Table], name: str, missing: Sequence[str], mends_case: bool = True) -> Feature:
    if (read := read_categories(tables, name, missing, mends_case)).values is None:
        raise InputError(f"data.categories: {name} has more values than the limit of {MAX_DECLARED_CATEGORIES:,}")
    return Feature(read)


def as_label(tables: Sequence[Table], name: str, missing: Sequence[str]) -> Feature:
    """To be described. A few different ones are classes, whatever they look like."""
    if len({cell for table in tables for cell in table.distinct(name)[1][: 2 * _FEW_CLASSES]}) <= _FEW_CLASSES:
        return as_categories(tables, name, missing)
    return detected(tables, name, missing)


def as_declared(tables: Sequence[Table], name: str, missing: Sequence[str], categories: Collection[str]) -> Feature:
    """By its name and by `privacy.public`, where nothing may be detected from the values."""
    if name in categories:
        return as_categories(tables, name, missing, mends_case=False)
    if reason := identifiers.reason_by_name(name):
        return Feature(left_out=reason)
    try:
        return Feature(read_numbers(tables, name, missing))
    except InputError:
        if any(share_of_numbers(table.bytes_in(name)) > 0.5 for table in tables):
            raise
    raise Declined(
        f"privacy.public: the categories of {name} would have to be read from the rows. "
        "List them there, or put the column in data.ignore_columns."
    )


def each_column(names: Sequence[str], rows: int, read: Callable[[str], Feature]) -> dict[str, Feature]:
    order = sorted(names, key=lambda name: not identifiers.reason_by_name(name))  # ids take longest
    found = dict(zip(order, in_threads(read, order, rows), strict=True))
    return {name: found[name] for name in names}
