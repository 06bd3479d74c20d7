"""Says how each column of a table was read."""

import logging
import re

from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.encoding import Encoding

_SHOWN = 8
_MAX_NAMED = 60
_log = logging.getLogger(__name__)


def column_rows(encoding: Encoding) -> list[tuple[str, str]]:
    """Columns, and how they were read."""
    table = encoding.table or []
    rows = [(encoding.text_column, "text")] if encoding.text_column else []
    for has_gaps, how in ((False, "numbers"), (True, "numbers, with missing values")):
        if names := [column.name for column in table if not column.categories and column.has_gaps == has_gaps]:
            rows.append((_some(names, _MAX_NAMED), how))
    for column in table:
        if column.categories:
            how = f"{len(column.categories)} categories" + ", with missing values" * column.has_gaps
            rows.append((column.name, f"{how}: {_some(column.levels)}"))
    if encoding.constants and table:
        rows.append((_some([table[at].name for at, _ in encoding.constants]), "constant in training, so of no effect"))
    if encoding.group_column == COPIES:
        rows.append((COPIES, "they stay together, since they may be copies of one person's"))
    elif encoding.group_column:
        rows.append(
            (encoding.group_column, "the group column: rows that are equal in it stay together, as one person's")
        )
    if binned := [column.name for column in table if column.knots]:
        rows.append((_some(binned, _MAX_NAMED), "as ramps between quantiles"))
    for name, labels in encoding.value_labels.items():
        if shown := [f"{code} is {label}" for code, label in labels.items() if code != label]:
            rows.append((name, f"has value labels: {_some(shown)}"))
    negative = _some(encoding.negative, _MAX_NAMED) if encoding.negative else "anything else"
    if encoding.time_column:
        event = _some(encoding.positive) if encoding.positive else "1"
        censored = negative if encoding.positive else "0"
        rows.append(
            ("the label", f"an event if {event}, at the time in {encoding.time_column}; censored if {censored}")
        )
    elif rows and encoding.positive:
        rows.append(("the label", f"positive if {_some(encoding.positive)}; negative if {negative}"))
    elif rows and encoding.classes and not encoding.label_shape:
        positive = f"; {encoding.classes[1]} is the positive one" if len(encoding.classes) == 2 else ""
        rows.append(("the label", f"{len(encoding.classes)} classes: {_some(encoding.classes)}{positive}"))
    elif rows and not encoding.classes:
        rows.append(("the label", "a quantity"))
    return rows


def log_columns(encoding: Encoding) -> None:
    if rows := column_rows(encoding):
        _log.info("How the columns were read:\n%s", "\n".join(f"  {names}: {how}" for names, how in rows))
    for name, reason in encoding.left_out.items():
        if name != encoding.group_column:
            advice = ", and data.categories keeps it" * bool(re.search("named like|looks like|dates", reason))
            _log.warning("The column %s is left out: %s. data.ignore_columns settles it%s.", name, reason, advice)


def _some(names: list, most: int = _SHOWN) -> str:
    shown = ", ".join(str(name)[:40] for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
