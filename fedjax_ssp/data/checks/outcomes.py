"""Checks on a table's label column."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.findings import Finding
from fedjax_ssp.data.checks.label_spelling import find_mistyped
from fedjax_ssp.data.tables.cells import is_missing
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.formats import Table
from fedjax_ssp.data.tables.missing import line_with, says_real
from fedjax_ssp.data.tables.spelling import is_among

_CENSORING = re.compile(r".*censor.*|(.*_)?(cens|cnsr)(_.*|\d+)?")


def censoring_flag(label: str, keys: DataConfig) -> Iterator[Finding]:
    """Find an event column that is named like a censoring flag, in which 1 usually means that there was no event."""
    if keys.time_column and not keys.positive and _CENSORING.fullmatch(label):
        yield Finding(
            "censoring flag",
            f"data.label_column: {label} is named like a censoring flag, so say which of its values is the event."
            f"\n  If 1 means censored: {config_line('data.positive', ['0'])}"
            f"\n  If 1 means the event: {config_line('data.positive', ['1'])}",
        )


def unknown_outcomes(table: Table, label: str, keys: DataConfig, words: Collection[str]) -> Iterator[Finding]:
    """Find labels among these `words`, such as `pending`, that `data.positive` would count as negative."""
    if not keys.positive or says_real(keys.missing, label):
        return
    places, cells = table.distinct(label)
    is_negative = np.array([not is_among(cell, keys.positive) for cell in cells.tolist()])
    is_left_out = is_missing(cells, table.missing_codes(keys.missing, label))
    is_unknown = is_negative & cells.str.lower().isin(words).to_numpy(bool) & ~is_left_out
    if is_unknown.any() and (is_negative & ~is_unknown).any():
        advice = (
            f".\n  To leave such rows out: {line_with(keys.missing, label, cells[is_unknown].tolist())}"
            f"\n  To count them as negative: {line_with(keys.missing, label, [])}"
        )
        row = int(is_unknown[places].argmax())
        yield Finding("unknown outcome", table.violation(row, label, "must be a known outcome", advice))


def unlabelled_rows(table: Table, column: str, lacks_value: np.ndarray) -> Iterator[Finding]:
    """Warn of the rows that are left out because they have no label, or no time."""
    if lacks_value.any():
        first = table.place(int(lacks_value.argmax()))
        message = f"{table.path}: {lacks_value.sum():,} rows have no {column}, and are left out. The first is {first}."
        yield Finding("unlabelled rows", message)


def mistyped_label(tables: Sequence[Table], label: str, keys: DataConfig) -> Iterator[Finding]:
    """Find the first row whose label looks like a data-entry error."""
    rows: Counter[str] = Counter()
    for table in tables:
        places, cells = table.distinct(label)
        for cell, count in zip(cells.tolist(), np.bincount(places).tolist(), strict=True):
            rows[cell] += count
    if not (found := find_mistyped(rows, keys)):
        return
    mistyped, problem = found
    for table in tables:
        places, cells = table.distinct(label)
        if (has_it := (cells == mistyped).to_numpy(bool)[places]).any():
            yield Finding("mistyped label", table.located(int(has_it.argmax()), problem))
