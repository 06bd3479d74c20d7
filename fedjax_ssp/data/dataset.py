"""Checked examples, before they are spread over a fleet."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import MAX_DEVICES
from fedjax_ssp.data.packing import Layout, describe, is_tree, pack
from fedjax_ssp.errors import InputError
from fedjax_ssp.text import column_name

FROM_ARRAYS, FROM_FRAME = "from_arrays", "from_frame"
MAX_NAME_LENGTH = 1000


class Examples(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    device: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(self.x[rows], self.y[rows], None if self.device is None else self.device[rows])


@dataclass(frozen=True)
class Dataset:
    """Examples with their labels and device ids as the user gave them. Made by `from_arrays` or `load_data`."""

    train: Examples
    test: Examples | None = None
    origin: str = "the data"
    columns: list[str] | None = None  # the features' names, in a table
    alphabet: str | None = None  # for text; a character's code is its place here plus 1, and 0 is any other
    label_numbers: dict[str, float] = field(default_factory=dict)  # in a table whose labels are all numbers
    digests: list[str] = field(default_factory=list)  # of the devices' own files, if this only stands in for them
    # In a table's `x`, a category is its place in these lists, and a gap is NaN.
    categories: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # columns, with the reason
    header: list[str] | None = None  # of a table that has none itself
    typed_labels: dict[str, Any] = field(default_factory=dict)  # a data frame's labels, by their text
    text_column: str | None = None
    vocabulary: int | None = None  # of the pretrained model, whose token ids `x` then holds
    x_layout: Layout | None = None  # where pytrees are packed
    y_layout: Layout | None = None
    file_digests: list[str] = field(default_factory=list)  # of the bytes of a folder's tables
    roster: list[str] | None = None  # the devices in a served run's order, of which some may have no examples

    @property
    def is_table(self) -> bool:
        return self.columns is not None and self.origin != FROM_ARRAYS

    def device_names(self) -> list[str] | None:
        if self.train.device is None:
            return None
        return self.roster or natural_order(np.unique(self.train.device).tolist())

    def digest(self) -> str:
        digest = hashlib.sha256("".join(self.digests).encode())
        if self.categories or self.x_layout or self.y_layout:
            digest.update(repr((self.categories, self.x_layout, self.y_layout)).encode())
        for array in (*self.train, *(self.test or ())):
            if array is not None:
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort so that `2` comes before `10`."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]{1,100})", name)
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

    return sorted(names, key=key)


def from_arrays(x: Any, y: Any, *, device: Any = None, test: tuple[Any, Any] | None = None) -> Dataset:
    """Make a data set from arrays with one entry an example. `x` and `y` may be pytrees of such arrays.

    Floats are used as given, and uint8 images are scaled to [0, 1]. `device` gives each example's
    device id; without it `data.partition` decides. Without `test`, a share of each device's
    examples is held out.
    """
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise InputError("from_arrays: test must be a pair (x_test, y_test); a share goes in data.test_share")
    columns = _frame_columns(x)
    held = None if test is None else Examples(in_column_order("from_arrays: x_test", test[0], columns), test[1])
    return checked(Dataset(Examples(x, y, device), held, FROM_ARRAYS, columns))


def in_column_order(origin: str, x: Any, columns: list[str] | None) -> Any:
    """A data frame is matched by its columns' names, as a .csv is. Anything else stays as it is."""
    given = _frame_columns(x)
    if given is None or columns is None:
        return x
    if missing := [name for name in columns if name not in given]:
        raise InputError(f"{origin}: no column {missing[0]} among {', '.join(given[:12])}")
    return x[[x.columns[given.index(name)] for name in columns]]


def _frame_columns(x: Any) -> list[str] | None:
    headers = list(getattr(x, "columns", ()))
    names = [column_name(header) for header in headers if isinstance(header, str)]
    return names if names and len(set(names)) == len(headers) else None


