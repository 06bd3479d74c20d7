"""Makes a data set from arrays in memory, and checks the arrays that any source returns."""

import logging
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedjax_ssp.config import MAX_DEVICES
from fedjax_ssp.data.dataset import FROM_ARRAYS, MAX_NAME_LENGTH, ArrayInfo, Dataset, Examples, TableInfo
from fedjax_ssp.data.hashing import value_hashes
from fedjax_ssp.data.packing import Layout, describe, is_tree, pack
from fedjax_ssp.data.pixels import are_fractions, are_pixels
from fedjax_ssp.data.tables.spelling import MISSING_IN_TEXT
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name

_log = logging.getLogger(__name__)


def from_arrays(
    x: Any, y: Any, *, device: Any = None, group: Any = None, test: tuple[Any, Any] | None = None
) -> Dataset:
    """Make a data set from arrays with one entry an example.

    Args:
        x: An array, or a pytree of them. Numbers are used as given, but pixels from 0 to 255 are scaled to [0, 1].
        y: The labels or targets, perhaps a pytree too. An example whose label is masked is left out.
        device: Each example's device id. Without it, `data.partition` decides.
        group: Each example's person, whose examples stay together.
        test: `(x_test, y_test)`. Without it, a share of each device's examples is the test split.

    Example:
        >>> data = fs.from_arrays(x, y, device=np.arange(len(y)) % 4)
        >>> fs.train(data=data, config=config).summary["devices"]
        4
    """
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise InputError("from_arrays: test must be a pair (x_test, y_test); a share goes in data.test_share")
    _require_one_index(x=x, y=y, device=device, group=group)
    columns = _frame_columns(x)
    test_split = None
    if test is not None:
        _require_one_index(x_test=test[0], y_test=test[1])
        test_split = Examples(in_column_order("from_arrays: x_test", test[0], columns), test[1])
    return checked(Dataset(Examples(x, y, device, group), test_split, FROM_ARRAYS, tabular=TableInfo(columns)))


def _require_one_index(**given: Any) -> None:
    """Refuse pandas objects with different indices. Arrays are paired by position, which would surprise their users."""
    indices = []
    for name, value in given.items():
        arrays = value.values() if isinstance(value, Mapping) else [value]
        indices += [(name, array.index) for array in arrays if hasattr(array, "iloc")]
    for name, index in indices[1:]:
        if len(index) == len(indices[0][1]) and not index.equals(indices[0][1]):
            raise InputError(
                f"from_arrays: {indices[0][0]} and {name} have different indices. Align them, as with "
                f"{name}.loc[{indices[0][0]}.index], or pair them by position with {name}.to_numpy()."
            )


def in_column_order(origin: str, x: Any, columns: list[str] | None) -> Any:
    """Return a data frame's columns in this order, matched by name as in a .csv. Return anything else as it is."""
    given = _frame_columns(x)
    if given is None or columns is None:
        return x
    if missing := [name for name in columns if name not in given]:
        raise InputError(f"{origin}: no column {missing[0]} among {', '.join(given[:12])}")
    return x[[x.columns[given.index(name)] for name in columns]]


def _frame_columns(x: Any) -> list[str] | None:
    """Return a data frame's column names, or None unless they are distinct texts."""
    headers = list(getattr(x, "columns", ()))
    names = [column_name(header) for header in headers if isinstance(header, str)]
    return names if names and len(set(names)) == len(headers) else None


def checked(data: Dataset) -> Dataset:
    """Return the data as plain arrays. Refuse what cannot be trained on, naming the array and the row."""
    data = _packed(data)
    train, unlabelled = _checked_split(data, data.train, "")
    test = None
    if data.test is not None:
        test, unlabelled_in_test = _checked_split(data, data.test, "_test")
        unlabelled += unlabelled_in_test
        _require_alike(data, train, test)
    if train.device is not None and len(np.unique(train.device)) > MAX_DEVICES:
        raise InputError(f"{data.origin}: more devices than the limit of {MAX_DEVICES:,}")
    return replace(data, train=train, test=test, unlabelled=data.unlabelled + unlabelled)


def _require_alike(data: Dataset, train: Examples, test: Examples) -> None:
    """Refuse a test split whose shapes, pixel range or type of label differ from those in training."""
    for name, in_train, in_test in (("x", train.x, test.x), ("y", train.y, test.y)):
        if in_train.shape[1:] != in_test.shape[1:]:
            raise InputError(f"{data.origin}: {name} has shape {in_train.shape}, but {name}_test {in_test.shape}")
    if not (data.is_table or data.arrays.x_layout):
        for pixels, other in ((train.x, test.x), (test.x, train.x)):
            if are_fractions(other) and are_pixels(pixels):
                raise InputError(f"{data.origin}: one of x and x_test has pixels up to 255, and the other up to 1")
    if (train.y.dtype.kind == "U") != (test.y.dtype.kind == "U"):
        raise InputError(f"{data.origin}: one of y and y_test holds text, and the other numbers")


def _packed(data: Dataset) -> Dataset:
    """Return the data with each pytree of inputs or labels packed into one array."""
    train = data.train._asdict()
    test = data.test and data.test._asdict()
    layouts = {}
    for name, other in (("x", "y"), ("y", "x")):
        if is_tree(getattr(data.train, name), getattr(data.train, other)):
            train[name], layouts[name] = pack(data.origin, name, train[name], partial(_as_array, data.origin))
            if test:
                test[name] = packed_like(data.origin, f"{name}_test", test[name], layouts[name])
    arrays = ArrayInfo(layouts.get("x", data.arrays.x_layout), layouts.get("y", data.arrays.y_layout))
    return replace(data, train=Examples(**train), test=Examples(**test) if test else None, arrays=arrays)


