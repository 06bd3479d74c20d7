"""Finds a label that looks like a data-entry error, and would otherwise become a class of its own."""

import difflib
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.tables.spelling import YES_OR_NO, case_errors, is_among, meaning, tidied

_FEW_CLASSES = 20
_COMMON = 10  # rows, from which a label is surely a class


def find_mistyped(rows: Mapping[str, int], config: DataConfig) -> tuple[str, str] | None:
    """Return a label that looks mistyped and a sentence that says why, given the number of rows with each label."""
    for label, meant in _look_alikes(rows).items():
        if not config.positive or is_among(label, config.positive) != is_among(meant, config.positive):
            advice = "Write them alike or, if there are two classes, name each spelling of one in data.positive."
            return label, f"the labels {label!r} and {meant!r} look alike. {advice}"
    common = [label for label in rows if rows[label] >= _COMMON]
    if config.task != "auto" or not 2 <= len(common) <= _FEW_CLASSES or len(rows) > len(common) + 3:
        return None
    usual = sum(rows[label] for label in common)
    rare = min(_COMMON - 1, max(1, usual // 200))
    for label in rows:
        if rows[label] <= rare and _is_out_of_place(label, common):
            advice = "Correct it, or put it in data.missing. If it is a class, set data.task to classification."
            shown = ", ".join(sorted(common)[:8])
            return label, f"the label {label!r} looks like a data-entry error, beside {shown}. {advice}"
    return None


def _look_alikes(rows: Mapping[str, int]) -> dict[str, str]:
    """Return each label that resembles a commoner one, with that label."""
    found = case_errors(rows)
    first: dict[Any, str] = {}
    has_words = any(label.lower() in ("yes", "no", "true", "false") for label in rows)
    are_answers = all(label.lower() in YES_OR_NO or meaning(label) in (0, 1) for label in rows)
    for label in sorted(rows, key=lambda label: (-rows[label], label)):
        plain = re.sub(r"[\s_]+|[.,;:!?'\"]+$", "", unicodedata.normalize("NFKC", label)) or label
        alike = meaning(plain.lower() if len(plain) > 4 else plain)
        if has_words or are_answers:
            alike = YES_OR_NO.get(plain.lower(), alike)
        usual = first.setdefault(alike, label)
        if tidied(usual) != tidied(label):
            found[label] = usual
    return found


def _is_out_of_place(label: str, common: list[str]) -> bool:
    number = meaning(label)
    numbers = [meaning(usual) for usual in common]
    if all(isinstance(usual, Decimal) for usual in numbers):
        return not isinstance(number, Decimal) or number > 2 * max(numbers) + 1 or number < min(numbers) - 1
    # `grade 4` is no misspelling of `grade 3`.
    words = [usual.lower() for usual in common if not re.search(r"\d", usual + label)]
    is_shuffled = any(sorted(label.lower()) == sorted(word) for word in words)
    return len(label) > 2 and (is_shuffled or bool(difflib.get_close_matches(label.lower(), words, cutoff=0.85)))