def checked(data: Dataset) -> Dataset:
    """Refuse what cannot be trained on, naming the array and the row."""
    data = _packed(data)
    train = _checked_part(data, data.train, "")
    test = None if data.test is None else _checked_part(data, data.test, "_test")
    if test is not None:
        for name, ours, theirs in zip("xy", train, test, strict=False):
            assert ours is not None and theirs is not None
            if ours.shape[1:] != theirs.shape[1:]:
                raise InputError(f"{data.origin}: {name} has shape {ours.shape}, but {name}_test {theirs.shape}")
        if (train.x.dtype == np.uint8) != (test.x.dtype == np.uint8):
            raise InputError(f"{data.origin}: x is {train.x.dtype}, but x_test is {test.x.dtype}")
        if (train.y.dtype.kind == "U") != (test.y.dtype.kind == "U"):
            raise InputError(f"{data.origin}: one of y and y_test holds text, and the other numbers")
    if train.device is not None and len(np.unique(train.device)) > MAX_DEVICES:
        raise InputError(f"{data.origin}: more devices than the limit of {MAX_DEVICES:,}")
    return replace(data, train=train, test=test)


def _packed(data: Dataset) -> Dataset:
    train, test, layouts = data.train._asdict(), data.test and data.test._asdict(), {}
    for name, other in ("xy", "yx"):
        if is_tree(getattr(data.train, name), getattr(data.train, other)):
            train[name], layouts[name] = pack(data.origin, name, train[name], partial(_as_array, data.origin))
            if test:
                test[name] = packed_like(data.origin, f"{name}_test", test[name], layouts[name])
    packed = {f"{name}_layout": layout for name, layout in layouts.items()}
    return replace(data, train=Examples(**train), test=Examples(**test) if test else None, **packed)  # type: ignore[arg-type]


def packed_like(origin: str, name: str, tree: Any, layout: Layout) -> np.ndarray:
    rows, own = pack(origin, name, tree, partial(_as_array, origin))
    if describe(own) != describe(layout):
        raise InputError(f"{origin}: an example of {name} is {describe(own)}, but must be {describe(layout)}")
    return rows


def checked_inputs(origin: str, name: str, values: Any) -> np.ndarray:
    x = _as_array(origin, name, values)
    if x.dtype.kind == "U":
        raise InputError(f"{origin}: {name} must hold numbers, but holds text such as {str(x.flat[0])!r}")
    return x[:, None] if x.ndim == 1 else x


def _checked_part(data: Dataset, part: Examples, suffix: str) -> Examples:
    origin = data.origin
    for name, values in (("y", part.y), ("device", part.device)):
        # NumPy would give every example the room of the longest.
        may_be_text = values is not None and getattr(values, "dtype", np.dtype(object)).kind == "O"
        if (
            may_be_text
            and np.iterable(values)
            and any(isinstance(one, str) and one[MAX_NAME_LENGTH:] for one in values)
        ):
            raise InputError(f"{origin}: {name}{suffix} holds text of more than {MAX_NAME_LENGTH:,} characters")
    try:
        x = part.x if data.is_table else checked_inputs(origin, f"x{suffix}", part.x)
    except InputError as error:
        raise InputError(f"{error}. from_frame takes text and gaps.") if data.columns else error from None
    y = _as_array(origin, f"y{suffix}", part.y)
    device = None if part.device is None else _as_array(origin, f"device{suffix}", part.device)
    for name, array in ((f"y{suffix}", y), (f"device{suffix}", device)):
        if array is not None and len(array) != len(x):
            raise InputError(f"{origin}: x{suffix} has {len(x)} examples, but {name} has {len(array)}")
    if device is not None:
        if device.size != len(x):
            raise InputError(f"{origin}: device must hold one id an example, but has shape {device.shape}")
        whole = device.dtype.kind == "f" and (device == np.round(device)).all()
        ids, places = np.unique(device.astype(np.int64) if whole else device, return_inverse=True)
        # As in the tables, an accent is the same letter however it is composed.
        device = np.array([unicodedata.normalize("NFC", name) for name in ids.astype(str)])[places.reshape(-1)]
    return Examples(x, y, device)


def _as_array(origin: str, name: str, values: Any) -> np.ndarray:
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
    except ValueError as error:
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
