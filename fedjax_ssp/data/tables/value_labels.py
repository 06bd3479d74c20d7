"""Reads the columns that have value labels. A value is its code, and its label is for display."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.codings import ValueLabels, in_order_of_codes, shared_labels
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.formats.table import Coded, Levels, Table
from fedjax_ssp.data.tables.formats.text_arrays import TEXT
from fedjax_ssp.data.tables.missing import codes_for, line_with, says_real
from fedjax_ssp.data.tables.schema.public import listed_in
from fedjax_ssp.data.tables.spelling import MISSING_IN_TEXT, UNKNOWN_OUTCOMES, YES_OR_NO, is_among, meaning, tidied
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name, column_names, number_or_nan


class Use(NamedTuple):
    """What the keys or a model say of a column."""

    missing: Sequence[str] = ()
    named: Collection[str] = ()  # values that they name, by code or by label
    is_category: bool | None = None  # None leaves it to the labels
    is_outcome: bool = False
    labels: Mapping[str, str] = {}  # of a model's training data, by code
    refuses_unknown: bool = False  # a value whose label says that it is unknown


def use_by_keys(config: Config, name: str, categories: Collection[str]) -> Use:
    """Return what the config says of a column. `categories` are the columns that it makes categories."""
    keys = config.data
    is_outcome = name == column_name(keys.label_column)
    named = listed_in(config).get(name, [])
    is_category = None
    if name in column_names([keys.time_column]) or (is_outcome and keys.task == "regression"):
        is_category = False
    elif name in (*categories, *column_names([keys.device_column or "device", keys.text_column])) or (
        is_outcome and (keys.positive or keys.class_weights)
    ):
        is_category = True
    elif config.privacy.level == "example":  # where no row may decide how another is read
        is_category = is_outcome
    if is_outcome:
        named = [*named, *keys.positive, *(keys.class_weights if isinstance(keys.class_weights, dict) else ())]
    return Use(codes_for(keys.missing, name), named, is_category, is_outcome, {}, not says_real(keys.missing, name))


def use_by_model(encoding: Encoding, name: str, use: Use) -> Use:
    """Return `use` with what a model has settled: the column's kind, and how its values are written."""
    labels = encoding.tabular.value_labels.get(name, {})
    if use.is_outcome and encoding.classes:
        classes = [] if encoding.labels.positive and encoding.classes == [0, 1] else encoding.classes
        return use._replace(named=[*use.named, *map(str, classes)], is_category=True, labels=labels)
    for column in encoding.tabular.columns or ():
        if column.name == name:
            return use._replace(named=column.categories or (), is_category=bool(column.categories), labels=labels)
    return use._replace(labels=labels)


def with_value_labels(
    tables: Sequence[Table], use_of: Callable[[str], Use | None], labelled: Collection[str] = ()
) -> tuple[list[Table], ValueLabels]:
    """Return the tables with each coded column as numbers or as levels, and by column the level of each code.

    A table that has no labels for a column takes those of another, so that a code means the same in all.
    `use_of` gives None for a column that is not read, and `labelled` are those for which it has labels.
    """
    cells: list[dict[str, pd.Series]] = [{} for _ in tables]
    levels = [dict(table.levels) for table in tables]
    shown: ValueLabels = {}
    for name in dict.fromkeys([*(name for table in tables for name in table.coded), *labelled]):
        if (use := use_of(name)) is None:
            continue
        shared = shared_labels(table.coded[name].labels for table in tables if name in table.coded) | dict(use.labels)
        columns = {
            at: _without_missing(table.coded.get(name) or _as_codes(table, name, shared), use.missing)
            for at, table in enumerate(tables)
            if name in table.coded or (shared and name in table.cells)
        }
        is_category = _is_category(list(columns.values()), use)
        written = []
        for at, column in columns.items():
            cells[at][name] = column.cells
            if use.refuses_unknown and (not is_category or (use.is_outcome and use.named)):
                _refuse_unknown(tables[at], name, column, use)
            if use.is_category is False:
                _refuse_reversed_answers(tables[at], name, column)
            if is_category and column.labels:
                spelt = _spellings(column, use.named)
                cells[at][name] = column.cells.replace(spelt)
                levels[at][name] = Levels(list(spelt.values()), codes=[*map(number_or_nan, spelt)])
                written.append({code: spelt[code] for code in column.labels})
        if written:
            shown[name] = shared_labels(written)
    decoded = [
        replace(table, cells=_with_columns(table.cells, new), levels=declared, coded=_others(table, new))
        if new
        else table
        for table, new, declared in zip(tables, cells, levels, strict=True)
    ]
    return decoded, shown


def _others(table: Table, decoded: Collection[str]) -> dict[str, Coded]:
    """Return the columns that keep their codes. `data.by` may read one of them later."""
    return {name: coded for name, coded in table.coded.items() if name not in decoded}


