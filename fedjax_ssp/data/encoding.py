"""Converts the user's features and labels to the model's inputs and targets, and its outputs back."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from operator import attrgetter, getitem
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.data.dataset import TOKEN_FORMS, Form
from fedjax_ssp.data.hashing import distinct
from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.data.packing import Layout, unpack
from fedjax_ssp.data.pixels import are_bytes
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.missing import MissingCodes
from fedjax_ssp.data.tables.schema.column import Column, is_constant
from fedjax_ssp.data.tables.schema.feature_rows import compact_rows, features_of
from fedjax_ssp.data.tables.schema.merging import Agreement
from fedjax_ssp.data.tables.spelling import is_among, meaning
from fedjax_ssp.data.threads import in_threads

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class ArrayEncoding:
    """How numeric inputs are unpacked and standardised."""

    mean: list[float] | None = None  # one for each feature, or for each channel
    deviation: list[float] | None = None  # the standard deviations
    # The index and the value of each column that never varied in training. Any other value is read as that one.
    constants: list[tuple[int, float]] = field(default_factory=list)
    layout: Layout | None = None  # if the inputs are a packed pytree


@dataclass(frozen=True)
class ImageEncoding:
    """How images are scaled and pooled."""

    pixels: bool = False  # the inputs run from 0 to 255, and are divided by 255
    fractions: bool = False  # the inputs were already scaled to [0, 1]
    pool: int = 1  # the side of the squares that are averaged


@dataclass(frozen=True)
class TextEncoding:
    """How text becomes codes."""

    tokens: int | None = None  # the number of codes, if the inputs are whole numbers
    alphabet: str | None = None
    column: str | None = None  # the table's column that holds the text
    tokenizer: str | None = None  # the digest of `data.tokenizer`


@dataclass(frozen=True)
class TableEncoding:
    """How a table's cells become features."""

    names: list[str] | None = None  # of the input columns; `from_arrays` also takes them from a data frame
    columns: list[Column] | None = None  # how each becomes features; None unless the model was trained on a table
    left_out: dict[str, str] = field(default_factory=dict)  # columns that are no features, with the reason
    header: list[str] | None = None  # `data.columns`, for tables without a header line
    missing: MissingCodes = field(default_factory=list)  # `codes_for` gives those of one column
    value_labels: dict[str, dict[str, str]] = field(default_factory=dict)  # by column, the level of each code
    raw_units: dict[str, str] = field(default_factory=dict)  # of the columns that only expressions read
    has_decimal_commas: bool = False
    group_column: str | None = None


@dataclass(frozen=True)
class LabelEncoding:
    """How labels become the model's targets, and how its outputs become labels."""

    # A regression model learns `(target - mean) / deviation`. Several targets have one of each.
    mean: float | list[float] = 0.0
    deviation: float | list[float] = 1.0
    cutoff: float = 0.0  # above which a single output means the second class: 0 for a logit, 0.5 for a probability
    positive: list[str] | None = None  # the labels of the second of two classes
    negative: list[str] = field(default_factory=list)  # beside `positive`, the other labels that training had
    class_weights: list[float] | None = None
    some_are_ignored: bool = False  # some tokens have the label `IGNORED`
    layout: Layout | None = None  # if the labels are a packed pytree
    time_column: str | None = None  # for survival, where the output is the log of a relative hazard


