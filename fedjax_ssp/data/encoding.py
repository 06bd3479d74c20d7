"""The way from the user's features and labels to the model's, and back."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.data.dataset import TOKEN_FORMS, Form
from fedjax_ssp.data.hashing import distinct
from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.data.packing import Layout, unpack
from fedjax_ssp.data.pixels import are_bytes
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.tables.columns import Agreement, Column, compact_rows, features_of, is_constant
from fedjax_ssp.data.tables.missing import MissingCodes
from fedjax_ssp.data.tables.spelling import is_among, meaning
from fedjax_ssp.data.threads import in_threads

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Encoding:
    """Saved with the model, so that it takes raw features and answers with the user's labels."""

    classes: list[Any] | None  # None for regression
    input_shape: tuple[int, ...]  # of one raw example
    label_shape: tuple[int, ...]
    pixels: bool  # from 0 to 255, which are divided by 255
    tokens: int | None = None  # the number of codes, where the inputs are whole numbers
    pool: int = 1
    mean: list[float] | None = None  # one a feature, or one a channel
    deviation: list[float] | None = None
    columns: list[str] | None = None
    alphabet: str | None = None
    # A regression's model learns `(target - target_mean) / target_deviation`. Several targets have one each.
    target_mean: float | list[float] = 0.0
    target_deviation: float | list[float] = 1.0
    cutoff: float = 0.0  # above which a single output means the second class: 0 for a logit, 0.5 for a probability
    table: list[Column] | None = None  # how each of `columns` becomes features
    left_out: dict[str, str] = field(default_factory=dict)  # columns, with the reason
    header: list[str] | None = None  # of tables that have none themselves
    text_column: str | None = None
    positive: list[str] | None = None  # the labels of the second of two classes
    negative: list[str] = field(default_factory=list)  # beside `positive`, the other labels that training had
    class_weights: list[float] | None = None
    ignores_labels: bool = False  # those of some tokens are `IGNORED`
    x_layout: Layout | None = None  # where pytrees are packed
    y_layout: Layout | None = None
    # The place and the value of each column that never varied in training. Any other value is read as that one.
    constants: list[tuple[int, float]] = field(default_factory=list)
    fractions: bool = False  # whether the inputs were images scaled to [0, 1]
    missing: MissingCodes = field(default_factory=list)  # `codes_for` gives those of one column
    value_labels: dict[str, dict[str, str]] = field(default_factory=dict)  # by column, the level of each code
    has_decimal_commas: bool = False
    group_column: str | None = None
    time_column: str | None = None  # for survival, where the output is the log of a relative hazard
    form: Form | None = None
    tokenizer: str | None = None  # the digest of `data.tokenizer`
    rules: Rules = field(default_factory=Rules)

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.classes else int(np.prod(self.label_shape, dtype=int))

    @property
    def positive_class(self) -> Any:
        """The label whose recall, precision and F1 are reported. None unless there are two classes."""
        if len(self.classes or ()) != 2:
            return None
        return ", ".join(self.positive) if len(self.positive or ()) > 1 and self.positive else (self.classes or [])[1]

    @property
    def lack_of_label(self) -> str:
        """The reason that a summary gives for the rows that are left out as unlabelled."""
        return "no label or time" if self.time_column else "no label"

    @property
    def finishes_pixels(self) -> bool:
        """Pixels stay bytes on the accelerator, at a quarter of the size, until a batch is taken."""
        return self.pixels and self.pool == 1

    def store(self, x: np.ndarray) -> np.ndarray:
        """The inputs as an accelerator keeps them."""
        if self.x_layout:
            return x
        if self.finishes_pixels:
            return x.astype(np.uint8, copy=False) if are_bytes(x) else x
        x = self.with_constants(x)
        if self.tokens is not None and (x.dtype.kind != "f" or not (x % 1).any()):
            return x.astype(np.int32, copy=False)
        if self.pool == 1 and self.mean is None and not self.table:
            return x.astype(np.float32, copy=False)
        if self.table:
            return compact_rows(self.table, x, self.scaling_of_columns)
        # In float64, so that a feature with a large offset keeps its digits.
        return by_parts(lambda part: np.nan_to_num(self._standardise(self.scaled(part)).astype(np.float32), False), x)

    @property
    def scaling_of_columns(self) -> list[tuple[float, float]]:
        starts = np.cumsum([0, *(column.width for column in self.table or ())])[:-1]
        return [(self.mean[at], self.deviation[at]) if self.mean and self.deviation else (0, 1) for at in starts]

    def with_constants(self, x: np.ndarray) -> np.ndarray:
        if not self.constants or x.ndim != 2 or x.shape[1:] != self.input_shape:
            return x
        places, values = np.array([at for at, _ in self.constants]), np.array([value for _, value in self.constants])
        if (x[:, places] == values).all():
            return x
        has_marker = np.array([bool(self.table and self.table[at].has_gaps) for at in places])
        x = x.astype(float)
        x[:, places] = np.where(np.isnan(x[:, places]) & has_marker, np.nan, values)
        return x

    def finish(self, x: Any) -> Any:
        """The model's inputs, from stored ones. Works on JAX arrays."""
        if self.x_layout:
            return unpack(self.x_layout, x, scale_images=True)
        if self.table:
            return features_of(self.table, x)
        return self._standardise(x.astype(np.float32) / 255) if self.finishes_pixels else x

    def sample(self) -> Any:
        """A batch of one, as the model is given it."""
        return self.finish(self.store(np.zeros((1, *self.input_shape), np.uint8)))

    def finish_labels(self, y: Any) -> Any:
        return unpack(self.y_layout, y) if self.y_layout else y

    def scaled(self, x: np.ndarray) -> np.ndarray:
        if self.pool > 1:
            height, width = (side - side % self.pool for side in x.shape[1:3])
            corners = itertools.product(range(self.pool), repeat=2)
            x = sum((x[:, top : height : self.pool, left : width : self.pool] for top, left in corners), np.zeros(1))
        return x.astype(float) / (self.pool**2 * (255 if self.pixels else 1))

    def _standardise(self, x: Any) -> Any:
        return x if self.mean is None else (x - np.asarray(self.mean, x.dtype)) / np.asarray(self.deviation, x.dtype)

    @property
    def scales_targets(self) -> bool:
        return (self.target_mean, self.target_deviation) != (0, 1)

    def in_label_units(self, outputs: Any) -> Any:
        """Works on JAX arrays."""
        if not self.scales_targets:
            return outputs
        mean, deviation = (np.asarray(one, np.float32) for one in (self.target_mean, self.target_deviation))
        return (outputs.astype(np.float32).reshape(-1, mean.size) * deviation + mean).reshape(outputs.shape)

    def encode_labels(self, y: np.ndarray, numbers: dict[str, float]) -> np.ndarray:
        if self.form in TOKEN_FORMS:
            return y.astype(np.int32, copy=False)
        y = y.reshape(len(y), *self.label_shape)
        if self.y_layout:
            return y
        if self.classes is None:
            return np.array([numbers[label] for label in y] if numbers else y, np.float32)
        spellings = (lambda label: meaning(str(label)), meaning, str)
        code = {spell(label): place for spell in spellings for place, label in enumerate(self.classes)}
        labels, places, _ = distinct(y.ravel())

        def code_of(label: Any) -> int:
            if self.ignores_labels and label == IGNORED:
                return IGNORED
            if self.positive:
                return is_among(label, self.positive)
            return code[str(label) if str(label) in code else meaning(label)]

        return np.array([code_of(label) for label in labels.tolist()], np.int32)[places].reshape(y.shape)

    def knows(self, label: Any) -> bool:
        try:
            replace(self, label_shape=()).encode_labels(np.array([label]), {})
        except (KeyError, ValueError):
            return False
        return True

    def class_indices(self, outputs: Any) -> Any:
        """Each label's predicted class, or None if the outputs do not score the classes. Works on JAX arrays."""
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
            return (outputs.reshape(labels) > self.cutoff).astype(np.int32)
        return None

    def logits(self, outputs: np.ndarray) -> np.ndarray | None:
        """With the classes on the last axis, or None if the outputs do not score them."""
        if not self.classes or (indices := self.class_indices(outputs)) is None:
            return None
        logits = outputs.astype(float)
        if outputs.size == indices.size and len(self.classes) == 2:
            second = logits.reshape(*indices.shape, 1)
            if self.cutoff:
                return np.log(np.concatenate([1 - second, second], axis=-1).clip(1e-300, 1))
            logits = np.concatenate([np.zeros_like(second), second], axis=-1)
        return logits[..., : len(self.classes)]

    def probabilities(self, outputs: np.ndarray) -> np.ndarray | None:
        """Of the data as it is. Class weights have multiplied each class's odds, so they are divided out."""
        if (logits := self.logits(outputs)) is None:
            return None
        if weights := self.weights_to_take_out:
            logits = logits - np.log(weights)
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    @property
    def weights_to_take_out(self) -> list[float] | None:
        return self.class_weights if self.rules.corrects_for_class_weights else None

    @property
    def weighted_log_odds(self) -> float:
        """What the weights of two classes have added to the second's log-odds."""
        weights = self.weights_to_take_out
        return float(np.log(weights[1] / weights[0])) if weights else 0.0

    def are_targets(self, outputs: Any) -> bool:
        """Whether the outputs predict a regression's labels."""
        has_their_shape = hasattr(outputs, "shape") and np.prod(outputs.shape[1:]) == self.outputs
        return bool(self.classes is None and not self.y_layout and has_their_shape)

    def decode(self, outputs: Any) -> Any:
        """Outputs that are neither classes nor targets stay as they are."""
        if (indices := self.class_indices(outputs)) is not None:
            return np.array(self.classes)[indices]
        return outputs.reshape(len(outputs), *self.label_shape) if self.are_targets(outputs) else outputs


