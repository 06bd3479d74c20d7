"""A trained model's predictions for a file."""

import csv
from pathlib import Path
from typing import TextIO

import jax
import numpy as np

from fedjax_ssp.data import table
from fedjax_ssp.data.dataset import checked_inputs
from fedjax_ssp.data.sources import TABLE_SUFFIXES, read_arrays
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.tables import read_table
from fedjax_ssp.text import as_spreadsheet_text, for_terminal, number_or_nan


def predict_file(model: TrainedModel, path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npz":
        x = read_arrays(path, ["x"])["x"]
        x = x if x.dtype.kind == "U" else checked_inputs(str(path), "x", x)
    elif path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_table(path, model.columns or [])
        numbered = rows.columns == [str(place) for place in range(len(rows.columns))]  # as pandas does
        if not model.columns and not numbered and all(map(_is_number, rows.columns)):
            raise InputError(f"{path}: the first line holds numbers; put a header line above it")
        # Without names to go by, every column but the usual two is a feature, in order.
        x = table.features(rows, model.columns or [name for name in rows.columns if name not in ("label", "device")])
    else:
        raise InputError(f"{path}: expected a .csv or an .npz")
    try:
        return model.predict(x)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _is_number(name: str) -> bool:
    return not np.isnan(number_or_nan(name.replace("_", "-").replace(",", ".")))


def write_predictions(predictions: np.ndarray, file: TextIO) -> None:
    rows = np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(predictions)])
    shown = for_terminal if file.isatty() else str
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["prediction"] if rows.shape[1] == 1 else [f"prediction_{at}" for at in range(rows.shape[1])])
    writer.writerows([shown(as_spreadsheet_text(str(cell))) for cell in row] for row in rows)
