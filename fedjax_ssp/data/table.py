"""Reads examples from tables: one, or a folder with one for each device."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.data.cells import read_column, texts_in
from fedjax_ssp.data.columns import no_features
from fedjax_ssp.data.dataset import Dataset, Examples, natural_order
from fedjax_ssp.data.declared import declared_in
from fedjax_ssp.data.labels import GAPS
from fedjax_ssp.data.tokens import next_tokens, tokenise
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.paths import file_digest
from fedjax_ssp.tables import Table, read_table
from fedjax_ssp.tables.table import refuse_repeated
from fedjax_ssp.text import column_name

# Tables by the device that each belongs to. The one table of all devices is under None.
Tables = dict[str | None, Table]
_log = logging.getLogger(__name__)


def read(files: dict[str | None, Path], test_files: dict[str | None, Path], config: Config) -> Dataset:
    keys, header = config.data, _names(config.data.columns)
    refuse_repeated(header, "data.columns")
    label = [] if keys.task == "next_token" else [column_name(keys.label_column)]
    required = label + _names([keys.text_column])
    hints = dict.fromkeys(label, " data.label_column names the label's column, and data.columns all, if no line does.")
    if header and (absent := [name for name in required if name not in header]):
        raise InputError(f"data.columns: has no {absent[0]}. data.label_column names the label's column.")

    def tables(paths: dict[str | None, Path], more: list[str]) -> Tables:
        return {
            name: read_table(path, required + more, hints, [header] if header else []) for name, path in paths.items()
        }

    # A site's own table need not name its device, though it may.
    device = [] if config.is_served else _names([keys.device_column])
    data = from_tables(keys.source, tables(files, device), tables(test_files, []), config)
    pa.default_memory_pool().release_unused()  # the cells took more room than the numbers do
    return replace(
        data, header=header or None, file_digests=[] if None in files else [*map(file_digest, files.values())]
    )


def from_tables(origin: str, train: Tables, test: Tables, config: Config) -> Dataset:
    keys, every = config.data, [*train.values(), *test.values()]
    label, device = column_name(keys.label_column), column_name(keys.device_column or "device")
    for key in ("ignore_columns", "categories"):
        present = {name for table in train.values() for name in table.columns}
        if absent := [name for name in _names(getattr(keys, key)) if name not in present]:
            raise InputError(f"data.{key}: {origin} has no column {absent[0]}.{suggest(absent[0], present)}")
    if declared := declared_in(config):
        keys = keys.model_copy(update={"categories": [*keys.categories, *declared.categories]})
    if keys.text_column:
        x, data = _texts(origin, every, config)
    else:
        x, data = _features(origin, list(train.values()), list(test.values()), keys, [label, device])
    ends = np.cumsum([len(table.cells) for table in every])
    y, numbers = (next_tokens(x), None) if keys.task == "next_token" else _labels(every, label, keys)
    by_name = [data.columns.index(name) for name in sorted(data.columns)] if data.columns else range(x.shape[1])

    def examples(tables: Tables, rows: slice) -> Examples:
        """In one order of rows, whatever the file's, so that sorting a sheet changes nothing."""
        part = Examples(x[rows], y[rows], _devices(tables, device, bool(keys.device_column)))
        labels = [] if y.ndim > 1 else [part.y if numbers is None else numbers[rows]]
        least_first = [*labels, *(part.x[:, at] for at in by_name), *([] if part.device is None else [part.device])]
        columns = pa.table({str(number): column for number, column in enumerate(reversed(least_first))})
        return part.take(pc.sort_indices(columns, [(name, "ascending") for name in columns.column_names]).to_numpy())

    split = ends[len(train) - 1]
    return replace(
        data,
        train=examples(train, slice(split)),
        test=examples(test, slice(split, None)) if test else None,
        label_numbers={} if numbers is None else _of_each_label(y, numbers),
    )


def table_files(path: Path, suffixes: Sequence[str]) -> dict[str | None, Path]:
    """A folder's tables by their devices' names."""
    if not path.is_dir():
        return {None: path}
    found: dict[str, Path] = {}
    for file in sorted(file for file in path.iterdir() if not file.name.startswith((".", "~$"))):
        if file.suffix.lower() not in suffixes or file.is_dir() or file.stem.lower() in ("readme", "license"):
            _log.warning("%s is not read: only the folder's %s files are devices.", file, ", ".join(suffixes))
        elif (other := found.setdefault(unicodedata.normalize("NFC", file.stem), file)) != file:
            raise InputError(f"{file}: its device already has the table {other.name}")
    if {"train", "test"} <= {name.lower() for name in found}:
        raise InputError(
            f"{path}: each table in a folder is a device. Give train as data.source, and test as data.test."
        )
    if not found:
        raise InputError(f"{path}: holds neither tables ({', '.join(suffixes)}) nor LEAF's train/*.json")
    return {name: found[name] for name in natural_order(found)}


