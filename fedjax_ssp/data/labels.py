"""Decides which labels are classes, in which order, and which of two is the positive one."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.checks.label_spelling import find_mistyped
from fedjax_ssp.data.dataset import Dataset, natural_order
from fedjax_ssp.data.hashing import distinct
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.spelling import YES_OR_NO, is_among, meaning
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import number_or_nan

# A token with this label counts for nothing, as in PyTorch.
IGNORED = -100
_MAX_CLASSES = 100_000
_MAX_TOKENS = 2**22
_MAX_UNMAPPED_LABEL = 1000
_FEW_CLASSES = 20


def find_classes(data: Dataset, config: DataConfig, own_loss: bool) -> list[Any] | None:
    """Return the labels in the order of the model's outputs, or None for regression."""
    y = data.train.y if data.test is None else np.concatenate([data.train.y, data.test.y])
    if data.arrays.y_layout:
        if not own_loss:
            raise InputError(f"{data.origin}: y is a pytree, so give a loss of your own")
        return None
    if config.time_column:
        if data.labels.events and data.rules.obeys_declarations:
            require_positive(data.labels.events, config.positive, data.origin)
        return None
    if config.task == "next_token":
        return list(range(_vocabulary(data, y)))
    if config.task == "regression":
        if config.positive:
            raise InputError("data.positive: a regression has no classes")
        if y.dtype.kind == "U" and not data.labels.numbers:
            raise InputError(f"data.task: regression needs numbers, but {data.origin} has labels that are text")
        return None
    labels, counts = data.distinct_labels[::2] if y.dtype.kind == "U" and data.test is None else _labels_in(y)
    if not len(labels):
        raise InputError(f"y: every label is {IGNORED}, and so ignored")
    task = "classification" if config.positive else config.task
    if y.dtype.kind == "U" and not data.labels.numbers:
        rows = data.labels.rows or dict(zip(labels.tolist(), counts.tolist(), strict=True))
        classes: list[Any] | None = _text_classes(data, rows, config)
    else:
        classes = _numeric_classes(data, y, labels, task, own_loss)
    if classes and config.positive:
        classes = _negative_and_positive(_each_once(labels.tolist()), config.positive, data.origin)
        if data.rules.obeys_declarations:
            require_positive(labels.tolist(), config.positive, data.origin)
    if classes:
        _refuse_two_names(data)
    return classes and [data.labels.typed.get(label, label) for label in _few_enough(classes, y, data, task)]


def _vocabulary(data: Dataset, y: np.ndarray) -> int:
    """Return the tokenizer's or the alphabet's size, or else one more than the highest token id."""
    known = data.text.vocabulary or (data.text.alphabet and len(data.text.alphabet) + 1)
    if data.reader:
        return known or int(data.inputs.max()) + 1
    x = data.train.x if data.test is None else np.concatenate([data.train.x, data.test.x])
    if x.ndim != 2 or y.shape != x.shape or {x.dtype.kind, y.dtype.kind} - {"i", "u"}:
        raise InputError("data.task: next_token needs text, or rows of token ids with, as y, the id that follows each")
    highest = max(int(x.max()), int(y.max()))
    if highest >= (known or _MAX_TOKENS) or ((y < 0) & (y != IGNORED)).any():
        raise InputError(
            f"{data.origin}: each id must lie from 0 to {(known or _MAX_TOKENS) - 1:,}, or in y be {IGNORED}"
        )
    return known or highest + 1


