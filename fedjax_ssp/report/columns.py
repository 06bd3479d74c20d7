"""Describes how each column of a table was read."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace

from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.encoding import Encoding

_SHOWN = 8
_MAX_NAMED = 60
_log = logging.getLogger(__name__)


def column_rows(encoding: Encoding, written: Mapping[str, str] = {}) -> list[tuple[str, str]]:
    """Return pairs of column names and how those columns were read. `written` has the text of each expression."""
    tabular = encoding.tabular
    columns = [replace(column, name=written.get(column.name, column.name)) for column in tabular.columns or ()]
    rows = [(encoding.text.column, "text")] if encoding.text.column else []
    for has_missing, how in ((False, "numbers"), (True, "numbers, with missing values")):
        if names := [column.name for column in columns if not column.categories and column.has_gaps == has_missing]:
            rows.append((_first_few(names, _MAX_NAMED), how))
    for column in columns:
        if column.categories:
            missing = ", with missing values" if column.has_gaps else ""
            rows.append((column.name, f"{len(column.categories)} categories{missing}: {_first_few(column.levels)}"))
    if encoding.arrays.constants and columns:
        constants = [columns[index].name for index, _ in encoding.arrays.constants]
        rows.append((_first_few(constants), "constant in the training data, so it has no effect"))
    if tabular.group_column == COPIES:
        rows.append(("equal inputs", "such rows stay in one split, since they may be copies of one person's row"))
    elif tabular.group_column:
        rows.append((tabular.group_column, "the group column: it identifies a person, whose rows stay in one split"))
    if binned := [column.name for column in columns if column.knots]:
        rows.append((_first_few(binned, _MAX_NAMED), "as linear splines, with knots at quantiles"))
    for name, labels in tabular.value_labels.items():
        if shown := [f"{code} is {label}" for code, label in labels.items() if code != label]:
            rows.append((name, f"has value labels: {_first_few(shown)}"))
    if (rows or encoding.labels.time_column) and (label := _label_text(encoding, written)):
        rows.append(("the label", label))
    return rows


def _label_text(encoding: Encoding, written: Mapping[str, str]) -> str | None:
    labels = encoding.labels
    negative = _first_few(labels.negative, _MAX_NAMED) if labels.negative else "anything else"
    if labels.time_column:
        event = _first_few(labels.positive) if labels.positive else "1"
        censored = negative if labels.positive else "0"
        time = written.get(labels.time_column, labels.time_column)
        return f"an event if {event}, at the time in {time}; censored if {censored}"
    if labels.positive:
        return f"positive if {_first_few(labels.positive)}; negative if {negative}"
    if not encoding.classes:
        return "a quantity"
    if encoding.label_shape:
        return None
    positive = f"; {encoding.classes[1]} is the positive one" if len(encoding.classes) == 2 else ""
    return f"{len(encoding.classes)} classes: {_first_few(encoding.classes)}{positive}"


def log_columns(encoding: Encoding, written: Mapping[str, str] = {}) -> None:
    """Log how the columns were read, and warn of each column that was left out."""
    if rows := column_rows(encoding, written):
        _log.info("How the columns were read:\n%s", "\n".join(f"  {names}: {how}" for names, how in rows))
    for name, reason in encoding.tabular.left_out.items():
        if name != encoding.tabular.group_column:
            is_a_guess = re.search("named like|looks like|dates", reason)
            advice = ", and data.categories keeps it" if is_a_guess else ""
            _log.warning("The column %s is left out: %s. data.ignore_columns settles it%s.", name, reason, advice)


def _first_few(names: list, most: int = _SHOWN) -> str:
    shown = ", ".join(str(name)[:40] for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
