"""Reads a table's labels: classes, a regression's targets, or times to an event."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks import outcomes
from fedjax_ssp.data.checks.findings import enforce
from fedjax_ssp.data.tables.cells import declared_levels, is_missing, joined, read_numbers
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.formats.table import require_in_all
from fedjax_ssp.data.tables.levels import places_among
from fedjax_ssp.data.tables.plan import ReadingPlan
from fedjax_ssp.data.tables.spelling import MISSING, MISSING_IN_TEXT, YES_OR_NO, is_among, tidied
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name, number_or_nan

_FEW = 20  # so many different numbers may be classes


class Labels(NamedTuple):
    y: np.ndarray  # classes as they are written, or numbers
    numbers: np.ndarray  # the number or the rank of each label, or NaN


NO_LABELS = Labels(np.zeros(0), np.array([np.nan]))


def labelled_rows(table: Table, column: str, keys: DataConfig) -> Table:
    """Return the rows that have a value in the label's or the time's column."""
    lacks_value = _lacks_value(table, column, keys)
    if lacks_value.all():
        raise InputError(f"{table.path}: the column {column} is empty in every row")
    enforce(outcomes.unlabelled_rows(table, column, lacks_value))
    return table.take(~lacks_value) if lacks_value.any() else table


def _lacks_value(table: Table, column: str, keys: DataConfig) -> np.ndarray:
    table.require_cells(column)
    places, cells = table.distinct(column)
    words = cells.str.lower()
    codes = table.missing_codes(keys.missing, column)
    lacks = words.isin(MISSING_IN_TEXT).to_numpy(bool) | is_missing(cells, codes)
    if codes and column == column_name(keys.time_column or ""):  # a time of 99.90 is the code 99.9
        lacks |= np.isin([*map(number_or_nan, cells.tolist())], [*map(number_or_nan, codes)])
    if not (words == "+").any():
        lacks |= words.isin(["-", "."]).to_numpy(bool)
    if words[~words.isin(MISSING)].str.fullmatch(r"[-+.,\d]+").all():  # among words, `none` may well be a class
        lacks |= words.isin(MISSING).to_numpy(bool)
    for at in np.flatnonzero(lacks):
        lacks[at] = not is_among(cells[at], keys.positive)
    return lacks[places]


def read_labels(plan: ReadingPlan, tables: Sequence[Table], label: str) -> Labels:
    """Return the classes as they are written, or else a regression's targets."""
    keys = plan.keys
    parsed = [table.parse_numbers(label) for table in tables]
    numbers = joined([column.values for column in parsed])
    has_units = any(unit for column in parsed for unit in column.units)
    is_target = keys.task == "regression"
    declared = [table.levels[label] for table in tables if label in table.levels]
    has_classes = any(levels.is_listed or levels.codes for levels in declared)
    if is_target and has_classes:
        raise InputError(f"data.levels: {label} is the target of a regression, and has no levels")
    if keys.task == "auto" and plan.compares_labels and not has_classes:
        is_target = _are_quantities(tables, label, numbers, has_units) and not keys.positive
    if is_target:
        require_in_all(tables, np.isfinite(numbers), label, "must be a number, as a regression target", "")
        targets = read_numbers(tables, label, ()).values
        assert targets is not None
        return Labels(targets, targets)
    y = joined([table.text(label) for table in tables])
    if declared and all(levels.is_ordered for levels in declared) and not keys.positive:
        return _ranked(tables, label, keys, y)
    if plan.compares_labels and not has_classes and label not in tables[0].computed:
        enforce(outcomes.mistyped_label(tables, label, keys))
    return Labels(y, np.full(len(y), np.nan) if has_units else numbers)


def _ranked(tables: Sequence[Table], label: str, keys: DataConfig, y: np.ndarray) -> Labels:
    """Return labels whose order is declared, and the code of each or else its place in that order."""
    levels = declared_levels(tables, label, tables[0].missing_codes(keys.missing, label))
    first = next(table.levels[label] for table in tables if label in table.levels)
    ranks = np.arange(len(levels), dtype=float)
    if first.codes and not first.is_listed and first.names == levels and np.isfinite(first.codes).all():
        ranks = np.array(first.codes)
    written, rows = np.unique(y, return_inverse=True)
    places = places_among(levels, written.tolist()).astype(int)
    require_in_all(tables, (places >= 0)[rows], label, f"must be one of {', '.join(levels[:12])}", "")
    if not first.is_listed:
        _refuse_yes_before_no(tables[0], label, [levels[place] for place in np.unique(places)])
    # A frame's labels keep their spelling, by which `LabelInfo.typed` finds them.
    return Labels(np.array(levels)[places][rows] if first.is_listed else y, ranks[places][rows])


def _refuse_yes_before_no(table: Table, label: str, levels: Sequence[str]) -> None:
    """Refuse the levels yes and no in that order. The order would make no the positive class, and the words yes."""
    if [YES_OR_NO.get(level.lower()) for level in levels] == [1, 0]:
        raise InputError(
            f"{table.path}: {label} has {levels[0]!r} before {levels[1]!r}, so say which is the positive class, as "
            f"{config_line('data.positive', levels[:1])}"
        )


def read_times(table: Table, label: str, time: str, keys: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the times, and the labels that `data/survival.py` describes. A row that lacks its event has NaN there."""
    times = read_numbers([table], time, table.missing_codes(keys.missing, time)).values
    assert times is not None
    is_known = ~_lacks_value(table, label, keys)
    table.require(~(times < 0), time, "must not be negative")
    places, cells = table.distinct(label)
    if keys.positive:
        events = np.array([is_among(cell, keys.positive) for cell in cells.tolist()])[places]
    else:
        events = np.array(_events(table, label, cells.tolist()))[places]
        advice = ". Name the codes that mean the event in data.positive."
        table.require((events >= 0) | ~is_known, label, "must be 1 for the event and 0 for none", advice)
    return times, np.where(is_known, np.copysign(times, events - 0.5), np.nan)


def _events(table: Table, label: str, cells: Sequence[str]) -> list[int]:
    """Return 1 for each cell that means the event, 0 for none, and -1 for any other."""
    levels = table.levels.get(label)
    if not (levels and levels.codes):
        return [YES_OR_NO.get(cell.lower(), {"0": 0, "1": 1}.get(tidied(cell), -1)) for cell in cells]
    by_code = {name: int(code) for name, code in zip(levels.names, levels.codes, strict=True) if code in (0, 1)}
    _refuse_yes_before_no(table, label, sorted(by_code, key=by_code.__getitem__))
    return [by_code.get(cell, -1) for cell in cells]


def _are_quantities(tables: Sequence[Table], label: str, numbers: np.ndarray, has_units: bool) -> bool:
    """Return whether the labels are a regression's targets. Refuse a stray fraction among a few whole numbers."""
    is_number = np.isfinite(numbers)
    if is_number.mean() <= 0.5:
        return False
    if has_units:
        return len(np.unique(numbers)) > _FEW
    is_fraction = is_number & (numbers != np.round(numbers))
    if label in tables[0].computed:
        return bool(is_fraction.any())
    is_rare = 0 < is_fraction.sum() <= max(1, len(numbers) // 50) and len(numbers) >= _FEW
    if is_rare and len(np.unique(numbers[~is_fraction])) <= min(_FEW, len(numbers) / 4):
        advice = ". Correct it, or set data.task to regression or classification."
        require_in_all(tables, ~is_fraction, label, "is a whole number in other rows", advice)
    return bool(is_fraction.any())
