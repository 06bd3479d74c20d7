"""What a device with a file of its own discloses about that file, and the check of what arrives."""

import math
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import MAX_NAME_LENGTH, Dataset, Form
from fedjax_ssp.data.survival import LifeTable
from fedjax_ssp.data.tables.schema.table_summary import TableSummary, are_moments, is_sound
from fedjax_ssp.data.tables.spelling import is_among

_MAX_EXAMPLES = 10**9
_MAX_NUMBERS = 10**7


class Summary(NamedTuple):
    """All that leaves a device about its file. The fields' names are sent and stored."""

    digest: str
    examples: int
    training_examples: int
    evaluated_examples: int
    test_is_held_out: bool
    columns: list[str] | None
    alphabet: str | None
    input_shape: tuple[int, ...]
    label_shape: tuple[int, ...]
    pixels: bool
    tokens: int | None
    labels: list[Any] | None  # each once; None for a regression
    label_numbers: dict[str, float]
    mean_and_variance: list[list[float]] | None
    target_mean_and_variance: tuple[float, float] | tuple[list[float], list[float]] | None
    table: TableSummary | None
    label_counts: list[int] | None  # of `labels` in training, for balanced weights or to find the rarer of two
    text_column: str | None
    vocabulary: int | None
    group_column: str | None = None
    form: Form | None = None
    life_table: LifeTable | None = None
    unlabelled: int = 0  # the rows that are left out for lack of a label, which `examples` does not count
    rounding: int = 1  # the multiple to which its counts are rounded
    value_labels: dict[str, dict[str, str]] | None = None
    event_codes: list[str] | None = None  # for survival, those of `data.positive` that some row has
    lines_left_out: dict[str, int] | None = None  # of a file of text, by the reason
    ineligible: list[int] | None = None  # see `Excluded`; `examples` does not count these rows either
    validation_examples: int | None = None  # of a table
    incomplete: int | None = None  # the training rows that a regression leaves out for a missing value


def read_summary(text: str) -> Summary:
    """Parse a summary. A device is not trusted, so raise ValueError unless some file could have this summary."""
    summary = TypeAdapter(Summary).validate_json(text)
    table = summary.table
    labels = summary.labels
    shapes = (summary.input_shape, summary.label_shape)
    moments = np.array(summary.mean_and_variance or [], float)
    if labels is not None and {type(label) for label in labels} not in ({str}, {int}, {float}, {bool}):
        raise ValueError("no file has such a summary")
    longest_label = max((len(str(label)) for label in labels or ()), default=1)
    sound = [
        len(labels or ()) * max(longest_label, math.prod(summary.label_shape), math.prod(summary.input_shape) // 10)
        <= 10 * _MAX_NUMBERS,
        1 <= summary.training_examples <= summary.examples <= _MAX_EXAMPLES
        and 0 <= summary.evaluated_examples <= summary.examples,
        summary.input_shape
        and all(len(shape) < 9 and min(shape, default=1) > 0 and math.prod(shape) <= _MAX_NUMBERS for shape in shapes),
        0 <= (summary.tokens or 0) < 2**31 and 0 <= (summary.vocabulary or 0) <= _MAX_NUMBERS,
        all(len(label) <= MAX_NAME_LENGTH if isinstance(label, str) else abs(label) < 2**63 for label in labels or ()),
        not summary.label_numbers or summary.label_numbers.keys() == set(labels or ()),
        summary.label_counts is None
        or (
            len(summary.label_counts) == len(labels or ())
            and 0 <= min(summary.label_counts) <= max(summary.label_counts) <= summary.examples
        ),
        are_moments(*moments) if len(moments) == 2 else not len(moments),
        are_moments(*summary.target_mean_and_variance or (0, 0))
        and are_moments(list(summary.label_numbers.values()), 0),
        np.shape(summary.target_mean_and_variance or (0, 0)) in ((2,), (2, math.prod(summary.label_shape))),
        (table and table.columns) == summary.columns,
        all(len(why) < 100 and 0 <= lines <= _MAX_EXAMPLES for why, lines in (summary.lines_left_out or {}).items()),
        0 <= summary.unlabelled <= _MAX_EXAMPLES and 1 <= summary.rounding <= _MAX_EXAMPLES,
        all(0 <= rows <= _MAX_EXAMPLES for rows in summary.ineligible or ()),
        0 <= (summary.validation_examples or 0) <= summary.examples,
        0 <= (summary.incomplete or 0) <= summary.training_examples,
        summary.life_table is None or summary.life_table.is_sound(),
        table is None
        or (
            table.rows == summary.training_examples and summary.input_shape == (len(table.columns),) and is_sound(table)
        ),
    ]
    if not all(sound):
        raise ValueError("no file has such a summary")
    return summary


def event_codes_in(data: Dataset, config: DataConfig) -> list[str] | None:
    """Return the codes of `data.positive` that a table of times to an event has."""
    if not config.time_column:
        return None
    return [code for code in config.positive if any(is_among(label, [code]) for label in data.labels.events)]