def _labels_in(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counted = y[y != IGNORED] if has_ignored_labels(y) else y.ravel()
    return distinct(counted)[::2] if y.dtype.kind == "U" else np.unique(counted, return_counts=True)


def has_ignored_labels(y: np.ndarray) -> bool:
    return y.dtype.kind == "i" and y[0].size > 1 and bool((y == IGNORED).any())


def has_an_order(labels: list[Any]) -> bool:
    """Return whether the labels themselves show which is positive, as numbers do, and yes and no."""
    return all(not isinstance(meaning(label), str) or label.lower() in YES_OR_NO for label in labels)


def class_weights(wanted: str | Mapping[str, float], classes: list[Any] | None, counts: np.ndarray) -> list[float]:
    """Return each class's weight in the loss, given `data.class_weights` and each class's training examples."""
    assert classes
    if isinstance(wanted, str):
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()
    if absent := [name for name in wanted if not any(is_among(label, [name]) for label in classes)]:
        raise InputError(f"data.class_weights: no class {absent[0]!r} among {', '.join(map(str, classes[:12]))}")
    return [next((wanted[name] for name in wanted if is_among(label, [name])), 1.0) for label in classes]


def _negative_and_positive(labels: list[Any], positive: list[str], origin: str) -> list[Any]:
    """Return the two classes under `data.positive`. Two labels keep their names, and more become 0 and 1."""
    negative = [label for label in labels if not is_among(label, positive)]
    shown = ", ".join(repr(label) for label in labels[:12])
    if len(negative) in (0, len(labels)):
        raise InputError(f"data.positive: must name some labels of {origin} but not all. They are {shown}.")
    for name in positive:
        if any(is_among(label, [name]) for label in labels):
            continue
        words = [str(label) for label in negative if not re.search(r"\d", f"{label}{name}")]
        if near := difflib.get_close_matches(name, words, cutoff=0.8):
            raise InputError(f"data.positive: {origin} has no label {name!r}. Did you mean {near[0]!r}?")
    return sorted(labels, key=lambda label: label not in negative) if len(labels) == 2 else [0, 1]


def require_positive(labels: Sequence[Any], positive: Sequence[str], origin: str) -> None:
    """Refuse a code of `data.positive` that is not among `labels`, which must be those of all the data."""
    present = [name for name in positive if any(is_among(label, [name]) for label in labels)]
    if absent := [name for name in positive if name not in present]:
        advice = f" If that is as it should be: {config_line('data.positive', present)}" if present else ""
        shown = ", ".join(repr(label) for label in labels[:12])
        raise InputError(f"data.positive: no row of {origin} has the label {absent[0]!r}. They have {shown}.{advice}")


def negative_labels(data: Dataset, positive: Sequence[str]) -> list[str]:
    """Return the labels that count as negative, or for survival as censored, beside `data.positive`."""
    if data.labels.events or not positive:
        return [label for label in data.labels.events if positive and not is_among(label, positive)]
    if data.train.y.ndim > 1:
        return []
    return [str(label) for label in _each_once(data.distinct_labels[0].tolist()) if not is_among(label, positive)]


def _refuse_two_names(data: Dataset) -> None:
    """Refuse two labels with one code. One device may write a class as its value label, and another as its code."""
    first: dict[float, str] = {}
    for label, number in data.labels.numbers.items():
        other = first.setdefault(number, label)
        has_words = any(np.isnan(number_or_nan(name.replace(",", "."))) for name in (other, label))
        if has_words and other.casefold() != label.casefold():
            raise InputError(
                f"{data.origin}: the labels {other!r} and {label!r} have the same code. Name the positive class by "
                "its code in data.positive, or write the labels alike."
            )


def _text_classes(data: Dataset, rows: Mapping[str, int], config: DataConfig) -> list[Any]:
    if data.text.alphabet is None and not data.is_read_from_tables and (mistyped := find_mistyped(rows, config)):
        raise InputError(f"{data.origin}: {mistyped[1]}")
    classes = _each_once(natural_order(rows))
    if len(classes) != 2:
        return classes
    if has_an_order(classes):
        return sorted(classes, key=lambda label: YES_OR_NO.get(label.lower(), meaning(label)))
    return sorted(classes, key=lambda label: -rows[label])


def _numeric_classes(data: Dataset, y: np.ndarray, labels: np.ndarray, task: str, own_loss: bool) -> list[Any] | None:
    numbers = np.array([data.labels.numbers[label] for label in labels]) if data.labels.numbers else labels
    whole = bool((numbers == np.round(numbers.astype(float))).all())
    if task == "auto" and not own_loss and _is_one_hot(y):
        raise InputError(
            f"{data.origin}: y looks one-hot. Give each example's class, as y.argmax(1), or else set data.task."
        )
    if task == "auto" and (not whole or (y.dtype.kind == "f" and (own_loss or y[0].size > 1))):
        return None
    if data.text.alphabet is not None and y.dtype.kind == "i" and y.ndim > 1:
        return list(range(len(data.text.alphabet) + 1))
    if task == "auto" and y[0].size == 1 and len(labels) > max(_FEW_CLASSES, len(y) / 10):
        raise _too_many(len(labels), len(y), data.origin)
    are_indices = y[0].size > 1 or len(labels) == 1 or (labels[0] == 0 and len(labels) > 2)
    is_dense = (
        y.dtype.kind in "iuf" and whole and 0 <= labels[0] <= labels[-1] < max(_MAX_UNMAPPED_LABEL, 2 * len(labels))
    )
    if is_dense and are_indices:  # then one that is absent is a class all the same
        return np.arange(int(labels[-1]) + 1).astype(y.dtype).tolist()
    return _each_once(labels[np.argsort(numbers, kind="stable")].tolist())


def _each_once(labels: list[Any]) -> list[Any]:
    """Return the labels with only the shortest spelling of each number."""
    shortest = {meaning(label): label for label in sorted(labels, key=lambda label: -len(str(label)))}
    return [label for label in labels if shortest[meaning(label)] == label]


def _is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _few_enough(classes: list[Any], y: np.ndarray, data: Dataset, task: str) -> list[Any]:
    is_text = y.dtype.kind == "U" and not data.labels.numbers
    if len(classes) > _MAX_CLASSES or (task == "auto" and is_text and len(classes) > max(100, len(y) / 2)):
        raise _too_many(len(classes), len(y), data.origin)
    return classes


def _too_many(labels: int, examples: int, origin: str) -> InputError:
    return InputError(
        f"{origin}: {labels:,} different labels among {examples:,} examples. "
        f"Set data.task to regression or, for up to {_MAX_CLASSES:,} classes, to classification."
    )