def in_parts(x: np.ndarray, rows: int = _ROWS_AT_ONCE) -> list[np.ndarray]:
    return [x[start : start + rows] for start in range(0, len(x), rows)]


def by_parts(convert: Callable[[np.ndarray], np.ndarray], x: np.ndarray, rows: int = _ROWS_AT_ONCE) -> np.ndarray:
    """`convert(x)`, without a second array of that size."""
    first, *rest = in_parts(x, rows)
    start = convert(first)
    whole = np.empty((len(x), *start.shape[1:]), start.dtype)
    whole[: len(first)] = start
    in_threads(
        lambda pair: np.copyto(pair[0], convert(pair[1])), [*zip(in_parts(whole, rows)[1:], rest, strict=True)], len(x)
    )
    return whole


def mean_and_variance(encoding: Encoding, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each feature or channel."""
    per_last_axis = x.ndim != 3 or not encoding.pixels
    axes = tuple(range(x.ndim - per_last_axis))
    sizes = [len(part) for part in in_parts(x)]
    parts = ((values.mean(axes), values.var(axes)) for values in map(encoding.scaled, in_parts(x)))
    return pooled(np.array(list(parts)).reshape(len(sizes), 2, -1), np.array(sizes))


def pooled(means_and_variances: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of a whole, from those of its parts."""
    means, variances = means_and_variances.swapaxes(0, 1)
    mean = np.average(means, 0, sizes)
    return mean, np.average(variances + (means - mean) ** 2, 0, sizes)


def with_scaling(encoding: Encoding, mean: np.ndarray, variance: np.ndarray) -> Encoding:
    return replace(encoding, mean=mean.tolist(), deviation=_deviation(mean, variance).tolist(), tokens=None)


def with_columns(encoding: Encoding, agreed: Agreement) -> Encoding:
    names = [column.name for column in agreed.table]
    encoding = replace(encoding, table=agreed.table, left_out=agreed.left_out, columns=names, input_shape=(len(names),))
    encoding = replace(encoding, constants=list(agreed.constants))
    return with_scaling(encoding, *agreed.mean_and_variance) if agreed.mean_and_variance else encoding


def target_mean_and_variance(encoding: Encoding, y: np.ndarray, own_loss: bool) -> tuple[Any, Any] | None:
    """Of each target, or None if they are not to be scaled: an own loss's gradients are the user's affair."""
    if encoding.classes or encoding.time_column or own_loss:
        return None
    targets = y.ravel() if y[0].size == 1 else y.reshape(len(y), -1)
    return targets.mean(axis=0, dtype=float).tolist(), targets.var(axis=0, dtype=float).tolist()


def with_target_scaling(encoding: Encoding, mean: Any, variance: Any) -> Encoding:
    return replace(
        encoding, target_mean=np.asarray(mean).tolist(), target_deviation=_deviation(mean, variance).tolist()
    )


def _deviation(mean: Any, variance: Any) -> np.ndarray:
    """What is constant gets the deviation 1."""
    return np.where(is_constant(mean, variance), 1.0, np.sqrt(variance))


def read_encoding(saved: Mapping[str, Any]) -> Encoding:
    return TypeAdapter(Encoding).validate_python(saved)


def encode_text(texts: list[str], alphabet: str, length: int) -> np.ndarray:
    """Return the codes of each text's last `length` characters, with zeros before a shorter one."""
    padded = np.array([text[-length:].rjust(length, "\0") for text in texts], f"<U{length}")
    points, known = padded.view(np.uint32).reshape(len(texts), length), np.array([*map(ord, alphabet)], np.uint32)
    places = np.minimum(np.searchsorted(known, points), len(known) - 1)
    return np.where(known[places] == points, places + 1, 0).astype(np.int32)
