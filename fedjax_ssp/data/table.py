"""Reads examples from a .csv."""

import logging
import re
from pathlib import Path

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.labels import GAPS
from fedjax_ssp.errors import InputError
from fedjax_ssp.tables import Table, read_table
from fedjax_ssp.text import column_name

_log = logging.getLogger(__name__)


def read(path: Path, config: DataConfig) -> Dataset:
    label, device = column_name(config.label_column), column_name(config.device_column or "device")
    ignored = [column_name(name) for name in config.ignore_columns]
    required = [label, *([device] if config.device_column else []), *ignored]
    table = read_table(path, required, hints={label: " data.label_column names the label's column."})
    columns = [name for name in table.columns if name not in (label, device, *ignored)]
    if not columns:
        raise InputError(f"{path}: no feature columns beside {label}")
    try:
        x = features(table, columns)
    except InputError as error:
        raise InputError(f"{error}. A column that is no feature goes in data.ignore_columns.") from error
    for name in columns:
        if re.search(r"^(unnamed:_\d+|index)$|(^|_)id$", name):
            advice = "If it is none, put it in data.ignore_columns, or in data.device_column if it names the device."
            _log.warning("%s: the column %s looks like an id, and is used as a feature. %s", path, name, advice)
    y = table.text(label)
    devices = table.text(device) if device in table.columns else None

    numbers = table.parse_numbers(label)
    numeric = np.isfinite(numbers)
    if config.task == "regression" or (config.task == "auto" and (numbers[numeric] % 1).any() and numeric.mean() > 0.5):
        table.require(numeric, label, "must be a number, as a regression target")
    if numeric.any() and all(text.casefold() in GAPS for text in np.unique(y[~numeric]).tolist()):
        table.require(numeric, label, "must be given")
    label_numbers = dict(zip(y.tolist(), numbers.tolist(), strict=True)) if numeric.all() else {}

    # One order of rows, whatever the file's, so that sorting a sheet changes nothing.
    by_name = [x[:, columns.index(name)] for name in sorted(columns)]
    order = np.lexsort((numbers if label_numbers else y, *by_name, *([] if devices is None else [devices])))
    return Dataset(Examples(x, y, devices).take(order), None, str(path), columns, label_numbers=label_numbers)


def features(table: Table, columns: list[str]) -> np.ndarray:
    return np.stack([table.numbers(name) for name in columns], axis=1)