# Each field's name in `run.json` and on the wire, and where an `Encoding` keeps it.
# Never change a name on the left, or their order: a site's decision on a model is keyed by a hash of this JSON.
STORED_NAMES = {
    "classes": "classes",
    "input_shape": "input_shape",
    "label_shape": "label_shape",
    "pixels": "images.pixels",
    "tokens": "text.tokens",
    "pool": "images.pool",
    "mean": "arrays.mean",
    "deviation": "arrays.deviation",
    "columns": "tabular.names",
    "alphabet": "text.alphabet",
    "target_mean": "labels.mean",
    "target_deviation": "labels.deviation",
    "cutoff": "labels.cutoff",
    "table": "tabular.columns",
    "left_out": "tabular.left_out",
    "header": "tabular.header",
    "text_column": "text.column",
    "positive": "labels.positive",
    "negative": "labels.negative",
    "class_weights": "labels.class_weights",
    "ignores_labels": "labels.some_are_ignored",
    "x_layout": "arrays.layout",
    "y_layout": "labels.layout",
    "constants": "arrays.constants",
    "fractions": "images.fractions",
    "missing": "tabular.missing",
    "value_labels": "tabular.value_labels",
    "raw_units": "tabular.raw_units",
    "has_decimal_commas": "tabular.has_decimal_commas",
    "group_column": "tabular.group_column",
    "time_column": "labels.time_column",
    "form": "form",
    "tokenizer": "text.tokenizer",
    "rules": "rules",
}


