"""The examples that a source has read, before they are partitioned among the devices."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.flow import Excluded
from fedjax_ssp.data.hashing import distinct
from fedjax_ssp.data.packing import Layout
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.translation import Translation

FROM_ARRAYS = "from_arrays"
FROM_FRAME = "from_frame"
MAX_NAME_LENGTH = 1000
# More devices than this are not sites but users, whose values may well differ widely.
MAX_SITES = 64
Form = Literal["text", "chat", "tokens", "images"]
TOKEN_FORMS = ("text", "chat", "tokens")


class Examples(NamedTuple):
    """Arrays with one entry for each example."""

    x: np.ndarray
    y: np.ndarray
    device: np.ndarray | None = None
    group: np.ndarray | None = None  # a hash of each example's person
    by: np.ndarray | None = None  # its place in `Subgroups.categories`, or -1 if `data.by` is missing
    is_test: np.ndarray | None = None  # whether it meets `data.test_where`

    def take(self, rows: np.ndarray) -> "Examples":
        """Return the examples that an array of indices or a mask selects."""
        return Examples._make(None if array is None else _rows_of(array, rows) for array in self)


def _rows_of(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]`. `take` is twice as fast, but would first copy an array that is not contiguous."""
    return array.take(rows, axis=0) if rows.dtype != bool and array.flags.c_contiguous else array[rows]


class Reader(Protocol):
    """Reads examples that stay on the disk. `Examples.x` then holds each example's place, as a row of int32."""

    @property
    def stride(self) -> int:
        """How many consecutive examples one training place stands for. They count up in its last number."""

    @property
    def holds_labels(self) -> bool:
        """Whether `read` returns one more token, and the labels are the next tokens. `y` then means nothing."""

    @property
    def digest(self) -> str: ...

    def blank(self) -> np.ndarray:
        """Return one row with the inputs' shape and type."""

    def read(self, places: np.ndarray) -> np.ndarray:
        """Return the inputs at these places. Several threads call this at once."""


class Reading(NamedTuple):
    """Everything beside the config that decides how data is read."""

    consent: Consent | None = None  # at a site
    reads_literally: bool = False  # as formats 1 and 2 read a table; see `Rules`
    translation: Translation = Translation()
    # For `describe`: the label and the time are columns like the others, and no row is left out for lacking them.
    describes: bool = False
    model: Any = None  # the `Encoding` of the model that is evaluated, or of an older run that is continued
    is_one_site: bool = False  # of several, whose files are each read alone

    @property
    def rules(self) -> Rules:
        return self.model.rules if self.model else Rules()


@dataclass(frozen=True)
class ArrayInfo:
    """How pytrees of arrays are packed into one row of bytes an example."""

    x_layout: Layout | None = None
    y_layout: Layout | None = None


class Subgroups(NamedTuple):
    """The values of the column `data.by`, in the form that `TableInfo` has for a feature."""

    column: str
    categories: list[str]
    spellings: list[str]
    levels: list[str] | None  # if their order is declared
    value_labels: Mapping[str, str] = {}  # the level of each code


@dataclass(frozen=True)
class TableInfo:
    """What was found in a table's columns. In `x`, a category is an index, and a missing value is NaN."""

    names: list[str] | None = None  # of the features; `from_arrays` also takes them from a data frame
    headers: dict[str, str] = field(default_factory=dict)  # by column, its name as the file spells it
    categories: dict[str, list[str]] = field(default_factory=dict)  # by column, the levels that `x` indexes
    spellings: dict[str, list[str]] = field(default_factory=dict)  # the same levels, as they were typed
    levels: dict[str, list[str]] = field(default_factory=dict)  # a declared order, with levels that no row has
    value_labels: dict[str, dict[str, str]] = field(default_factory=dict)  # by column, the level of each code
    lends_labels: bool = False  # whether the files' value labels differ, so that one may need another's
    units: dict[str, str] = field(default_factory=dict)  # of the features, and of the columns that expressions read
    left_out: dict[str, str] = field(default_factory=dict)  # columns that are no features, with the reason
    header: list[str] | None = None  # `data.columns`, for a table without a header line
    has_decimal_commas: bool = False
    guessed: str | None = None  # a column that was grouped by or left out on its values alone, or `COPIES`
    unread_ids: list[str] = field(default_factory=list)  # ignored columns that a site would take for person ids
    subgroups: Subgroups | None = None
    absent_values: dict[str, str] = field(default_factory=dict)  # see `expression_checks.absent_values`
    answers: dict[str, list[str]] = field(default_factory=dict)  # for describe, the words that were read as 0 and 1
    row_identities: np.ndarray | None = None  # at a site, a hash of all the cells of each training row

    @property
    def raw_units(self) -> dict[str, str]:
        """The units of the columns that only expressions read."""
        return {name: unit for name, unit in self.units.items() if name not in (self.names or ())}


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
    """What is known about the labels beyond `y`."""

    numbers: dict[str, float] = field(default_factory=dict)  # each label's value, if all are numbers
    typed: dict[str, Any] = field(default_factory=dict)  # each label as a data frame held it
    events: list[str] = field(default_factory=list)  # for survival, the distinct cells of the event column
    rows: dict[str, int] = field(default_factory=dict)  # in a stand-in, the devices' rows with each label
    # For `model.family` to point at: the file and line of the lowest number, the highest, and the first fraction.
    extremes: dict[float, str] = field(default_factory=dict)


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
    excluded: dict[str, Excluded] = field(default_factory=dict)  # of a table, by site: those and the ineligible rows
    roster: list[str] | None = None  # the devices in a served run's order, of which some may have no examples
    arrays: ArrayInfo = field(default_factory=ArrayInfo)
    tabular: TableInfo = field(default_factory=TableInfo)
    text: TextInfo = field(default_factory=TextInfo)
    labels: LabelInfo = field(default_factory=LabelInfo)
    files: FileInfo = field(default_factory=FileInfo)
    rules: Rules = field(default_factory=Rules)  # of the run that is continued

    @property
    def reads_literally(self) -> bool:
        return self.rules.reads_literally and not self.files.stand_in_for

    @property
    def inputs(self) -> np.ndarray:
        """The training inputs or, if they stay on the disk, one row like them."""
        return self.reader.blank() if self.reader else self.train.x

    @property
    def stride(self) -> int:
        return self.reader.stride if self.reader else 1

    @property
    def holds_out(self) -> bool:
        """Whether the test split is taken from the training examples, because the user gave none."""
        return self.test is None or self.test_is_held_out

    @property
    def is_read_from_tables(self) -> bool:
        """Whether the examples are a table's rows, as features or as text. A stand-in's are not."""
        return (self.is_table or bool(self.text.column)) and not self.files.stand_in_for

    @property
    def is_table(self) -> bool:
        """Whether the features are a table's columns."""
        return self.tabular.names is not None and self.origin != FROM_ARRAYS

    @cached_property
    def distinct_labels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct training labels, each example's index among them, and their counts."""
        return distinct(self.train.y.ravel())

    def device_names(self) -> list[str] | None:
        """Return the devices in the order of their indices, or None if the data names none."""
        if self.train.device is None:
            return None
        return self.roster or natural_order(np.unique(self.train.device).tolist())

    def digest(self) -> str:
        """Return the hash by which a resumed run recognises its data. It is stored in `run.json`."""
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


def natural_order(names: Iterable[str]) -> list[str]:
    """Return the names sorted so that `2` comes before `10`."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]{1,100})", name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(names, key=key)
