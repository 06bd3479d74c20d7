"""Which labels are classes, and which of them look like slips."""

import logging
import re
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from fedjax_ssp.data.dataset import Dataset, natural_order
from fedjax_ssp.errors import InputError

GAPS = frozenset(("", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "."))
_MAX_CLASSES = 100_000
_MAX_UNMAPPED_LABEL = 1000
_log = logging.getLogger(__name__)


def find_classes(data: Dataset, task: str, own_loss: bool) -> list[Any] | None:
    """Return the labels in the order of the model's outputs, or None for regression."""
    y = data.train.y if data.test is None else np.concatenate([data.train.y, data.test.y])
    labels = np.unique(y)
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


def _each_once(labels: list[Any]) -> list[Any]:
    shortest = {meaning(label): label for label in sorted(labels, key=lambda label: -len(str(label)))}
    return [label for label in labels if shortest[meaning(label)] == label]


def _warn_of_slips(labels: list[str], origin: str) -> None:
    seen: dict[str, str] = {}
    notes = [f"{label!r} looks like a missing label" for label in labels if label.strip().casefold() in GAPS]
    for label in labels:
        twin = seen.setdefault(re.sub(r"[\s_]+|[.,;:!?'\"]+$", "", label.casefold()) or label, label)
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
