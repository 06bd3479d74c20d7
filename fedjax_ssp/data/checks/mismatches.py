"""Finds the devices whose files cannot be used together, from their summaries.

Each function returns, by the name of a file, why that file does not fit.
"""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.codings import are_of_two_kinds, are_words
from fedjax_ssp.data.checks.differences import blocking_differences
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.shared_labels import in_shared_labels, summary_in


def layout_mismatches(summaries: Mapping[str, Summary]) -> dict[str, str]:
    """Return the files whose columns, shapes or kind of data differ from those of most files, or of the first."""
    summaries = in_shared_labels(summaries)
    # A column that is a feature nowhere, such as an id, need not be in every file.
    features = {name for summary in summaries.values() if summary.table for name in summary.table.columns}
    layouts = {name: _layout(summary, features) for name, summary in summaries.items()}
    all_layouts = list(layouts.values())
    usual = max(all_layouts, key=all_layouts.count)
    usual_columns = set(usual["columns"] or ())
    advice = "Give every table the same columns, or see data.ignore_columns."
    problems = {}
    for name, layout in layouts.items():
        columns = set(layout["columns"] or ())
        if columns and usual_columns - columns:
            problems[name] = f"no column {min(usual_columns - columns)}, which other files have. {advice}"
        elif usual_columns and columns - usual_columns:
            problems[name] = f"other files lack its column {min(columns - usual_columns)}. {advice}"
        elif trait := next((trait for trait in layout if layout[trait] != usual[trait]), None):
            problems[name] = f"its {trait} are {layout[trait]}, but those of other files are {usual[trait]}"
    return problems


def _layout(summary: Summary, features: set[str]) -> dict[str, Any]:
    """Return what all files must have in common, by the words that a message uses for it."""
    inputs = "text" if summary.alphabet else "pixels" if summary.pixels else "numbers"
    has_text_labels = summary.labels is not None and isinstance(summary.labels[0], str)
    return {
        "columns": summary.table and sorted(features & {*summary.table.columns, *summary.table.left_out}),
        "inputs": "a table" if summary.table else f"{inputs} of shape {summary.input_shape}",
        "labels": "text" if has_text_labels and not summary.label_numbers else "numbers",
        "label shapes": () if np.prod(summary.label_shape) == 1 else summary.label_shape,
        "files": summary.form,
        "tokens": (summary.text_column, summary.vocabulary),
        "means": bool(summary.table.moments) if summary.table else np.shape(summary.mean_and_variance or ()),
    }


def kind_mismatches(summaries: Mapping[str, Summary]) -> dict[str, str]:
    """Return the tables that have text where most have numbers, or the other way round."""
    kinds = {name: _is_text(summary) for name, summary in in_shared_labels(summaries).items()}
    problems: dict[str, str] = {}
    for column in dict.fromkeys(column for columns in kinds.values() for column in columns):
        is_text = {name: columns[column] for name, columns in kinds.items() if column in columns}
        is_text |= {name: True for name, file in summaries.items() if file.table and column in file.table.left_out}
        usual = statistics.mode(is_text.values())
        problems |= {name: _other_kind(column, not usual) for name, kind in is_text.items() if kind != usual}
    with_quantities = [name for name, file in summaries.items() if file.labels is None]
    if len(with_quantities) < sum(len(file.labels or ()) == 2 for file in summaries.values()):
        problem = "its labels are quantities, but those of other files are two classes"
        problems |= dict.fromkeys(with_quantities, problem)
    return problems


def value_mismatches(summaries: Mapping[str, Summary], config: DataConfig) -> dict[str, str]:
    """Return the tables that record a column in another unit than most, or that code the label otherwise."""
    summaries = in_shared_labels(summaries)
    tables = {name: file.table for name, file in summaries.items() if file.table}
    return blocking_differences(tables, {name: summaries[name].label_numbers.values() for name in tables}, config)


def mismatch_with(agreed: Encoding, summary: Summary) -> str | None:
    """Return why one file cannot be read in an encoding that is already fixed, or None if it can."""
    summary = summary_in(agreed.tabular.value_labels, summary)
    is_text = _is_text(summary)
    left_out = summary.table.left_out if summary.table else {}
    present = {*(summary.columns or ()), *left_out}
    columns = agreed.tabular.columns or []
    is_literal = agreed.rules.reads_literally
    for column in columns:
        if column.name in left_out and (is_literal or column.categories is None):
            return f"it does not disclose the column {column.name}, since {left_out[column.name]}. See --allow-column."
        if column.name not in present:
            return f"it has no usable column {column.name}"
        if not is_literal and is_text.get(column.name) == (column.categories is None):
            return _other_kind(column.name, is_text[column.name])
        if summary.table and column.name not in (summary.value_labels or ()) and not is_literal:
            levels, known = summary.table.categories.get(column.name, []), column.categories or []
            if len(levels) > 1 and are_of_two_kinds(levels, known):
                return _other_kind(column.name, are_words(levels))
    if bool(columns) != bool(summary.table) or not (columns or agreed.input_shape == summary.input_shape):
        return f"its examples have shape {summary.input_shape}, but the run's have {agreed.input_shape}"
    has_other_characters = set(summary.alphabet or "") - set(agreed.text.alphabet or "")
    if has_other_characters or (summary.tokens or 0) > (agreed.text.tokens or 2**31):
        return "it has characters or codes that the run's other files have not"
    if agreed.form != summary.form:
        return f"its examples are {summary.form or 'arrays'}, but the run's are {agreed.form or 'arrays'}"
    if agreed.images.pixels != summary.pixels and not is_literal:
        return "one of it and the run has pixels up to 255, and the other has not. See data.pixels."
    if agreed.classes and summary.labels is None:
        return "its labels are quantities, but the run's are classes"
    if unknown := [label for label in summary.labels or () if agreed.classes and not agreed.knows(label)]:
        classes = ", ".join(map(str, (agreed.classes or [])[:12]))
        return f"it has the label {unknown[0]!r}, but the classes are fixed as {classes}"
    return None


def _is_text(summary: Summary) -> dict[str, bool]:
    """Return for each column that is not empty whether it holds categories."""
    table = summary.table
    if not table:
        return {}
    return {name: name in table.categories for name, given in zip(table.columns, table.given, strict=True) if given}


def _other_kind(column: str, is_text: bool) -> str:
    here, elsewhere = ("text", "numbers") if is_text else ("numbers", "text")
    recode = f"as a site can with fedjax-ssp policy --recode {column} OWN=THEIRS"
    return f"its column {column} holds {here}, but in other tables it holds {elsewhere}. Code it alike, {recode}."