@dataclass(frozen=True)
class Encoding:
    """Saved with the model, so that it takes raw features and answers with the user's labels.

    Each kind of data has a record of its own, which keeps its defaults for the other kinds.
    """

    classes: list[Any] | None  # None for regression
    input_shape: tuple[int, ...]  # of one raw example
    label_shape: tuple[int, ...]
    form: Form | None = None
    arrays: ArrayEncoding = field(default_factory=ArrayEncoding)
    images: ImageEncoding = field(default_factory=ImageEncoding)
    text: TextEncoding = field(default_factory=TextEncoding)
    tabular: TableEncoding = field(default_factory=TableEncoding)
    labels: LabelEncoding = field(default_factory=LabelEncoding)
    rules: Rules = field(default_factory=Rules)

    def fields(self) -> dict[str, Any]:
        """Return every field by its stored name."""
        return {name: attrgetter(path)(self) for name, path in STORED_NAMES.items()}

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "Encoding":
        """Undo `fields`."""
        return Encoding(None, (), ()).with_fields(**fields)

    def with_fields(self, **fields: Any) -> "Encoding":
        """Return a copy with other values for these fields, which go by their stored names."""
        changes = _nested(fields)
        for record in changes.keys() - STORED_NAMES.values():
            changes[record] = replace(getattr(self, record), **changes[record])
        return replace(self, **changes)

    def to_json(self) -> dict[str, Any]:
        """Return the document that is saved and sent. `read_encoding` reads it."""
        plain = asdict(self)
        document = {name: reduce(getitem, path.split("."), plain) for name, path in STORED_NAMES.items()}
        # A model that was saved without this field keeps its digest.
        return {name: value for name, value in document.items() if value or name != "raw_units"}

    @property
    def outputs(self) -> int:
        """How many numbers the model must give for one label."""
        return len(self.classes) if self.classes else int(np.prod(self.label_shape, dtype=int))

    @property
    def positive_class(self) -> Any:
        """The label whose recall, precision and F1 are reported. None unless there are two classes."""
        if not self.classes or len(self.classes) != 2:
            return None
        positive = self.labels.positive or []
        return ", ".join(positive) if len(positive) > 1 else self.classes[1]

    @property
    def lack_of_label(self) -> str:
        """The reason that a summary gives for the rows that are left out as unlabelled."""
        return "no label or time" if self.labels.time_column else "no label"

    @property
    def finishes_pixels(self) -> bool:
        """Whether pixels stay bytes on the accelerator, at a quarter of the size, until a batch is taken."""
        return self.images.pixels and self.images.pool == 1

    def store(self, x: np.ndarray) -> np.ndarray:
        """Return raw inputs in the compact form that an accelerator keeps. `finish` does the rest, batch by batch."""
        if self.arrays.layout:
            return x
        if self.finishes_pixels:
            return x.astype(np.uint8, copy=False) if are_bytes(x) else x
        x = self.with_constants(x)
        if self.text.tokens is not None and (x.dtype.kind != "f" or not (x % 1).any()):
            return x.astype(np.int32, copy=False)
        if self.images.pool == 1 and self.arrays.mean is None and not self.tabular.columns:
            return x.astype(np.float32, copy=False)
        if self.tabular.columns:
            return compact_rows(self.tabular.columns, x, self.scaling_of_columns)
        # In float64, so that a feature with a large offset keeps its digits.
        return by_parts(lambda part: np.nan_to_num(self._standardise(self.scaled(part)).astype(np.float32), False), x)

    @property
    def scaling_of_columns(self) -> list[tuple[float, float]]:
        """The mean and standard deviation of each table column's first feature."""
        columns, mean, deviation = self.tabular.columns or [], self.arrays.mean, self.arrays.deviation
        if not (mean and deviation):
            return [(0, 1) for _ in columns]
        starts = np.cumsum([0, *(column.width for column in columns)])[:-1]
        return [(mean[start], deviation[start]) for start in starts]

    def with_constants(self, x: np.ndarray) -> np.ndarray:
        """Return `x`, in which each column that was constant in training has that value again."""
        constants, columns = self.arrays.constants, self.tabular.columns
        if not constants or x.ndim != 2 or x.shape[1:] != self.input_shape:
            return x
        indices = np.array([index for index, _ in constants])
        values = np.array([value for _, value in constants])
        if (x[:, indices] == values).all():
            return x
        may_be_missing = np.array([bool(columns and columns[index].has_gaps) for index in indices])
        x = x.astype(float)
        x[:, indices] = np.where(np.isnan(x[:, indices]) & may_be_missing, np.nan, values)
        return x

    def finish(self, x: Any) -> Any:
        """Return the model's inputs, given stored ones. Works on JAX arrays."""
        if self.arrays.layout:
            return unpack(self.arrays.layout, x, scale_images=True)
        if self.tabular.columns:
            return features_of(self.tabular.columns, x)
        return self._standardise(x.astype(np.float32) / 255) if self.finishes_pixels else x

    def sample(self) -> Any:
        """Return a batch of one blank example, as the model receives it."""
        return self.finish(self.store(np.zeros((1, *self.input_shape), np.uint8)))

    def finish_labels(self, y: Any) -> Any:
        """Return stored labels as the loss receives them. Works on JAX arrays."""
        return unpack(self.labels.layout, y) if self.labels.layout else y

    def scaled(self, x: np.ndarray) -> np.ndarray:
        """Return the inputs in float64, with images pooled and pixels divided by 255."""
        pool = self.images.pool
        if pool > 1:
            height, width = (side - side % pool for side in x.shape[1:3])
            corners = itertools.product(range(pool), repeat=2)
            x = sum((x[:, top:height:pool, left:width:pool] for top, left in corners), np.zeros(1))
        return x.astype(float) / (pool**2 * (255 if self.images.pixels else 1))

    def _standardise(self, x: Any) -> Any:
        if self.arrays.mean is None:
            return x
        return (x - np.asarray(self.arrays.mean, x.dtype)) / np.asarray(self.arrays.deviation, x.dtype)

    @property
    def scales_targets(self) -> bool:
        return (self.labels.mean, self.labels.deviation) != (0, 1)

    def in_label_units(self, outputs: Any) -> Any:
        """Undo the standardisation of a regression's targets. Works on JAX arrays."""
        if not self.scales_targets:
            return outputs
        mean = np.asarray(self.labels.mean, np.float32)
        deviation = np.asarray(self.labels.deviation, np.float32)
        return (outputs.astype(np.float32).reshape(-1, mean.size) * deviation + mean).reshape(outputs.shape)

    def encode_labels(self, y: np.ndarray, numbers: dict[str, float]) -> np.ndarray:
        """Return class indices or float targets. `numbers` has the value of each label that is written as text."""
        if self.form in TOKEN_FORMS:
            return y.astype(np.int32, copy=False)
        y = y.reshape(len(y), *self.label_shape)
        if self.labels.layout:
            return y
        if self.classes is None:
            return np.array([numbers[label] for label in y] if numbers else y, np.float32)
        spellings = (lambda label: meaning(str(label)), meaning, str)
        code = {spell(label): index for spell in spellings for index, label in enumerate(self.classes)}
        labels, places, _ = distinct(y.ravel())

        def code_of(label: Any) -> int:
            if self.labels.some_are_ignored and label == IGNORED:
                return IGNORED
            if self.labels.positive:
                return is_among(label, self.labels.positive)
            return code[str(label) if str(label) in code else meaning(label)]

        return np.array([code_of(label) for label in labels.tolist()], np.int32)[places].reshape(y.shape)

    def knows(self, label: Any) -> bool:
        """Return whether the label can be encoded."""
        try:
            replace(self, label_shape=()).encode_labels(np.array([label]), {})
        except (KeyError, ValueError):
            return False
        return True

    def class_indices(self, outputs: Any) -> Any:
        """Return the predicted classes, or None if the outputs do not score the classes. Works on JAX arrays."""
        if not self.classes or not hasattr(outputs, "shape"):
            return None
        labels = (len(outputs), *self.label_shape)
        # A sequence may be of another length than those in training.
        is_sequence = (
            bool(self.label_shape) and self.label_shape == self.input_shape and outputs.ndim == len(labels) + 1
        )
        if (is_sequence or outputs.shape[:-1] == labels) and outputs.shape[-1] >= len(self.classes):
            return outputs[..., : len(self.classes)].argmax(axis=-1)
        if outputs.size == np.prod(labels) and len(self.classes) == 2:
            return (outputs.reshape(labels) > self.labels.cutoff).astype(np.int32)
        return None

    def logits(self, outputs: np.ndarray) -> np.ndarray | None:
        """Return logits with the classes on the last axis, or None if the outputs do not score the classes."""
        if not self.classes or (indices := self.class_indices(outputs)) is None:
            return None
        logits = outputs.astype(float)
        if outputs.size == indices.size and len(self.classes) == 2:
            second = logits.reshape(*indices.shape, 1)
            if self.labels.cutoff:
                return np.log(np.concatenate([1 - second, second], axis=-1).clip(1e-300, 1))
            logits = np.concatenate([np.zeros_like(second), second], axis=-1)
        return logits[..., : len(self.classes)]

    def probabilities(self, outputs: np.ndarray) -> np.ndarray | None:
        """Return each class's probability. Class weights have multiplied the odds, so they are divided out."""
        if (logits := self.logits(outputs)) is None:
            return None
        if weights := self.class_weight_correction:
            logits = logits - np.log(weights)
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    @property
    def class_weight_correction(self) -> list[float] | None:
        """The class weights that reported probabilities are corrected for."""
        return self.labels.class_weights if self.rules.corrects_for_class_weights else None

    @property
    def weighted_log_odds(self) -> float:
        """What the weights of two classes have added to the second's log-odds."""
        weights = self.class_weight_correction
        return float(np.log(weights[1] / weights[0])) if weights else 0.0

    def are_targets(self, outputs: Any) -> bool:
        """Return whether the outputs predict a regression's targets."""
        has_their_shape = hasattr(outputs, "shape") and np.prod(outputs.shape[1:]) == self.outputs
        return bool(self.classes is None and not self.labels.layout and has_their_shape)

    def decode(self, outputs: Any) -> Any:
        """Return the predictions as the user's labels. Other outputs than classes or targets stay as they are."""
        if (indices := self.class_indices(outputs)) is not None:
            return np.array(self.classes)[indices]
        return outputs.reshape(len(outputs), *self.label_shape) if self.are_targets(outputs) else outputs


