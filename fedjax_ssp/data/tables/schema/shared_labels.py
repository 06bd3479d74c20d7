"""Lends one site's value labels to the sites that have bare codes, as the reader does among the files of a folder.

The coordinator writes the sites' summaries in the labels. Each site then writes its own rows in those that were agreed.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.data.checks.codings import (
    Coding,
    Labels,
    are_codes,
    in_order_of_codes,
    level_of,
    require_one_coding,
    shared_value_labels,
)
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.disclosure.cells import MAX_CODES, People
from fedjax_ssp.errors import Declined
from fedjax_ssp.inputs.text import column_name, number_or_nan


def require_matching_levels(summaries: Mapping[str, Summary], keys: DataConfig) -> None:
    """Refuse a column of categories, or a label, that the sites' value labels do not match up."""
    label = column_name(keys.label_column)
    by_column: dict[str, dict[str, Coding]] = {}
    for site, summary in summaries.items():
        if not (table := summary.table):
            continue
        levels: dict[str, list[str] | None] = {
            column: table.categories.get(column)
            for column, given in zip(table.columns, table.given, strict=True)
            if given
        }
        if summary.labels:
            levels[label] = [*map(str, summary.labels)]
        for column, named in levels.items():
            by_column.setdefault(column, {})[site] = Coding(named, (summary.value_labels or {}).get(column, {}))
    for column, sites in by_column.items():
        # Numbers beside plain text are `kind_mismatches`.
        if any(coding.labels for coding in sites.values()) or all(c.levels is not None for c in sites.values()):
            require_one_coding(column, sites, keys)


def in_shared_labels(summaries: Mapping[str, Summary]) -> dict[str, Summary]:
    """Return the summaries as they would be if each site had the others' value labels."""
    shared = shared_value_labels([summary.value_labels or {} for summary in summaries.values()])
    return {site: summary_in(shared, summary) for site, summary in summaries.items()}


def summary_in(shared: Mapping[str, Labels], summary: Summary) -> Summary:
    if not (shared and summary.table):
        return summary
    own = summary.value_labels or {}
    summary = summary._replace(table=table_in(shared, summary.table, own))
    assert summary.table
    # The one labelled column that is no feature is the label's.
    label = next((name for name in shared if name not in (*summary.table.columns, *summary.table.left_out)), None)
    if label is None or label in own or not summary.labels:
        return summary
    classes = {written: _class_of(str(written), shared[label]) for written in summary.labels}
    counts = Counter[str]()
    for level, rows in zip(classes.values(), summary.label_counts or (), strict=False):
        counts[level] += rows
    labels = list(dict.fromkeys(classes.values()))
    return summary._replace(
        labels=labels,
        label_numbers=_numbers_of(classes, summary.label_numbers, shared[label]),
        label_counts=summary.label_counts and [counts[level] for level in labels],
    )


def table_in(shared: Mapping[str, Labels], table: TableSummary, own: Mapping[str, Labels]) -> TableSummary:
    """Return a site's columns with its bare codes as levels. `own` are the site's own value labels."""
    borrowed = {name: labels for name, labels in shared.items() if labels and name in table.columns and name not in own}
    if not borrowed:
        return table
    categories, orders = dict(table.categories), dict(table.orders or {})
    for name, labels in borrowed.items():
        written = table.categories.get(name, [])
        order = orders.get(name) or (in_order_of_codes(written) if are_codes(written) else [])
        categories[name] = list(dict.fromkeys(level_of(level, labels) for level in written))
        orders[name] = list(dict.fromkeys(level_of(level, labels) for level in order))

    def of_numbers(figures: list[Any] | None, blank: Any) -> list[Any] | None:
        return figures and [blank if name in borrowed else of for name, of in zip(table.columns, figures, strict=True)]

    return table._replace(
        categories=categories,
        orders=orders,
        moments=of_numbers(table.moments, [0.0, 0.0, 0.0]),
        non_zero=of_numbers(table.non_zero, 0),
    )


def _class_of(written: str, labels: Labels) -> str:
    """Return a label as the site with the value labels spells it."""
    level = level_of(written, labels)
    return next((spelt for spelt in labels.values() if spelt.casefold() == level.casefold()), level)


