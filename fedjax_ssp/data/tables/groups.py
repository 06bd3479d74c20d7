"""Decides which rows belong together: those of one person, and those of one device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_ssp.data.checks import guesses, identifiers
from fedjax_ssp.data.checks.copies import COPIES, copied_files, has_copies, may_have_copies
from fedjax_ssp.data.checks.findings import Finding, enforce
from fedjax_ssp.data.dataset import TableInfo
from fedjax_ssp.data.hashing import hashes_by_columns, row_hashes, scrambled, value_hashes
from fedjax_ssp.data.tables.formats.table import Table, by_table, first_violation
from fedjax_ssp.data.tables.people import NOBODY, GroupSearch, person_ids
from fedjax_ssp.data.tables.plan import ReadingPlan, Tables, TableSet
from fedjax_ssp.errors import InputError

_ADVICE = (
    'Name the column whose equal values are one person in data.group_column, or set that to "none" if the rows are '
    "independent. A column that is a feature goes in data.categories."
)
_ADVICE_AT_A_SITE = (
    "At a site, data.group_column and data.categories are settled by its own flags: --group-column NAME names the "
    "column whose equal values are one person, --group-column none says that the rows are independent, and "
    "--allow-column NAME makes a column a feature."
)


class Group(NamedTuple):
    """The column whose equal values are one person."""

    column: str | None
    is_trusted: bool = False  # whether a site knows from its own flag or table that the column names its people
    unread_ids: Sequence[str] = ()  # ignored columns that would have been candidates


class PersonIds(NamedTuple):
    ids: np.ndarray | None = None  # a hash for each row; None if each row is a different person
    column: str | None = None  # from which they come, or `COPIES`


def find_group(
    plan: ReadingPlan, tables: TableSet, devices: np.ndarray | None, reasons: Mapping[str, str], set_aside: set[str]
) -> Group:
    """Return the group column. `reasons` has the identifier columns, and `devices` each training row's device."""
    consent = plan.consent
    if plan.group_setting is not None:
        return Group(plan.group, is_trusted=bool(consent and plan.group))
    if tables.unfiltered:  # among the eligible rows alone, one person's visits could pass for several people
        tables = tables.unfiltered
        devices = np.concatenate([devices_named(plan, name, table) for name, table in tables.train.items()])
    device_numbers = np.zeros(tables.rows, int)
    device_numbers[tables.training_rows :] = -1
    if devices is not None and not consent:
        device_numbers[: tables.training_rows] = pd.factorize(devices)[0]
    if consent:
        search = GroupSearch(tables.all, reasons, consent.ignored, device_numbers, _ADVICE_AT_A_SITE)
    else:
        search = GroupSearch(tables.all, reasons, plan.ignored, device_numbers, _ADVICE)

    remaining = {name: reason for name, reason in reasons.items() if name not in set_aside}
    unread_ids = []
    if set_aside and not any(map(identifiers.names_a_person, remaining)):
        unread_ids = [name for name in search.likely() if name in set_aside]
        enforce(guesses.unread_ids(unread_ids))
    search = search._replace(reasons=remaining)
    column = search.by_names(plan.group) if plan.public else search.by_values(plan.group)
    enforce(guesses.guessed_group(plan, column))
    is_trusted = column is not None and not (plan.has_coordinators_names or identifiers.names_a_visit(column))
    return Group(column or plan.group, is_trusted, unread_ids)


def find_people(
    plan: ReadingPlan, tables: TableSet, group: str | None, inputs: Sequence[np.ndarray], info: TableInfo, y: np.ndarray
) -> PersonIds:
    """Return each row's person. Without a group column, rows that are copies of each other count as one person."""
    if plan.group_setting == "none" or (plan.public and not group):
        return PersonIds()
    named = dict(zip(info.names or (), inputs, strict=False))  # tokens have no names
    if len(tables.all) == 1 and not group and not (named and may_have_copies(named, info.categories)):
        return PersonIds()
    hashes = hashes_by_columns(named, info.categories) if named else row_hashes(np.stack(inputs, 1), None, {})
    if len(tables.all) > 1:
        whole_rows = hashes if y.ndim > 1 else scrambled(hashes, value_hashes(y))
        enforce(copied_files([table.path for table in tables.all], by_table(tables.all, whole_rows)))
    if group:
        ids = person_ids(tables.all, group)
        enforce(_people_in_both(tables, group, ids))
        return PersonIds(np.where(ids == NOBODY, hashes, ids), group)
    details = _separate_details(plan, named, info.categories)
    if details and has_copies(details, hashes[: tables.training_rows]):
        enforce(guesses.copied_rows(plan, tables, details, hashes, y))
        return PersonIds(hashes, COPIES)
    return PersonIds()


def _separate_details(
    plan: ReadingPlan, features: Mapping[str, np.ndarray], categories: Mapping[str, list[str]]
) -> list[np.ndarray]:
    """Return the features, with those that come from one column as one. Equal ages have equal squares too."""
    variables = plan.config.expressions.variables
    if not variables:
        return list(features.values())
    related: dict[frozenset[str], list[str]] = {}  # the features' names, by the columns behind them
    for name in features:
        columns = frozenset(variables.raw_columns([name]))
        shared = [others for others in related if others & columns]
        related[columns.union(*shared)] = [name, *(other for others in shared for other in related.pop(others))]
    return [hashes_by_columns({name: features[name] for name in names}, categories) for names in related.values()]


def _people_in_both(tables: TableSet, group: str, ids: np.ndarray) -> Iterator[Finding]:
    """Find a test row of someone who is in the training data."""
    if not tables.test:
        return
    is_shared = np.isin(ids, ids[: tables.training_rows]) & (ids != NOBODY)
    is_shared[: tables.training_rows] = False
    advice = (
        ". Keep each person's rows in one of the two. If equal ids are different people there, number them apart, "
        'or set data.group_column to "none".'
    )
    if message := first_violation(
        tables.all, ~is_shared, group, "must name nobody who is in the training data", advice
    ):
        yield Finding("person in both", message)


def row_devices(plan: ReadingPlan, tables: Tables) -> np.ndarray | None:
    """Return each row's device: its file's name, or else its cell in the device's column. None if nothing says."""
    if not tables:
        return None
    if _files_are_devices(plan, tables):
        return np.repeat(np.array(list(tables), str), [len(table.cells) for table in tables.values()])
    if any(plan.device not in table.cells for table in tables.values()):
        return None
    return np.concatenate([table.text(plan.device) for table in tables.values()])


def devices_named(plan: ReadingPlan, file: str | None, table: Table) -> np.ndarray:
    """Return each row's device, or the empty name. Unlike a row that is used, one that is left out need name none."""
    if file is not None and not plan.keys.device_column:
        return np.full(len(table.cells), file, object)
    if plan.device not in table.cells:
        return np.full(len(table.cells), "", object)
    places, names = table.distinct(plan.device)
    return names.to_numpy(object).take(places)


def require_one_device_a_file(plan: ReadingPlan, tables: Tables) -> None:
    """Refuse a device's file whose column `device` has several values, which would be lost."""
    column = plan.device
    if not _files_are_devices(plan, tables) or column in plan.ignored:
        return
    for table in tables.values():
        if column in table.cells and table.cells[column].nunique() > 1:
            raise InputError(
                f"{table.path}: its column {column} has several values, but the file is one device. Rename it if "
                "it is a feature, set data.device_column if it names the devices, or put it in data.ignore_columns."
            )


def _files_are_devices(plan: ReadingPlan, tables: Tables) -> bool:
    return None not in tables and not plan.keys.device_column
