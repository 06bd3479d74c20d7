"""Reads a table's labels, and refuses those that look like slips."""

import logging
import re
from collections.abc import Collection, Sequence

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.entry_errors import refuse_missing_codes
from fedjax_ssp.data.labels import find_slip
from fedjax_ssp.data.tables.cells import declared_levels, is_missing, joined, read_numbers
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import require_in_all
from fedjax_ssp.data.tables.levels import places_among
from fedjax_ssp.data.tables.missing import codes_for, line_with, says_real
from fedjax_ssp.data.tables.spelling import MISSING, MISSING_IN_TEXT, YES_OR_NO, is_among, tidied
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name, number_or_nan

_FEW = 20  # so many different numbers may be classes
_CENSORING = re.compile(r".*censor.*|(.*_)?(cens|cnsr)(_.*|\d+)?")
_log = logging.getLogger(__name__)


def _lacks(table: Table, label: str, keys: DataConfig) -> np.ndarray:
    table.require_cells(label)
    places, cells = table.distinct(label)
    words = cells.str.lower()
    has_none = words.isin(MISSING_IN_TEXT).to_numpy(bool) | is_missing(cells, codes_for(keys.missing, label))
    if label == column_name(keys.time_column or ""):  # a time of 99.90 is the code 99.9
        codes = [number_or_nan(code) for code in codes_for(keys.missing, label)]
        if codes:
            has_none |= np.isin([number_or_nan(cell) for cell in cells.tolist()], codes)
    if not (words == "+").any():
        has_none = has_none | words.isin(["-", "."]).to_numpy(bool)
    if words[~words.isin(MISSING)].str.fullmatch(r"[-+.,\d]+").all():  # among words, `none` may well be a class
        has_none = has_none | words.isin(MISSING).to_numpy(bool)
    for at in np.flatnonzero(has_none):
        has_none[at] = not is_among(cells[at], keys.positive)
    return has_none[places]


def _refuse_unknown_outcomes(table: Table, label: str, keys: DataConfig, words: Collection[str]) -> None:
    """`data.positive` makes all other labels negative, and so would count these people as healthy."""
    places, cells = table.distinct(label)
    is_negative = np.array([not is_among(cell, keys.positive) for cell in cells.tolist()])
    is_unknown = (
        is_negative & cells.str.lower().isin(words).to_numpy(bool) & ~is_missing(cells, codes_for(keys.missing, label))
    )
    if is_unknown.any() and (is_negative & ~is_unknown).any():
        advice = (
            f".\n  To leave such rows out: {line_with(keys.missing, label, cells[is_unknown].tolist())}"
            f"\n  To count them as negative: {line_with(keys.missing, label, [])}"
        )
        table.require(~is_unknown[places], label, "must be a known outcome", advice)


def labelled_rows(table: Table, label: str, keys: DataConfig, unknown_words: Collection[str]) -> Table:
    """Return the rows that have a value in the label's or the time's column."""
    if keys.positive and not says_real(keys.missing, label) and label == column_name(keys.label_column):
        _refuse_unknown_outcomes(table, label, keys, unknown_words)
    if not (rows := _lacks(table, label, keys)).any():
        return table
    if rows.all():
        raise InputError(f"{table.path}: the column {label} is empty in every row")
    said = "%s: %s rows have no %s, and are left out. The first is %s."
    _log.warning(said, table.path, f"{rows.sum():,}", label, table.place(int(rows.argmax())))
    return table.take(~rows)


def refuse_repeated_header(table: Table, label: str) -> None:
    places, cells = table.distinct(label)
    likely = cells[cells.str.lower().str.startswith(label[:1])]
    named = [at for at, cell in likely.items() if column_name(cell) == label]
    for row in np.flatnonzero(np.isin(places, named))[:9] if named else ():
        if [column_name(table.cell(row, name)) for name in table.columns] == table.columns:
            raise table.error(row, "repeats the header. Delete it, or give each table a file of its own.")


def refuse_censoring_flag(label: str, keys: DataConfig) -> None:
    """In such a column, 1 usually means that there was no event."""
    if keys.time_column and not keys.positive and _CENSORING.fullmatch(label):
        raise InputError(
            f"data.label_column: {label} is named like a censoring flag, so say which of its values is the event."
            f"\n  If 1 means censored: {config_line('data.positive', ['0'])}"
            f"\n  If 1 means the event: {config_line('data.positive', ['1'])}"
        )


