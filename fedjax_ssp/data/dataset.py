"""Checked examples, before they are spread over a fleet."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from fedjax_ssp.config import MAX_DEVICES, DataConfig
from fedjax_ssp.data.forwarding import forward
from fedjax_ssp.data.hashing import distinct, value_hashes
from fedjax_ssp.data.packing import Layout, describe, is_tree, pack
from fedjax_ssp.data.pixels import are_fractions, are_pixels
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.spelling import MISSING_IN_TEXT
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name

FROM_ARRAYS, FROM_FRAME = "from_arrays", "from_frame"
MAX_NAME_LENGTH = 1000
# More devices than this are not sites but users, whose values may well differ widely.
MAX_SITES = 64
Form = Literal["text", "chat", "tokens", "images"]
TOKEN_FORMS = ("text", "chat", "tokens")
_log = logging.getLogger(__name__)


class Examples(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    device: np.ndarray | None = None
    group: np.ndarray | None = None  # a hash of each example's person

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples._make(None if array is None else _rows_of(array, rows) for array in self)


def _rows_of(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`take` is twice as quick, but would first copy an array whose rows are not each in one piece."""
    return array.take(rows, axis=0) if rows.dtype != bool and array.flags.c_contiguous else array[rows]


class Reader(Protocol):
    """Of examples that stay on the disk. A data set then holds their places, as rows of int32, in `x`."""

    @property
    def stride(self) -> int:
        """A training place stands for so many examples, which follow on in its last number."""

    @property
    def holds_labels(self) -> bool:
        """Whether `read` gives a token more, and the labels are the tokens that follow. `y` then means nothing."""

    @property
    def digest(self) -> str: ...

    def blank(self) -> np.ndarray:
        """One row like the inputs."""

    def read(self, places: np.ndarray) -> np.ndarray:
        """Called from several threads at once."""


class Reading(NamedTuple):
    """What decides how data is read, beside the config."""

    consent: Consent | None = None  # at a site
    reads_literally: bool = False  # as in `Rules`
    translation: Translation = Translation()
    # The label and the time are then columns like the others, and no row is left out for them.
    describes: bool = False
    model: Any = None  # the `Encoding` of the model that is evaluated, or of an older run that is continued

    @property
    def rules(self) -> Rules:
        return self.model.rules if self.model else Rules()

    @property
    def obeys_declarations(self) -> bool:
        return self.rules.obeys_declarations and not self.reads_literally


@dataclass(frozen=True)
class ArrayInfo:
    """How pytrees of arrays are packed into one row of bytes an example."""

    x_layout: Layout | None = None
    y_layout: Layout | None = None


@dataclass(frozen=True)
class TableInfo:
    """What was found in a table's columns. In `x`, a category is an index, and a missing value is NaN."""

    names: list[str] | None = None  # of the features; `from_arrays` also takes them from a data frame
    categories: dict[str, list[str]] = field(default_factory=dict)  # by column, the levels that `x` indexes
    spellings: dict[str, list[str]] = field(default_factory=dict)  # the same levels, as they were typed
    levels: dict[str, list[str]] = field(default_factory=dict)  # a declared order, with levels that no row has
    value_labels: dict[str, dict[str, str]] = field(default_factory=dict)  # by column, the level of each code
    units: dict[str, str] = field(default_factory=dict)  # with which a column's numbers were written
    left_out: dict[str, str] = field(default_factory=dict)  # columns that are no features, with the reason
    header: list[str] | None = None  # `data.columns`, for a table without a header line
    has_decimal_commas: bool = False
    guessed: str | None = None  # a column that was grouped by or left out on its values alone, or `COPIES`
    unread_ids: list[str] = field(default_factory=list)  # ignored columns that a site would take for person ids
    row_identities: np.ndarray | None = None  # at a site, a hash of all the cells of each training row


@dataclass(frozen=True)
class TextInfo:
    """What the codes in `x` mean, if they are characters or tokens."""

    column: str | None = None  # the table's column that holds the text
    alphabet: str | None = None  # a character's code is its index here plus 1; 0 is any other character
    vocabulary: int | None = None  # the tokenizer's number of token ids
    lines_left_out: dict[str, int] = field(default_factory=dict)  # counted by reason
    documents: int | None = None  # how many were packed into windows


@dataclass(frozen=True)
class LabelInfo:
    """What is known about labels that `y` holds as text."""

    numbers: dict[str, float] = field(default_factory=dict)  # each label's value, if all are numbers
    typed: dict[str, Any] = field(default_factory=dict)  # each label as a data frame held it
    events: list[str] = field(default_factory=list)  # for survival, the distinct cells of the event column
    rows: dict[str, int] = field(default_factory=dict)  # in a stand-in, the devices' rows with each label


