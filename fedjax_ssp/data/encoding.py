"""The way from the user's features and labels to the model's, and back."""

import itertools
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedjax_ssp.data.dataset import Dataset, natural_order
from fedjax_ssp.errors import InputError

_MAX_CLASSES = 100_000
_MAX_UNMAPPED_LABEL = 1000
_ROWS_AT_ONCE = 4096
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoding:
    """Saved with the model, so that it takes raw features and answers with the user's labels."""

    classes: list[Any] | None  # None for regression
    input_shape: tuple[int, ...]  # of one raw example
    label_shape: tuple[int, ...]
    pixels: bool  # uint8 images, which are divided by 255
    tokens: int | None = None  # the number of codes, where the inputs are whole numbers
    pool: int = 1
    mean: list[float] | None = None  # one a feature, or one a channel
    deviation: list[float] | None = None
    columns: list[str] | None = None
    alphabet: str | None = None
    # A regression's model learns `(target - target_mean) / target_deviation`.
    target_mean: float = 0.0
    target_deviation: float = 1.0

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.classes else int(np.prod(self.label_shape, dtype=int))

    @property
    def finishes_pixels(self) -> bool:
        """Pixels stay bytes on the accelerator, at a quarter of the size, until a batch is taken."""
        return self.pixels and self.pool == 1

    def store(self, x: np.ndarray) -> np.ndarray:
        """The inputs as an accelerator keeps them."""
        if self.finishes_pixels:
            return x
        if self.tokens is not None and (x.dtype.kind != "f" or not (x % 1).any()):
            return x.astype(np.int32, copy=False)
        if self.pool == 1 and self.mean is None:
            return x.astype(np.float32, copy=False)
        # In float64, so that a feature with a large offset keeps its digits.
        return np.concatenate([self._standardise(self.scaled(part)).astype(np.float32) for part in in_parts(x)])

    def finish(self, x: Any) -> Any:
        """The model's inputs, from stored ones. Works on JAX arrays."""
        return self._standardise(x.astype(np.float32) / 255) if self.finishes_pixels else x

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
        return outputs.astype(np.float32) * self.target_deviation + self.target_mean if self.scales_targets else outputs

    def encode_labels(self, y: np.ndarray, numbers: dict[str, float]) -> np.ndarray:
        y = y.reshape(len(y), *self.label_shape)
        if self.classes is None:
            return np.array([numbers[label] for label in y] if numbers else y, np.float32)
        code = {label: place for place, label in enumerate(self.classes)}
        labels, places = np.unique(y, return_inverse=True)
        return np.array([code[label] for label in labels.tolist()], np.int32)[places].reshape(y.shape)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        if self.classes is None:
            return outputs.reshape(len(outputs), *self.label_shape) if outputs[0].size == self.outputs else outputs
        if outputs.ndim == 1 or outputs.shape[-1] == 1:
            return np.array(self.classes)[(outputs.reshape(len(outputs)) > 0) * (len(self.classes) - 1)]
        return np.array(self.classes)[outputs[..., : len(self.classes)].argmax(axis=-1)]


def in_parts(x: np.ndarray) -> list[np.ndarray]:
    return [x[start : start + _ROWS_AT_ONCE] for start in range(0, len(x), _ROWS_AT_ONCE)]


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


def target_mean_and_variance(encoding: Encoding, y: np.ndarray, own_loss: bool) -> tuple[float, float] | None:
    """None where targets are not to be scaled: the size of an own loss's gradients is the user's affair."""
    return None if encoding.classes or own_loss else (float(y.mean(dtype=float)), float(y.var(dtype=float)))


def with_target_scaling(encoding: Encoding, mean: Any, variance: Any) -> Encoding:
    return replace(encoding, target_mean=float(mean), target_deviation=float(_deviation(mean, variance)))


def _deviation(mean: Any, variance: Any) -> np.ndarray:
    """What is constant gets the deviation 1."""
    return np.where(np.sqrt(variance) > 1e-14 * np.abs(mean), np.sqrt(variance), 1.0)


def find_classes(data: Dataset, task: str, own_loss: bool) -> list[Any] | None:
    """Return the labels in the order of the model's outputs, or None for regression."""
    y = data.train.y if data.test is None else np.concatenate([data.train.y, data.test.y])
    labels = np.unique(y)
    if y.dtype.kind == "U" and not data.label_numbers:
        if task == "regression":
            raise InputError(f"data.task: regression needs numbers, but {data.origin} has labels that are text")
        return _few_enough(natural_order(labels.tolist()), len(y), data.origin, task)
    numbers = np.array([data.label_numbers[label] for label in labels]) if data.label_numbers else labels
    whole = bool((numbers == np.round(numbers.astype(float))).all())
    meant_as_floats = y.dtype.kind == "f" and (own_loss or y[0].size > 1)
    if task == "auto" and not own_loss and _is_one_hot(y):
        _log.warning("%s: y looks one-hot. To learn classes, give each example's class, as y.argmax(1).", data.origin)
    if task == "regression" or (task == "auto" and (not whole or meant_as_floats)):
        return None
    if data.alphabet is not None and y.dtype.kind == "i" and y.ndim > 1:
        return list(range(len(data.alphabet) + 1))
    if task == "auto" and len(labels) > max(20, y.size / 10):
        hint = "If they are quantities, set data.task to regression."
        _log.warning("%s: its %d different labels are taken as classes. %s", data.origin, len(labels), hint)
    if y.dtype.kind in "iuf" and whole and labels[0] >= 0 and labels[-1] < max(_MAX_UNMAPPED_LABEL, 2 * len(labels)):
        # Class indices are kept, so that they fit a model that was made for them.
        labels = np.arange(int(labels[-1]) + 1).astype(y.dtype)
        return labels.tolist()
    return _few_enough(labels[np.argsort(numbers, kind="stable")].tolist(), len(y), data.origin, task)


def _is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _few_enough(classes: list[Any], examples: int, origin: str, task: str) -> list[Any]:
    if len(classes) > _MAX_CLASSES or (task == "auto" and len(classes) > max(100, examples / 2)):
        raise InputError(
            f"{origin}: {len(classes):,} different labels among {examples:,} examples. "
            f"Set data.task to regression or, for up to {_MAX_CLASSES:,} classes, to classification."
        )
    return classes


def encode_text(texts: list[str], alphabet: str, length: int) -> np.ndarray:
    """Return the codes of each text's last `length` characters, with zeros before a shorter one."""
    padded = np.array([text[-length:].rjust(length, "\0") for text in texts], f"<U{length}")
    points, known = padded.view(np.uint32).reshape(len(texts), length), np.array([*map(ord, alphabet)], np.uint32)
    places = np.minimum(np.searchsorted(known, points), len(known) - 1)
    return np.where(known[places] == points, places + 1, 0).astype(np.int32)