def _refuse_unknown(table: Table, name: str, column: Coded, use: Use) -> None:
    """Refuse a code whose label says that it is unknown. It would count as a quantity, or as a negative outcome."""
    for code, label in column.labels.items():
        is_named = is_among(code, use.named) or is_among(label, use.named)
        if is_named or label.strip().lower() not in (*UNKNOWN_OUTCOMES, *MISSING_IN_TEXT):
            continue
        if (has_it := (column.cells == code).to_numpy(bool)).any():
            raise table.error(
                int(has_it.argmax()),
                f"{name} has the code {code}, whose label is {label!r}."
                f"\n  If that means a missing value, add to data.missing: {line_with(None, name, [code])}"
                f"\n  If it is real: {line_with(None, name, [])}",
            )


def _refuse_reversed_answers(table: Table, name: str, column: Coded) -> None:
    """Refuse a numeric column whose codes for yes and no are not 1 and 0, as they are wherever words are read."""
    answers = {code: YES_OR_NO.get(label.lower()) for code, label in column.labels.items()}
    if set(answers.values()) == {0, 1} and any(meaning(code) != answer for code, answer in answers.items()):
        shown = ", ".join(f"{code} is {label}" for code, label in column.labels.items())
        raise InputError(f"{table.path}: {name} is read as a number, with 1 for yes and 0 for no, but here {shown}")


def _with_columns(cells: pd.DataFrame, new: Mapping[str, pd.Series]) -> pd.DataFrame:
    cells = cells.copy(deep=False)
    for name, column in new.items():
        cells[name] = column.array
    return cells


def _as_codes(table: Table, name: str, labels: Mapping[str, str]) -> Coded:
    """Return a column whose cells may be codes or labels, as codes."""
    places, cells = table.distinct(name)
    code_of = {tidied(label).casefold(): code for code, label in labels.items()}
    code_of |= {tidied(label): code for code, label in labels.items()} | {code: code for code in labels}
    codes = [code_of.get(tidied(cell), code_of.get(tidied(cell).casefold(), cell)) for cell in cells.tolist()]
    blanked = ["" if code.lower() in MISSING_IN_TEXT and code not in labels else code for code in codes]
    return Coded(pd.Series(pd.array(blanked, TEXT).take(places)), dict(labels))


def _without_missing(column: Coded, missing: Sequence[str]) -> Coded:
    present = column.cells.unique().tolist() if missing and column.labels else []
    gone = {code for code in present if is_among(code, missing)}
    gone |= {code for code, label in column.labels.items() if is_among(code, missing) or is_among(label, missing)}
    labels = {code: label for code, label in column.labels.items() if code not in gone}
    return Coded(column.cells.mask(column.cells.isin(gone), ""), labels)


def _is_category(columns: Sequence[Coded], use: Use) -> bool:
    if use.is_category is not None:
        return use.is_category
    present = [set(column.cells.unique().tolist()) - {""} for column in columns]
    if any(np.isnan(number_or_nan(code)) for column in columns for code in column.labels):
        return True
    if any(codes - column.labels.keys() for codes, column in zip(present, columns, strict=True)):
        return False
    # No and yes for 0 and 1 are one feature, as they are in any other file.
    are_booleans = all(
        YES_OR_NO.get(column.labels[code].lower()) == meaning(code)
        for codes, column in zip(present, columns, strict=True)
        for code in codes
    )
    return use.is_outcome or not are_booleans


def _spellings(column: Coded, named: Collection[str]) -> dict[str, str]:
    """Return how to write each code, in the codes' order: as `named` has it, or else as most of `named` do."""
    labels = _distinct_labels(column.labels)
    codes = {*labels, *column.cells.unique().tolist()} - {""}
    names = {meaning(tidied(name).casefold()) for name in named}
    by_label = {code for code, label in labels.items() if meaning(label.casefold()) in names}
    by_code = {code for code in labels if meaning(code.casefold()) in names} - by_label
    spelt = {}
    for code in in_order_of_codes(codes):
        is_by_code = code in by_code or (code not in by_label and len(by_code) > len(by_label))
        spelt[code] = code if is_by_code else labels.get(code, code)
    return spelt


def _distinct_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Add its code to a label that would pass for a missing value, for another label or for another code."""
    tidy = {code: tidied(label) for code, label in labels.items()}
    uses = Counter(label.casefold() for label in tidy.values())
    distinct = {}
    for code, label in tidy.items():
        is_unclear = label.lower() in (*MISSING_IN_TEXT, "-", ".") or uses[label.casefold()] > 1
        is_other_code = label != code and label in labels
        distinct[code] = f"{label} ({code})".strip() if is_unclear or is_other_code else label
    return distinct