@dataclass(frozen=True)
class FileInfo:
    """Which files the examples came from, and how they were read."""

    digests: list[str] = field(default_factory=list)  # of the bytes of each table in a folder
    # A stand-in has blank examples. The real ones stay with the devices, whose data has these digests.
    stand_in_for: list[str] = field(default_factory=list)
    read_with: DataConfig | None = None
    source_keys: tuple[str, ...] = ()  # `Source.keys` of the source that read them


@dataclass(frozen=True)
class Dataset:
    """Examples with their labels and device ids as the user gave them. Made by `from_arrays` or `load_data`.

    Each kind of data has a record of its own, which is empty for the other kinds. Image files need only a `reader`.
    """

    train: Examples
    test: Examples | None = None
    origin: str = "the data"  # how messages name it
    form: Form | None = None  # None for tables and arrays
    reader: Reader | None = None
    test_is_held_out: bool = False  # the source made the test split, and not the user
    group_column: str | None = None  # what identifies the people in `Examples.group`
    unlabelled: int = 0  # examples that were left out for lack of a label
    roster: list[str] | None = None  # the devices in a served run's order, of which some may have no examples
    arrays: ArrayInfo = field(default_factory=ArrayInfo)
    tabular: TableInfo = field(default_factory=TableInfo)
    text: TextInfo = field(default_factory=TextInfo)
    labels: LabelInfo = field(default_factory=LabelInfo)
    files: FileInfo = field(default_factory=FileInfo)
    rules: Rules = field(default_factory=Rules)  # of the run that is continued
    settled: dict[str, Any] = field(default_factory=dict)

    @property
    def reads_literally(self) -> bool:
        return bool(self.settled)

    @property
    def inputs(self) -> np.ndarray:
        """Those of the training examples or, if they stay on the disk, a row like them."""
        return self.reader.blank() if self.reader else self.train.x

    @property
    def stride(self) -> int:
        return self.reader.stride if self.reader else 1

    @property
    def holds_out(self) -> bool:
        return self.test is None or self.test_is_held_out

    @property
    def is_read_from_tables(self) -> bool:
        return (self.is_table or bool(self.text.column)) and not self.files.stand_in_for

    @property
    def is_table(self) -> bool:
        return self.tabular.names is not None and self.origin != FROM_ARRAYS

    @cached_property
    def distinct_labels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the training part, as `distinct` gives them."""
        return distinct(self.train.y.ravel())

    def device_names(self) -> list[str] | None:
        if self.train.device is None:
            return None
        return self.roster or natural_order(np.unique(self.train.device).tolist())

    def digest(self) -> str:
        digest = hashlib.sha256("".join(self.files.stand_in_for).encode())
        if self.form:
            digest.update(
                repr((self.text.alphabet, self.reader and self.reader.digest, self.inputs.shape[1:])).encode()
            )
        if self.tabular.categories or self.arrays.x_layout or self.arrays.y_layout:
            digest.update(repr((self.tabular.categories, self.arrays.x_layout, self.arrays.y_layout)).encode())
        for array in (*self.train, *(self.test or ())):
            if array is not None:
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


forward(
    Dataset,
    {name: f"arrays.{name}" for name in ("x_layout", "y_layout")}
    | {name: f"tabular.{name}" for name in vars(TableInfo()) if name != "names"}
    | {name: f"text.{name}" for name in vars(TextInfo()) if name != "column"}
    | {"columns": "tabular.names", "text_column": "text.column", "label_numbers": "labels.numbers"}
    | {"typed_labels": "labels.typed", "event_labels": "labels.events", "label_rows": "labels.rows"}
    | {"digests": "files.stand_in_for", "file_digests": "files.digests", "read_with": "files.read_with"},
)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort so that `2` comes before `10`."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]{1,100})", name)
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

    return sorted(names, key=key)


def from_arrays(
    x: Any, y: Any, *, device: Any = None, group: Any = None, test: tuple[Any, Any] | None = None
) -> Dataset:
    """Make a data set from arrays with one entry an example.

    Args:
        x: An array, or a pytree of them. Numbers are used as given, but pixels from 0 to 255 are scaled to [0, 1].
        y: The labels or targets, perhaps a pytree too. An example whose label is masked is left out.
        device: Each example's device id. Without it, `data.partition` decides.
        group: Each example's person, whose examples stay together.
        test: `(x_test, y_test)`. Without it, a share of each device's examples is held out.

    Example:
        >>> data = fs.from_arrays(x, y, device=np.arange(len(y)) % 4)
        >>> fs.train(data=data, config=config).summary["devices"]
        4
    """
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise InputError("from_arrays: test must be a pair (x_test, y_test); a share goes in data.test_share")
    _require_one_index(x=x, y=y, device=device, group=group)
    columns, held = _frame_columns(x), None
    if test is not None:
        _require_one_index(x_test=test[0], y_test=test[1])
        held = Examples(in_column_order("from_arrays: x_test", test[0], columns), test[1])
    return checked(Dataset(Examples(x, y, device, group), held, FROM_ARRAYS, tabular=TableInfo(columns)))


def _require_one_index(**given: Any) -> None:
    """Arrays are paired by position, but pandas has taught its users that the index does the pairing."""
    parts = {name: list(one.values()) if isinstance(one, Mapping) else [one] for name, one in given.items()}
    indices = [(name, one.index) for name, own in parts.items() for one in own if hasattr(one, "iloc")]
    for name, index in indices[1:]:
        if len(index) == len(indices[0][1]) and not index.equals(indices[0][1]):
            raise InputError(
                f"from_arrays: {indices[0][0]} and {name} have different indices. Align them, as with "
                f"{name}.loc[{indices[0][0]}.index], or pair them by position with {name}.to_numpy()."
            )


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
    train, unlabelled = _checked_part(data, data.train, "")
    test, more = (None, 0) if data.test is None else _checked_part(data, data.test, "_test")
    if test is not None:
        for name, ours, theirs in zip("xy", train, test, strict=False):
            assert ours is not None and theirs is not None
            if ours.shape[1:] != theirs.shape[1:]:
                raise InputError(f"{data.origin}: {name} has shape {ours.shape}, but {name}_test {theirs.shape}")
        for pixels, other in (
            ((train.x, test.x), (test.x, train.x)) if not (data.is_table or data.arrays.x_layout) else ()
        ):
            if are_fractions(other) and are_pixels(pixels):
                raise InputError(f"{data.origin}: one of x and x_test has pixels up to 255, and the other up to 1")
        if (train.y.dtype.kind == "U") != (test.y.dtype.kind == "U"):
            raise InputError(f"{data.origin}: one of y and y_test holds text, and the other numbers")
    if train.device is not None and len(np.unique(train.device)) > MAX_DEVICES:
        raise InputError(f"{data.origin}: more devices than the limit of {MAX_DEVICES:,}")
    return replace(data, train=train, test=test, unlabelled=data.unlabelled + unlabelled + more)


def _packed(data: Dataset) -> Dataset:
    train, test, layouts = data.train._asdict(), data.test and data.test._asdict(), {}
    for name, other in ("xy", "yx"):
        if is_tree(getattr(data.train, name), getattr(data.train, other)):
            train[name], layouts[name] = pack(data.origin, name, train[name], partial(_as_array, data.origin))
            if test:
                test[name] = packed_like(data.origin, f"{name}_test", test[name], layouts[name])
    arrays = ArrayInfo(layouts.get("x", data.arrays.x_layout), layouts.get("y", data.arrays.y_layout))
    return replace(data, train=Examples(**train), test=Examples(**test) if test else None, arrays=arrays)


def packed_like(origin: str, name: str, tree: Any, layout: Layout) -> np.ndarray:
    rows, own = pack(origin, name, tree, partial(_as_array, origin), like=layout)
    if describe(own) != describe(layout):
        raise InputError(f"{origin}: an example of {name} is {describe(own)}, but must be {describe(layout)}")
    return rows


def checked_inputs(origin: str, name: str, values: Any) -> np.ndarray:
    x = _as_array(origin, name, values)
    if x.dtype.kind == "U":
        raise InputError(f"{origin}: {name} must hold numbers, but holds text such as {str(x.flat[0])!r}")
    return x[:, None] if x.ndim == 1 else x


def _checked_part(data: Dataset, part: Examples, suffix: str) -> tuple[Examples, int]:
    """Also return how many examples have no label, and are left out."""
    origin = data.origin
    for name, values in (("y", part.y), ("device", part.device), ("group", part.group)):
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
        raise (
            InputError(f"{error}. from_frame takes text and missing values.") if data.tabular.names else error
        ) from None
    is_masked = np.ma.is_masked(part.y) and part.y.size == len(part.y)
    y = _as_array(origin, f"y{suffix}", np.ma.filled(part.y, 0) if is_masked else part.y)
    if len(y) != len(x):
        raise InputError(f"{origin}: x{suffix} has {len(x)} examples, but y{suffix} has {len(y)}")
    if data.is_read_from_tables:
        return part._replace(x=x, y=y), 0
    device, group = (_ids(origin, name, suffix, ids, len(x)) for name, ids in (("device", part[2]), ("group", part[3])))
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
    return np.array([unicodedata.normalize("NFC", one) for one in different.astype(str)])[places.reshape(-1)]


def _as_array(origin: str, name: str, values: Any) -> np.ndarray:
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
