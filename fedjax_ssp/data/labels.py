"""Which labels are classes, and which of them look like slips."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.dataset import Dataset, natural_order
from fedjax_ssp.errors import InputError

GAPS = frozenset(("", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "."))
# A token with this label counts for nothing, as in PyTorch.
IGNORED = -100
_MAX_CLASSES = 100_000
_MAX_UNMAPPED_LABEL = 1000
_log = logging.getLogger(__name__)


def find_classes(data: Dataset, config: DataConfig, own_loss: bool) -> list[Any] | None:
    """Return the labels in the order of the model's outputs, or None for regression."""
    y = data.train.y if data.test is None else np.concatenate([data.train.y, data.test.y])
    if data.y_layout:
        if not own_loss:
            raise InputError(f"{data.origin}: y is a pytree, so give a loss of your own")
        return None
    if config.task == "next_token":
        if y.shape[1:] != data.train.x.shape[1:] or y.dtype.kind not in "iu" or y.max() >= (data.vocabulary or 0):
            raise InputError("data.task: next_token needs model.pretrained and, as y, the id that follows each token")
        return list(range(data.vocabulary or 0))
    if config.positive and config.task == "regression":
        raise InputError("data.positive: a regression has no classes")
    classes = _classes(data, y, "classification" if config.positive else config.task, own_loss)
    if classes and y.dtype.kind == "U":
        warn_of_merged(((meaning(label), label) for label in np.unique(y).tolist()), f"{data.origin}: as labels")
    if classes and config.positive:
        classes = _negative_and_positive(_each_once(_labels_in(y).tolist()), config.positive, data.origin)
    return classes and [data.typed_labels.get(label, label) for label in classes]


def has_ignored_labels(y: np.ndarray) -> bool:
    return y.dtype.kind == "i" and y[0].size > 1 and bool((y == IGNORED).any())


def _labels_in(y: np.ndarray) -> np.ndarray:
    labels = np.unique(y[y != IGNORED] if has_ignored_labels(y) else y)
    if not len(labels):
        raise InputError(f"y: every label is {IGNORED}, and so ignored")
    return labels


def is_among(label: Any, named: Iterable[str]) -> bool:
    """Whether a label is one of those that a key names."""
    return meaning(str(label).casefold()) in {meaning(name.strip().casefold()) for name in named}


def _negative_and_positive(labels: list[Any], positive: list[str], origin: str) -> list[Any]:
    """Two labels keep their names. More become 0 and 1."""
    absent = [name for name in positive if not any(is_among(label, [name]) for label in labels)]
    negative = [label for label in labels if not is_among(label, positive)]
    shown = ", ".join(repr(label) for label in labels[:12])
    if len(negative) in (0, len(labels)):
        raise InputError(f"data.positive: must name some labels of {origin} but not all. They are {shown}.")
    if absent:
        _log.warning("data.positive: %s has no label %r, only %s.", origin, absent[0], shown)
    if gap := next((label for label in negative if str(label).casefold() in GAPS), None):
        _log.warning("data.positive: the label %r looks like a missing one, and counts as negative.", gap)
    return sorted(labels, key=lambda label: label not in negative) if len(labels) == 2 else [0, 1]


def class_weights(wanted: str | Mapping[str, float], classes: list[Any] | None, counts: np.ndarray) -> list[float]:
    """`counts` are the training examples of each class."""
    assert classes
    if isinstance(wanted, str):
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()
    if absent := [name for name in wanted if not any(is_among(label, [name]) for label in classes)]:
        raise InputError(f"data.class_weights: no class {absent[0]!r} among {', '.join(map(str, classes[:12]))}")
    return [next((wanted[name] for name in wanted if is_among(label, [name])), 1.0) for label in classes]


def _classes(data: Dataset, y: np.ndarray, task: str, own_loss: bool) -> list[Any] | None:
    labels = _labels_in(y)
    if y.dtype.kind == "U" and not data.label_numbers:
        if task == "regression":
            raise InputError(f"data.task: regression needs numbers, but {data.origin} has labels that are text")
        if data.alphabet is None:
            _warn_of_slips(labels.tolist(), data.origin)
        return _few_enough(_each_once(natural_order(labels.tolist())), len(y), data.origin, task)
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
        return np.arange(int(labels[-1]) + 1).astype(y.dtype).tolist()
    return _few_enough(_each_once(labels[np.argsort(numbers, kind="stable")].tolist()), len(y), data.origin, task)


def meaning(label: Any) -> Any:
    """`1`, `1.0` and `01` mean the same."""
    try:
        number = Decimal(label.replace(",", ".")) if isinstance(label, str) else None
    except InvalidOperation:
        return label
    return number if number is not None and number.is_finite() else label


def warn_of_merged(meanings_and_spellings: Iterable[tuple[Any, str]], where: str) -> None:
    """`1.0` is surely `1`, but `1.10` and `007` may be codes of their own."""
    seen: dict[Any, str] = {}
    for meant, spelling in meanings_and_spellings:
        twin = seen.setdefault(meant, spelling)
        if twin != spelling and len({one.replace(",", ".").removesuffix(".0") for one in (twin, spelling)}) > 1:
            _log.warning("%s, %r and %r count as one. If they differ, put a letter before each.", where, twin, spelling)
            return


def _each_once(labels: list[Any]) -> list[Any]:
    shortest = {meaning(label): label for label in sorted(labels, key=lambda label: -len(str(label)))}
    return [label for label in labels if shortest[meaning(label)] == label]


def _warn_of_slips(labels: list[str], origin: str) -> None:
    seen: dict[str, str] = {}
    notes = [f"{label!r} looks like a missing label" for label in labels if label.strip().casefold() in GAPS]
    for label in labels:
        folded = unicodedata.normalize("NFKC", label).casefold()
        twin = seen.setdefault(re.sub(r"[\s_]+|[.,;:!?'\"]+$", "", folded) or label, label)
        notes += [f"{twin!r} and {label!r} look alike"] if meaning(twin) != meaning(label) else []
    if notes:
        _log.warning("%s: each label is a class of its own, but %s.", origin, "; ".join(notes[:5]))


def _is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _few_enough(classes: list[Any], examples: int, origin: str, task: str) -> list[Any]:
    if len(classes) > _MAX_CLASSES or (task == "auto" and len(classes) > max(100, examples / 2)):
        raise InputError(
            f"{origin}: {len(classes):,} different labels among {examples:,} examples. "
            f"Set data.task to regression or, for up to {_MAX_CLASSES:,} classes, to classification."
        )
    return classes