def _numbers_of(classes: Mapping[Any, str], numbers: Mapping[str, float], labels: Labels) -> dict[str, float]:
    """Return the number of each class: its own, or else its code. Return none unless all have one."""
    codes = {level: number_or_nan(code) for code, level in labels.items()}
    found = {level: numbers.get(written, codes.get(level, np.nan)) for written, level in classes.items()}
    return found if np.isfinite([*found.values()]).all() else {}


def data_in(agreed: Encoding, data: Dataset, config: Config, training: np.ndarray, min_cell_size: int) -> Dataset:
    """Return a site's rows with its bare codes as the agreed levels. `training` are the rows that it sums over."""
    for column in agreed.tabular.columns or ():
        if not column.categories or column.name not in (data.tabular.names or ()):
            continue
        name, labels = column.name, agreed.tabular.value_labels.get(column.name, {})
        if labels and name not in data.tabular.categories:
            data = _as_categories(data, name, labels, config, training, min_cell_size)
        if name in data.tabular.categories:
            data = _respelt(data, name, labels, column.categories)
    label = column_name(config.data.label_column)
    labels = agreed.tabular.value_labels.get(label, {})
    if labels and agreed.classes and data.train.y.dtype.kind == "U" and label not in data.tabular.value_labels:
        data = _relabelled(data, labels)
    return data


def _as_categories(
    data: Dataset, name: str, labels: Labels, config: Config, training: np.ndarray, min_cell_size: int
) -> Dataset:
    """Return the data with a column of numbers as categories, if that shows no more than the site has reviewed."""
    place = (data.tabular.names or []).index(name)
    values = np.concatenate([part.x[:, place] for part in (data.train, data.test) if part])
    codes = np.unique(values[~np.isnan(values)])
    written = [f"{code:.12g}" for code in codes]
    rows = training[~np.isnan(data.train.x[training, place])]
    people = People(data.train.group, min_cell_size).take(rows)
    has_rare_code = people.is_small(people.count_each(np.searchsorted(codes, data.train.x[rows, place]))).any()
    is_reviewed = config.is_exact_fit and len(codes) <= MAX_CODES  # as levels, before the study was approved
    if (has_rare_code and not is_reviewed) or not labels.keys() >= {*written}:
        line = config_line("data.categories", [*config.data.categories, name])
        raise Declined(
            f"the column {name} has value labels at another site, and bare numbers here that those do not settle. "
            f"If it holds categories, say so: {line}"
        )

    def coded(part: Examples) -> Examples:
        x = part.x.copy()
        x[:, place] = np.where(np.isnan(x[:, place]), np.nan, np.searchsorted(codes, x[:, place]))
        return part._replace(x=x)

    info = data.tabular
    info = replace(info, categories=info.categories | {name: written}, spellings=info.spellings | {name: written})
    return replace(data, train=coded(data.train), test=data.test and coded(data.test), tabular=info)


def _respelt(data: Dataset, name: str, labels: Labels, agreed: list[str]) -> Dataset:
    """Return the data with a column's levels as the study spells them."""
    info = data.tabular
    code_of = {level: code for code, level in info.value_labels.get(name, {}).items()}

    def in_study(level: str) -> str:
        if level not in code_of:
            return level_of(level, labels)
        # A label that is too rare here to be named, or that the first sites lacked, goes by its code.
        return code_of[level] if is_among(code_of[level], agreed) and not is_among(level, agreed) else level

    if not (labels or code_of) or (spellings := [*map(in_study, info.spellings[name])]) == info.spellings[name]:
        return data
    return replace(data, tabular=replace(info, spellings=info.spellings | {name: spellings}))


def _relabelled(data: Dataset, labels: Labels) -> Dataset:
    parts = [part for part in (data.train, data.test) if part]
    written = np.unique(np.concatenate([part.y for part in parts]))
    classes = {label: _class_of(label, labels) for label in written.tolist()}
    if all(label == level for label, level in classes.items()):
        return data

    def named(part: Examples) -> Examples:
        return part._replace(y=np.array([*classes.values()])[np.searchsorted(written, part.y)])

    info = replace(data.labels, numbers=_numbers_of(classes, data.labels.numbers, labels))
    return replace(data, train=named(data.train), test=data.test and named(data.test), labels=info)