def in_parts(x: np.ndarray, rows: int = _ROWS_AT_ONCE) -> list[np.ndarray]:
    return [x[start : start + rows] for start in range(0, len(x), rows)]


def by_parts(convert: Callable[[np.ndarray], np.ndarray], x: np.ndarray, rows: int = _ROWS_AT_ONCE) -> np.ndarray:
    """Return `convert(x)`, computed in chunks so that no second array of that size is needed."""
    first, *rest = in_parts(x, rows)
    start = convert(first)
    whole = np.empty((len(x), *start.shape[1:]), start.dtype)
    whole[: len(first)] = start
    in_threads(
        lambda pair: np.copyto(pair[0], convert(pair[1])), [*zip(in_parts(whole, rows)[1:], rest, strict=True)], len(x)
    )
    return whole


def mean_and_variance(encoding: Encoding, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of each feature or channel."""
    per_last_axis = x.ndim != 3 or not encoding.images.pixels
    axes = tuple(range(x.ndim - per_last_axis))
    sizes = [len(part) for part in in_parts(x)]
    parts = ((values.mean(axes), values.var(axes)) for values in map(encoding.scaled, in_parts(x)))
    return pooled(np.array(list(parts)).reshape(len(sizes), 2, -1), np.array(sizes))


def pooled(means_and_variances: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of a whole, given those of its parts and their sizes."""
    means, variances = means_and_variances.swapaxes(0, 1)
    mean = np.average(means, 0, sizes)
    return mean, np.average(variances + (means - mean) ** 2, 0, sizes)


def with_scaling(encoding: Encoding, mean: np.ndarray, variance: np.ndarray) -> Encoding:
    """Return the encoding that standardises the inputs by these moments."""
    return encoding.with_fields(mean=mean.tolist(), deviation=_deviation(mean, variance).tolist(), tokens=None)


def with_columns(encoding: Encoding, agreed: Agreement) -> Encoding:
    """Return the encoding with the table columns, and any scaling, that the devices have agreed on."""
    names = [column.name for column in agreed.table]
    encoding = encoding.with_fields(
        table=agreed.table,
        left_out=agreed.left_out,
        columns=names,
        input_shape=(len(names),),
        constants=list(agreed.constants),
    )
    return with_scaling(encoding, *agreed.mean_and_variance) if agreed.mean_and_variance else encoding


def target_mean_and_variance(encoding: Encoding, y: np.ndarray, own_loss: bool) -> tuple[Any, Any] | None:
    """Return each target's mean and variance, or None if targets are not standardised, as under the user's own loss."""
    if encoding.classes or encoding.labels.time_column or own_loss:
        return None
    targets = y.ravel() if y[0].size == 1 else y.reshape(len(y), -1)
    return targets.mean(axis=0, dtype=float).tolist(), targets.var(axis=0, dtype=float).tolist()


def with_target_scaling(encoding: Encoding, mean: Any, variance: Any) -> Encoding:
    """Return the encoding that standardises the targets by these moments."""
    return encoding.with_fields(
        target_mean=np.asarray(mean).tolist(), target_deviation=_deviation(mean, variance).tolist()
    )


def _deviation(mean: Any, variance: Any) -> np.ndarray:
    """Return the standard deviation, or 1 for a constant."""
    return np.where(is_constant(mean, variance), 1.0, np.sqrt(variance))


def read_encoding(document: Mapping[str, Any]) -> Encoding:
    """Check and read what `Encoding.to_json` wrote. Raise ValueError if it is damaged."""
    fields = TypeAdapter(dict[str, Any]).validate_python(document)
    known = {name: value for name, value in fields.items() if name in STORED_NAMES}
    return TypeAdapter(Encoding).validate_python(_nested(known))


def _nested(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Sort fields that go by their stored names into a dict for each record."""
    nested: dict[str, Any] = {}
    for stored_name, value in fields.items():
        record, _, name = STORED_NAMES[stored_name].rpartition(".")
        target = nested.setdefault(record, {}) if record else nested
        target[name] = value
    return nested


def encode_text(texts: list[str], alphabet: str, length: int) -> np.ndarray:
    """Return the codes of each text's last `length` characters, with zeros before a shorter one."""
    padded = np.array([text[-length:].rjust(length, "\0") for text in texts], f"<U{length}")
    points, known = padded.view(np.uint32).reshape(len(texts), length), np.array([*map(ord, alphabet)], np.uint32)
    places = np.minimum(np.searchsorted(known, points), len(known) - 1)
    return np.where(known[places] == points, places + 1, 0).astype(np.int32)