def _names(headers: Sequence[str | None]) -> list[str]:
    return [column_name(header) for header in headers if header]


def _features(
    origin: str, train: list[Table], test: list[Table], keys: DataConfig, others: list[str]
) -> tuple[np.ndarray, Dataset]:
    """Return the raw rows of all the tables, and a data set that lacks only its examples."""
    others, declared = others + _names(keys.ignore_columns), _names(keys.categories)
    counts = Counter(name for table in train for name in table.columns if name not in others)
    every = train + test
    if lacking := [(table, name) for table in every for name in counts if name not in table.cells]:
        has = {name: next(table.path for table in train if name in table.cells) for _, name in lacking}
        lines = [f"{table.path}: no column {name}, which {has[name]} has." for table, name in lacking]
        advice = "Give every table the same columns, or put that one in data.ignore_columns."
        raise InputError("\n".join([*lines[:10], advice]))
    x = np.empty((sum(len(table.cells) for table in every), len(counts)), order="F")
    columns, categories, left_out = list[str](), {}, {}
    for name in counts:
        column = read_column(every, name, name in declared, kinds_must_agree=len(every) > 1)
        if column.left_out:
            left_out[name] = column.left_out
            continue
        x[:, len(columns)] = np.concatenate(column.values)
        columns.append(name)
        if column.categories is not None:
            categories[name] = column.categories
        elif re.search(r"^(unnamed:_\d+|index)$|(^|_)id$", name):
            advice = "If it is none, put it in data.ignore_columns, or in data.device_column if it names the device."
            _log.warning("%s: the column %s looks like an id, and is used as a feature. %s", origin, name, advice)
    if not columns:
        raise no_features(origin, left_out)
    empty = Examples(x[:0], x[:0])
    return x[:, : len(columns)], Dataset(empty, None, origin, columns, categories=categories, left_out=left_out)


def _texts(origin: str, tables: list[Table], config: Config) -> tuple[np.ndarray, Dataset]:
    name = column_name(config.data.text_column or "")
    if not config.model.pretrained:
        raise InputError("data.text_column: needs model.pretrained, to read the text")
    texts = [text for table in tables for text in texts_in(table, name)]
    x = tokenise(config.model.pretrained, texts, config.data.max_tokens)
    return x, Dataset(Examples(x[:0], x[:0]), None, origin, text_column=name)


def _labels(tables: list[Table], label: str, keys: DataConfig) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the labels as written and, if they are all numbers, those."""
    texts = [table.text(label) for table in tables]
    parsed = [table.parse_numbers(label) for table in tables]
    y, numbers = np.concatenate(texts), np.concatenate(parsed)
    numeric, may_be_quantities = np.isfinite(numbers), keys.task == "auto" and not keys.positive
    is_target = keys.task == "regression" or (
        may_be_quantities and (numbers[numeric] % 1).any() and numeric.mean() > 0.5
    )
    only_gaps_are_text = numeric.any() and all(text.casefold() in GAPS for text in np.unique(y[~numeric]).tolist())
    for table, own, written in zip(tables, parsed, texts, strict=True):
        for row in np.flatnonzero(np.isin(written, [one for one in np.unique(written) if column_name(one) == label]))[
            :9
        ]:
            if list(map(column_name, table.cells.iloc[row])) == table.columns:
                raise table.error(row, "repeats the header. Delete it, or give each table a file of its own.")
        if is_target or only_gaps_are_text:
            table.require(
                np.isfinite(own), label, "must be a number, as a regression target" if is_target else "must be given"
            )
    return y, numbers if numeric.all() else None


def _of_each_label(y: np.ndarray, numbers: np.ndarray) -> dict[str, float]:
    return dict(zip(y.tolist(), numbers.tolist(), strict=True))


def _devices(tables: Tables, column: str, is_named: bool) -> np.ndarray | None:
    """A file's name is its device's, unless `data.device_column` says otherwise."""
    if None not in tables and not is_named:
        if mixed := [one.path for one in tables.values() if column in one.cells and one.cells[column].nunique() > 1]:
            advice = "Rename it if it is a feature, or set data.device_column if it names the devices."
            _log.warning("%s: the column %s is not read. %s", mixed[0], column, advice)
        return np.repeat(np.array(list(tables), str), [len(table.cells) for table in tables.values()])
    if not all(column in table.cells for table in tables.values()):
        return None
    return np.concatenate([table.text(column) for table in tables.values()])