def read_labels(
    tables: Sequence[Table], label: str, keys: DataConfig, detects: bool, is_strict: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes as written, or else the quantities; and the number in each, or NaN.

    Unless it `detects`, no row has a say in how another is read. `is_strict` is `Rules.obeys_declarations`.
    """
    parsed = [table.parse_numbers(label) for table in tables]
    numbers = joined([one.values for one in parsed])
    has_units = any(unit for one in parsed for unit in one.units)
    is_target = keys.task == "regression"
    declared = [table.levels[label] for table in tables if label in table.levels]
    has_classes = any(levels.is_listed or levels.codes for levels in declared)
    if is_target and has_classes:
        raise InputError(f"data.levels: {label} is the target of a regression, and has no levels")
    if keys.task == "auto" and detects and not has_classes:
        is_target = _are_quantities(tables, label, numbers, has_units) and not keys.positive
    if is_target:
        for table, one in zip(tables, parsed, strict=True):
            table.require(np.isfinite(one.values), label, "must be a number, as a regression target")
        numbers = read_numbers(tables, label, ()).values  # type: ignore[assignment]
        if detects and not says_real(keys.missing, label):
            refuse_missing_codes(tables, label, numbers, keys.missing, is_strict)
        return numbers, numbers
    y = joined([table.text(label) for table in tables])
    if declared and all(levels.is_ordered for levels in declared) and not keys.positive:
        return _ranked(tables, label, keys, y)
    if detects and not has_classes:
        _refuse_slip(tables, label, keys)
    return y, np.full(len(y), np.nan) if has_units else numbers


def _ranked(tables: Sequence[Table], label: str, keys: DataConfig, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return labels whose order is declared, and the code of each or else its place in that order."""
    levels = declared_levels(tables, label, codes_for(keys.missing, label))
    first = next(table.levels[label] for table in tables if label in table.levels)
    ranks = np.arange(len(levels), dtype=float)
    if first.codes and not first.is_listed and first.names == levels and np.isfinite(first.codes).all():
        ranks = np.array(first.codes)
    written, rows = np.unique(y, return_inverse=True)
    places = places_among(levels, written.tolist()).astype(int)
    require_in_all(tables, (places >= 0)[rows], label, f"must be one of {', '.join(levels[:12])}", "")
    if not first.is_listed:
        _refuse_yes_before_no(tables[0], label, [levels[place] for place in np.unique(places)])
    # A frame's labels keep their spelling, by which `typed_labels` finds them.
    return (np.array(levels)[places][rows] if first.is_listed else y), ranks[places][rows]


def _refuse_yes_before_no(table: Table, label: str, levels: Sequence[str]) -> None:
    """The codes then make no the positive class, and the words make it yes."""
    if [YES_OR_NO.get(level.lower()) for level in levels] == [1, 0]:
        raise InputError(
            f"{table.path}: {label} has {levels[0]!r} before {levels[1]!r}, so say which is the positive class, as "
            f"{config_line('data.positive', levels[:1])}"
        )


def read_times(table: Table, label: str, time: str, keys: DataConfig, is_strict: bool) -> np.ndarray:
    """The labels of `survival.py`, or NaN for a row that lacks its time or its event."""
    times, is_known = read_numbers([table], time, codes_for(keys.missing, time)).values, ~_lacks(table, label, keys)
    assert times is not None
    table.require(~(times < 0), time, "must not be negative")
    places, cells = table.distinct(label)
    if keys.positive:
        events = np.array([is_among(cell, keys.positive) for cell in cells.tolist()])[places]
    else:
        events = np.array(_events(table, label, cells.tolist()))[places]
        advice = ". Name the codes that mean the event in data.positive."
        table.require((events >= 0) | ~is_known, label, "must be 1 for the event and 0 for none", advice)
    if not says_real(keys.missing, time):
        # Many people are censored when a study ends, which may be long after the last event.
        refuse_missing_codes([table], time, times, keys.missing, is_strict=False)
        if is_strict:
            refuse_missing_codes([table], time, np.where(events == 1, times, np.nan), keys.missing, is_strict)
    return np.where(is_known, np.copysign(times, events - 0.5), np.nan)


def _events(table: Table, label: str, cells: Sequence[str]) -> list[int]:
    """Return 1 for each cell that means the event, 0 for none, and -1 for any other."""
    levels = table.levels.get(label)
    if not (levels and levels.codes):
        return [YES_OR_NO.get(cell.lower(), {"0": 0, "1": 1}.get(tidied(cell), -1)) for cell in cells]
    by_code = {name: int(code) for name, code in zip(levels.names, levels.codes, strict=True) if code in (0, 1)}
    _refuse_yes_before_no(table, label, sorted(by_code, key=by_code.__getitem__))
    return [by_code.get(cell, -1) for cell in cells]


def _are_quantities(tables: Sequence[Table], label: str, numbers: np.ndarray, has_units: bool) -> bool:
    is_number = np.isfinite(numbers)
    if is_number.mean() <= 0.5:
        return False
    if has_units:
        return len(np.unique(numbers)) > _FEW
    is_fraction = is_number & (numbers != np.round(numbers))
    is_rare = 0 < is_fraction.sum() <= max(1, len(numbers) // 50) and len(numbers) >= _FEW
    if is_rare and len(np.unique(numbers[~is_fraction])) <= min(_FEW, len(numbers) / 4):
        advice = ". Mend it, or set data.task to regression or classification."
        require_in_all(tables, ~is_fraction, label, "is a whole number in other rows", advice)
    return bool(is_fraction.any())


def _refuse_slip(tables: Sequence[Table], label: str, keys: DataConfig) -> None:
    rows: dict[str, int] = {}
    for places, cells in (table.distinct(label) for table in tables):
        for cell, count in zip(cells.tolist(), np.bincount(places).tolist(), strict=True):
            rows[cell] = rows.get(cell, 0) + count
    if slip := find_slip(rows, keys):
        for table in tables:
            places, cells = table.distinct(label)
            if (is_it := (cells == slip[0]).to_numpy(bool)[places]).any():
                raise table.error(int(is_it.argmax()), slip[1])
