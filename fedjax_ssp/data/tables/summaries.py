"""How devices with files of their own agree on columns, labels and scaling, without showing an example."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.differences import differences, remark_on
from fedjax_ssp.data.dataset import MAX_NAME_LENGTH, Dataset, Examples, Form
from fedjax_ssp.data.encoding import (
    Encoding,
    pooled,
    with_columns,
    with_scaling,
    with_target_scaling,
)
from fedjax_ssp.data.federated import FederatedData, find_encoding
from fedjax_ssp.data.labels import class_weights, has_an_order
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.survival import LifeTable
from fedjax_ssp.data.tables.columns import MAX_DECLARED_CATEGORIES, TableSummary, is_constant
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.public_schema import Declared
from fedjax_ssp.data.tables.question import COLUMNS, Known
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_names

_MAX_EXAMPLES, _MAX_NUMBERS = 10**9, 10**7


class Summary(NamedTuple):
    """All that leaves a device about its file."""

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
    unlabelled: int = 0  # the rows that are left out for that, which `examples` does not count
    rounding: int = 1  # the multiple to which its counts are rounded
    value_labels: dict[str, dict[str, str]] | None = None
    event_codes: list[str] | None = None  # for survival, those of `data.positive` that some row has
    lines_left_out: dict[str, int] | None = None  # of a file of text, by the reason


def read_summary(text: str) -> Summary:
    """Raise ValueError unless a file could have it, since a device's word is not trusted."""
    one = TypeAdapter(Summary).validate_json(text)
    table, labels, shapes = one.table, one.labels, (one.input_shape, one.label_shape)
    moments = np.array(one.mean_and_variance or [], float)
    if labels is not None and {type(label) for label in labels} not in ({str}, {int}, {float}, {bool}):
        raise ValueError("no file has such a summary")
    longest_label = max((len(str(label)) for label in labels or ()), default=1)
    sound = [
        len(labels or ()) * max(longest_label, math.prod(one.label_shape), math.prod(one.input_shape) // 10)
        <= 10 * _MAX_NUMBERS,
        1 <= one.training_examples <= one.examples <= _MAX_EXAMPLES and 0 <= one.evaluated_examples <= one.examples,
        one.input_shape
        and all(len(shape) < 9 and min(shape, default=1) > 0 and math.prod(shape) <= _MAX_NUMBERS for shape in shapes),
        0 <= (one.tokens or 0) < 2**31 and 0 <= (one.vocabulary or 0) <= _MAX_NUMBERS,
        all(len(label) <= MAX_NAME_LENGTH if isinstance(label, str) else abs(label) < 2**63 for label in labels or ()),
        not one.label_numbers or one.label_numbers.keys() == set(labels or ()),
        one.label_counts is None
        or (
            len(one.label_counts) == len(labels or ())
            and 0 <= min(one.label_counts) <= max(one.label_counts) <= one.examples
        ),
        _are_moments(*moments) if len(moments) == 2 else not len(moments),
        _are_moments(*one.target_mean_and_variance or (0, 0)) and _are_moments(list(one.label_numbers.values()), 0),
        np.shape(one.target_mean_and_variance or (0, 0)) in ((2,), (2, math.prod(one.label_shape))),
        (table and table.columns) == one.columns,
        all(len(why) < 100 and 0 <= lines <= _MAX_EXAMPLES for why, lines in (one.lines_left_out or {}).items()),
        0 <= one.unlabelled <= _MAX_EXAMPLES and 1 <= one.rounding <= _MAX_EXAMPLES,
        one.life_table is None or one.life_table.is_sound(),
        table is None
        or (table.rows == one.training_examples and one.input_shape == (len(table.columns),) and is_sound(table)),
    ]
    if not all(sound):
        raise ValueError("no file has such a summary")
    return one


def is_sound(table: TableSummary) -> bool:
    rows, (counts, means, variances) = table.rows, np.array(table.moments or [[0, 0, 0]], float).T
    return all(
        [
            len(table.columns) == len(set(table.columns)) == len(table.given) > 0,
            all(0 <= given <= rows for given in table.given),
            all(0 <= count <= 2 * rows for count in counts),  # a site rounds these, whether or not it rounds `rows`
            all(set(own) <= set(table.categories.get(name, ())) for name, own in (table.orders or {}).items()),
            table.moments is None or (len(table.moments) == len(table.columns) and _are_moments(means, variances)),
            table.categories.keys() <= set(table.columns) and not table.left_out.keys() & set(table.columns),
            table.non_zero is None or (len(table.non_zero) == len(counts) and (table.non_zero <= counts).all()),
            all(len(names) <= MAX_DECLARED_CATEGORIES for names in table.categories.values()),
            all(one.is_sound() for one in (table.histograms or {}).values()),
        ]
    )


def _are_moments(means: Any, variances: Any) -> bool:
    return bool((np.abs(means) < 1e39).all() and (np.abs(variances) < 1e78).all() and np.min(variances) >= 0)


def agree(
    summaries: Mapping[str, Summary],
    config: DataConfig,
    declared: Declared | None = None,
    kept: Mapping[str, Any] | None = None,
    needs_means: bool = True,
) -> tuple[Dataset, FederatedData]:
    """Return stand-ins with the devices' shapes, sizes and encoding.

    `summaries` is keyed by how to name each file, and `kept` are fields that the encoding must have.
    """
    kept, every = kept or {}, list(summaries.values())
    stand_in, sizes = _stand_in(every, config), np.array([one.training_examples for one in every])
    stand_in = replace(stand_in, rules=kept.get("rules", Rules()))
    if stand_in.rules.obeys_declarations:
        require_event_codes([one.event_codes for one in every], config)
    if stand_in.rules.reads_literally:
        encoding = Encoding(**kept)
    elif problems := misfits(summaries) or odd_kinds(summaries) or odd_values(summaries, config):
        raise InputError("\n".join(f"{name}: {problem}" for name, problem in problems.items()))
    else:
        encoding = replace(_encoding(summaries, stand_in, config, declared, kept, needs_means), **kept)
    x, y = np.resize(stand_in.train.x, (len(stand_in.train.y), *encoding.input_shape)), stand_in.train.y
    blank = Examples(encoding.store(x), encoding.encode_labels(y, {}))
    counts = sum(summary.examples for summary in every), sum(summary.evaluated_examples for summary in every)
    is_held_out = every[0].test_is_held_out
    data = FederatedData(*blank[:2], np.arange(0), sizes, blank, None, encoding, is_held_out, *counts)
    return stand_in, replace(
        data,
        life_tables=[one.life_table for one in every if one.life_table],
        unlabelled=sum(one.unlabelled for one in every),
        rounding=max(one.rounding for one in every),
    )


def event_codes_in(data: Dataset, config: DataConfig) -> list[str] | None:
    """Return the codes of `data.positive` that a table of times to an event has."""
    if not config.time_column:
        return None
    return [code for code in config.positive if any(is_among(label, [code]) for label in data.labels.events)]


def require_event_codes(found: Sequence[list[str] | None], config: DataConfig) -> None:
    """Refuse a code that no device has, since the rows that were meant would count as censored."""
    present = {code for codes in found for code in codes or ()}
    absent = [code for code in config.positive if code not in present]
    if absent and None not in found:
        raise InputError(f"data.positive: no row of any site has the label {absent[0]!r}")


def _stand_in(every: list[Summary], config: DataConfig) -> Dataset:
    """A few blank examples, with each label."""
    first, is_regression = every[0], any(summary.labels is None for summary in every)
    labels = np.zeros(1) if is_regression else np.unique(np.concatenate([np.asarray(one.labels) for one in every]))
    y = np.resize(labels, (max(len(labels), 4), *first.label_shape))
    tokens = [summary.tokens or 0 for summary in every]
    are_codes = all(tokens) or first.alphabet
    value = np.uint8(0) if first.pixels else np.int32(max(*tokens, 1) - 1) if are_codes else np.float32(0)
    numbers = {label: number for summary in every for label, number in summary.label_numbers.items()}
    label_rows = Counter[Any]()
    for one in every:
        # Declared classes have no counts, and the later one is positive.
        label_rows.update(dict(zip(one.labels or (), one.label_counts or range(len(labels), 0, -1), strict=False)))
    return Dataset(
        Examples(np.full((len(y), *first.input_shape), value), y),
        origin="the devices' files",
        columns=first.columns,
        alphabet=first.alphabet and "".join(sorted(set().union(*(summary.alphabet or "" for summary in every)))),
        label_numbers=numbers if all(summary.label_numbers for summary in every) else {},
        digests=[summary.digest for summary in every],
        header=column_names(config.columns) or None,
        text_column=first.text_column,
        vocabulary=first.vocabulary,
        group_column=", ".join(sorted({one.group_column for one in every if one.group_column})) or None,
        label_rows=dict(label_rows),
        form=first.form,
        value_labels=_merged_value_labels(every),
        lines_left_out=dict(sum((Counter(one.lines_left_out) for one in every), Counter[str]())),
    )


def _merged_value_labels(every: list[Summary]) -> dict[str, dict[str, str]]:
    merged: dict[str, dict[str, str]] = {}
    for summary in every:
        for column, levels in (summary.value_labels or {}).items():
            merged[column] = levels | merged.get(column, {})
    return merged


def _refuse_undecided_positive(every: list[Summary], stand_in: Dataset) -> None:
    """The rarer of two classes is the positive one, and rounded counts may not show which that is."""
    rows = stand_in.labels.rows
    if len(rows) != 2 or has_an_order(list(rows)) or stand_in.labels.numbers:
        return
    doubt = sum(2 * (one.rounding // 2) for one in every)
    if doubt and max(rows.values()) - min(rows.values()) <= doubt:
        line = config_line("data.positive", [str(min(rows, key=rows.__getitem__))])
        raise InputError(
            f"data.positive: the two classes are about equally common. Name the positive one, as in {line}"
        )


def _encoding(
    summaries: Mapping[str, Summary],
    stand_in: Dataset,
    config: DataConfig,
    declared: Declared | None,
    kept: Mapping[str, Any],
    needs_means: bool,
) -> Encoding:
    every = list(summaries.values())
    first, sizes = every[0], np.array([summary.training_examples for summary in every])
    task = "next_token" if config.task == "next_token" else "classification"
    task = "regression" if any(one.labels is None for one in every) else task
    if task == "classification" and not config.positive and not declared and "classes" not in kept:
        _refuse_undecided_positive(every, stand_in)
    encoding = find_encoding(stand_in, config.model_copy(update={"task": task, "pixels": first.pixels}), own_loss=False)
    if task == "classification" and len(labels := np.unique(stand_in.train.y).tolist()) == 1:
        raise InputError(f"{stand_in.origin}: every row has the label {labels[0]!r}, so there is nothing to learn")
    encoding = replace(encoding, classes=kept.get("classes", encoding.classes))

    tables = {name: summary.table for name, summary in summaries.items() if summary.table}
    if declared and first.table:
        left_out = {name: reason for table in tables.values() for name, reason in table.left_out.items()}
        encoding = with_columns(
            encoding, declared.agreement(first.table.columns, left_out, config.standardise is not False)
        )
    elif tables:
        known = Known(dict.fromkeys(column_names([*config.categories, *config.levels]), ()), config.bins, needs_means)
        encoding = with_columns(encoding, COLUMNS.combine(tables, known))
        remark_on(tables, config)
    elif first.mean_and_variance is not None:
        mean, variance = pooled(np.array([one.mean_and_variance for one in every]), sizes)
        is_flat = len(first.input_shape) == 1 and not first.pixels
        constants = [(at, float(mean[at])) for at in np.flatnonzero(is_constant(mean, variance) & is_flat).tolist()]
        encoding = replace(with_scaling(encoding, mean, variance), constants=constants)
    if config.class_weights:
        examples = np.zeros(encoding.outputs)
        for one in every:
            np.add.at(examples, encoding.encode_labels(np.asarray(one.labels), {}), one.label_counts or 0)
        encoding = replace(encoding, class_weights=class_weights(config.class_weights, encoding.classes, examples))
    if not any(one.target_mean_and_variance for one in every):
        return encoding
    if declared:
        return with_target_scaling(encoding, *declared.target_moments())
    moments = np.broadcast_arrays(*(np.transpose(_target_moments(one)) for one in every))
    return with_target_scaling(encoding, *pooled(np.array([one.T for one in moments]), sizes))


def _target_moments(summary: Summary) -> tuple[Any, Any]:
    """A device whose targets are all whole numbers took them for classes, and told those instead."""
    if summary.target_mean_and_variance:
        return summary.target_mean_and_variance
    targets = np.array([summary.label_numbers.get(label, label) for label in summary.labels or [0]], float)
    return targets.mean(), targets.var()


def odd_values(summaries: Mapping[str, Summary], config: DataConfig) -> dict[str, str]:
    """The tables that record a column in another unit than most, or code the label otherwise."""
    tables = {name: one.table for name, one in summaries.items() if one.table}
    return differences(tables, {name: summaries[name].label_numbers.values() for name in tables}, config)


def misfits(summaries: Mapping[str, Summary]) -> dict[str, str]:
    """The files that differ from most, or from the first, and how."""

    # A column that is a feature nowhere, such as an id, need not be in every file.
    features = {name for summary in summaries.values() if summary.table for name in summary.table.columns}

    def traits(summary: Summary) -> dict[str, Any]:
        inputs = "text" if summary.alphabet else "pixels" if summary.pixels else "numbers"
        labels = summary.labels
        text_labels = labels is not None and isinstance(labels[0], str)
        return {
            "columns": summary.table and sorted(features & {*summary.table.columns, *summary.table.left_out}),
            "inputs": "a table" if summary.table else f"{inputs} of shape {summary.input_shape}",
            "labels": "text" if text_labels and not summary.label_numbers else "numbers",
            "label shapes": () if np.prod(summary.label_shape) == 1 else summary.label_shape,
            "files": summary.form,
            "tokens": (summary.text_column, summary.vocabulary),
            "means": bool(summary.table.moments) if summary.table else np.shape(summary.mean_and_variance or ()),
        }

    found = {name: traits(summary) for name, summary in summaries.items()}
    everyone = list(found.values())
    usual = max(everyone, key=everyone.count)
    problems = {}
    for name, own in found.items():
        ours, theirs = (set(one["columns"] or ()) for one in (own, usual))
        if ours and theirs and ours != theirs:
            lacks = theirs - ours
            problem = (
                f"no column {min(lacks)}, which other files have"
                if lacks
                else f"other files lack its column {min(ours - theirs)}"
            )
            problems[name] = f"{problem}. Give every table the same columns, or see data.ignore_columns."
        elif trait := next((trait for trait in own if own[trait] != usual[trait]), None):
            problems[name] = f"its {trait} are {own[trait]}, but those of other files are {usual[trait]}"
    return problems


def odd_kinds(summaries: Mapping[str, Summary]) -> dict[str, str]:
    """The tables that have text where most have numbers, or the other way round."""
    kinds = {name: _is_text(summary) for name, summary in summaries.items()}
    problems: dict[str, str] = {}
    for column in {column for own in kinds.values() for column in own}:
        is_text = {name: own[column] for name, own in kinds.items() if column in own}
        is_text |= {name: True for name, one in summaries.items() if one.table and column in one.table.left_out}
        usual = statistics.mode(is_text.values())
        problems |= {name: _other_kind(column, not usual) for name, own in is_text.items() if own != usual}
    with_quantities = [name for name, one in summaries.items() if one.labels is None]
    if 2 * len(with_quantities) < sum(len(one.labels or ()) == 2 for one in summaries.values()) + len(with_quantities):
        problems |= dict.fromkeys(
            with_quantities, "its labels are quantities, but those of other files are two classes"
        )
    return problems


def misfit_with(agreed: Encoding, summary: Summary) -> str | None:
    """Why a file cannot be read in an encoding that has been fixed."""
    is_text, columns = _is_text(summary), set(summary.columns or ())
    left_out = summary.table.left_out if summary.table else {}
    for column in agreed.tabular.columns or ():
        if column.name in left_out and (agreed.rules.reads_literally or column.categories is None):
            return f"it holds back the column {column.name}, since {left_out[column.name]}. See --allow-column."
        if column.name not in (*columns, *left_out):
            return f"it has no usable column {column.name}"
        if not agreed.rules.reads_literally and is_text.get(column.name) == (column.categories is None):
            return _other_kind(column.name, is_text[column.name])
    if bool(agreed.tabular.columns) != bool(summary.table) or not (
        agreed.table or agreed.input_shape == summary.input_shape
    ):
        return f"its examples have shape {summary.input_shape}, but the run's have {agreed.input_shape}"
    if set(summary.alphabet or "") - set(agreed.text.alphabet or "") or (summary.tokens or 0) > (
        agreed.text.tokens or 2**31
    ):
        return "it has characters or codes that the run's other files have not"
    if agreed.form != summary.form:
        return f"its examples are {summary.form or 'arrays'}, but the run's are {agreed.form or 'arrays'}"
    if agreed.images.pixels != summary.pixels and not agreed.rules.reads_literally:
        return "one of it and the run has pixels up to 255, and the other has not. See data.pixels."
    if agreed.classes and summary.labels is None:
        return "its labels are quantities, but the run's are classes"
    if unknown := [label for label in summary.labels or () if agreed.classes and not agreed.knows(label)]:
        classes = ", ".join(map(str, (agreed.classes or [])[:12]))
        return f"it has the label {unknown[0]!r}, but the classes are fixed as {classes}"
    return None


def _is_text(summary: Summary) -> dict[str, bool]:
    """Of each column that is not empty."""
    table = summary.table
    return (
        {name: name in table.categories for name, given in zip(table.columns, table.given, strict=True) if given}
        if table
        else {}
    )


def _other_kind(column: str, is_text: bool) -> str:
    ours, theirs = ("text", "numbers") if is_text else ("numbers", "text")
    return f"its column {column} holds {ours}, but in other tables it holds {theirs}. Code it alike."