def packed_like(origin: str, name: str, tree: Any, layout: Layout) -> np.ndarray:
    """Pack a pytree, and refuse it unless it has this layout."""
    rows, found = pack(origin, name, tree, partial(_as_array, origin), like=layout)
    if describe(found) != describe(layout):
        raise InputError(f"{origin}: an example of {name} is {describe(found)}, but must be {describe(layout)}")
    return rows


def checked_inputs(origin: str, name: str, values: Any) -> np.ndarray:
    """Return the values as an array of numbers with at least two axes."""
    x = _as_array(origin, name, values)
    if x.dtype.kind == "U":
        raise InputError(f"{origin}: {name} must hold numbers, but holds text such as {str(x.flat[0])!r}")
    return x[:, None] if x.ndim == 1 else x


def _checked_split(data: Dataset, part: Examples, suffix: str) -> tuple[Examples, int]:
    """Return the labelled examples of one split, and how many were left out for lack of a label."""
    origin = data.origin
    for name, values in (("y", part.y), ("device", part.device), ("group", part.group)):
        # NumPy would give every example as much memory as the longest text.
        may_be_text = values is not None and getattr(values, "dtype", np.dtype(object)).kind == "O"
        if (
            may_be_text
            and np.iterable(values)
            and any(isinstance(value, str) and len(value) > MAX_NAME_LENGTH for value in values)
        ):
            raise InputError(f"{origin}: {name}{suffix} holds text of more than {MAX_NAME_LENGTH:,} characters")
    try:
        x = part.x if data.is_table else checked_inputs(origin, f"x{suffix}", part.x)
    except InputError as error:
        raise (
            InputError(f"{error}. from_frame takes text and missing values.") if data.tabular.names else error
        ) from None
    is_masked = np.ma.is_masked(part.y) and part.y.size == len(part.y)
    y = _as_array(origin, f"y{suffix}", np.ma.filled(part.y, 0) if is_masked else part.y)
    if len(y) != len(x):
        raise InputError(f"{origin}: x{suffix} has {len(x)} examples, but y{suffix} has {len(y)}")
    if data.is_read_from_tables:
        return part._replace(x=x, y=y), 0
    device = _ids(origin, "device", suffix, part.device, len(x))
    group = _ids(origin, "group", suffix, part.group, len(x))
    examples = Examples(x, y, device, None if group is None else value_hashes(group))

    lacks_label = np.ma.getmaskarray(part.y).ravel() if is_masked else np.zeros(len(y), bool)
    if y.dtype.kind == "U" and y.size == len(y) and data.text.alphabet is None and not data.form:
        lacks_label = lacks_label | np.isin(np.char.lower(np.char.strip(y.ravel())), list(MISSING_IN_TEXT))
    if not lacks_label.any():
        return examples, 0
    if lacks_label.all():
        raise InputError(f"{origin}: every label in y{suffix} is missing")
    _log.warning("%s: %s examples have no label in y%s, and are left out.", origin, f"{lacks_label.sum():,}", suffix)
    return examples.take(~lacks_label), int(lacks_label.sum())


def _ids(origin: str, name: str, suffix: str, given: Any, examples: int) -> np.ndarray | None:
    """Return each example's device or person id as text."""
    if given is None:
        return None
    ids = _as_array(origin, name + suffix, given)
    if len(ids) != examples:
        raise InputError(f"{origin}: x{suffix} has {examples} examples, but {name}{suffix} has {len(ids)}")
    if ids.size != examples:
        raise InputError(f"{origin}: {name} must hold one id an example, but has shape {ids.shape}")
    whole = ids.dtype.kind == "f" and (ids == np.round(ids)).all()
    different, places = np.unique(ids.astype(np.int64) if whole else ids, return_inverse=True)
    # As in the tables, an accent is the same letter however it is composed.
    return np.array([unicodedata.normalize("NFC", text) for text in different.astype(str)])[places.reshape(-1)]


def _as_array(origin: str, name: str, values: Any) -> np.ndarray:
    """Return the values as a NumPy array. Refuse missing values, ragged rows and numbers outside float32."""
    if np.ma.is_masked(values):
        row = np.ma.getmaskarray(values).reshape(len(values), -1).any(axis=1).argmax()
        raise InputError(f"{origin}: {name}[{row}] is masked, and so missing. from_frame takes missing values.")
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":
            missing = [row for row, value in enumerate(array) if value is None or np.any(value != value)]
            if missing:
                raise InputError(f"{origin}: {name}[{missing[0]}] is missing")
            array = np.array(array.tolist())
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8")
        if array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin}: {name} is not an array whose rows have one shape: {error}") from error
    if array.dtype.kind == "O" and (holes := np.argwhere(array == None)).size:  # noqa: E711
        raise InputError(f"{origin}: {name}[{holes[0, 0]}] lacks a value")
    if array.dtype.kind not in "biufU" or array.ndim == 0 or array.size == 0:
        raise InputError(f"{origin}: {name} must be a non-empty array, but is {array.dtype} of shape {array.shape}")
    largest = np.finfo(np.float32).max
    if array.dtype.kind == "f" and not -largest <= float(array.min()) <= float(array.max()) <= largest:
        row = np.argmin((np.abs(array.astype(float)) <= largest).reshape(len(array), -1).all(axis=1))
        raise InputError(f"{origin}: {name}[{row}] holds NaN, infinity or a number too large for float32")
    return array
