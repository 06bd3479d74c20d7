"""A trained model's predictions for a file."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import TOKEN_FORMS
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.arrays import checked_inputs
from fedjax_ssp.data.sources.images import decoding
from fedjax_ssp.data.sources.npz import read_arrays
from fedjax_ssp.data.tables.formats import Table, read_table
from fedjax_ssp.data.tables.new_rows import predictable_rows
from fedjax_ssp.data.tables.translation import translated
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import TABLE_SUFFIXES, suffix_of
from fedjax_ssp.inputs.text import column_name, csv_line, for_terminal, number_or_nan
from fedjax_ssp.models.explanation import Contributions, contributions, require_explainable
from fedjax_ssp.models.trained import TrainedModel

_REASONS = 4

# A header, and the column's cells.
OutputColumn = tuple[str, Any]


def predict_file(
    model: TrainedModel,
    encoding: Encoding,
    keys: DataConfig,
    path: Path,
    probabilities: bool,
    keep: Sequence[str],
    explain: bool = False,
) -> list[OutputColumn]:
    """Return the columns of the output: any that are kept from the file, the predictions, and what was asked for."""
    if explain:
        require_explainable(model)
    x: Any
    is_predicted = np.ones(0, bool)
    if encoding.form == "images" and (path.is_dir() or path.suffix.lower() in decoding.SUFFIXES):
        if keep or not (x := decoding.image_files(path) if path.is_dir() else [path]):
            raise InputError(f"{path}: holds no images" if not keep else f"--keep: needs a table, and {path} is none")
        kept: list[OutputColumn] = [("file", [*map(str, x)])]
    elif encoding.form in TOKEN_FORMS and path.suffix.lower() != ".npz":
        raise InputError("predict: this is a language model. Use fedjax-ssp generate.")
    elif path.suffix.lower() == ".npz":
        if keep:
            raise InputError(f"--keep: needs a table, and {path} is none")
        x, kept = read_arrays(path, ["x"])["x"], []
        x = x if x.dtype.kind == "U" or encoding.tabular.columns else checked_inputs(str(path), "x", x)
    elif suffix_of(path) in (*TABLE_SUFFIXES, ".test"):
        rows = _read_rows(path, model, keys, keep)
        x = (
            translated(model._translation, rows, encoding.tabular.missing)
            if encoding.tabular.columns or encoding.text.column
            else _numbers(rows, encoding.tabular.names)
        )
        kept = [(name, rows.cells[column_name(name)].tolist()) for name in keep]
        if encoding.tabular.columns:
            is_predicted = predictable_rows(x, model._encoding, model._config)
            x = x if is_predicted.all() else x.take(is_predicted)
    else:
        raise InputError(f"{path}: expected a table ({', '.join(TABLE_SUFFIXES)}) or an .npz")
    try:
        outputs = model.outputs(x)
    except InputError as error:
        raise error if str(error).startswith(str(path)) else InputError(f"{path}: {error}") from None
    cells = np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(model._predictions(outputs))]).T
    columns: list[OutputColumn] = [
        ("prediction" if len(cells) == 1 else f"prediction_{at}", values) for at, values in enumerate(cells)
    ]
    if model._baseline:
        columns += model._baseline.columns(cells[0])
    if probabilities:
        if (chances := encoding.probabilities(outputs)) is None or chances.ndim != 2:
            raise InputError("--probabilities: needs a model that gives each example one class")
        columns += [(f"p_{label}", values) for label, values in zip(encoding.classes or (), chances.T, strict=True)]
    if explain:
        columns += _reasons(contributions(model, x))
    return kept + (columns if is_predicted.all() else [(name, _spread(cells, is_predicted)) for name, cells in columns])


def _spread(cells: Any, is_predicted: np.ndarray) -> list[Any]:
    """Return the cells of the rows that have a prediction, with empty ones for the others."""
    values = iter(cells)
    return [next(values) if has_one else "" for has_one in is_predicted]


def _reasons(found: Contributions) -> list[OutputColumn]:
    """Return each row's largest contributions with their names, and the sum of the others. One of 0 is no reason."""
    order = np.argsort(-np.abs(found.values), axis=1, kind="stable")
    ranked = np.take_along_axis(found.values, order, axis=1)
    columns: list[OutputColumn] = []
    for rank in range(min(_REASONS, len(found.names))):
        names = np.where(ranked[:, rank] == 0, "", np.array(found.names, object)[order[:, rank]])
        columns += [(f"reason_{rank + 1}", names), (f"contribution_{rank + 1}", ranked[:, rank].astype(np.float32))]
    return [*columns, ("other_contributions", ranked[:, _REASONS:].sum(axis=1).astype(np.float32))]


def _read_rows(path: Path, model: TrainedModel, keys: DataConfig, keep: Sequence[str]) -> Table:
    """Read a table. A file with no header has the columns of the training data, with or without the label."""
    encoding, translation = model._encoding, model._translation
    features = model.columns or ([encoding.text.column] if encoding.text.column else [])
    header = encoding.tabular.header or []
    headers = [header, [name for name in header if name != column_name(keys.label_column)]] if header else []
    rows = read_table(
        path, [*translation.at_site(features), *map(column_name, keep)], headers=headers, keeps_empty_rows=True
    )
    if absent := [name for name in keep if column_name(name) not in rows.columns]:
        raise InputError(f"--keep: {path} has no column {absent[0]}")
    return rows


def _numbers(rows: Table, names: list[str] | None) -> np.ndarray:
    """Return a table's cells as an array, for a model that was trained on arrays."""
    numbered = rows.columns == [str(place) for place in range(len(rows.columns))]  # as pandas does
    if not names and not numbered and all(map(_is_number, rows.columns)):
        raise InputError(f"{rows.path}: the first line holds numbers; put a header line above it")
    # Without names to go by, every column but the usual two is a feature, in order.
    names = names or [name for name in rows.columns if name not in ("label", "device")]
    return np.stack([rows.numbers(name) for name in names], axis=1)


def _is_number(name: str) -> bool:
    return not np.isnan(number_or_nan(name.replace("_", "-").replace(",", ".")))


def write_predictions(columns: Sequence[OutputColumn], file: TextIO) -> None:
    """Write the columns as CSV."""
    shown = for_terminal if file.isatty() else str
    headers, cells = zip(*columns, strict=True)
    file.writelines(shown(csv_line(row)) for row in itertools.chain([headers], zip(*cells, strict=True)))
