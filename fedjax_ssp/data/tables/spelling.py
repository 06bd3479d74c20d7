"""Decides when two spellings are one category or one label, and lists the words for a missing value."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

MISSING = frozenset(("", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "."))
# Among categories, these may well be an answer.
MISSING_IN_TEXT = MISSING - {"none", "-", "."}
# These words are no outcome, whichever the positive one is.
UNKNOWN_OUTCOMES = frozenset(("unknown", "unk", "not known", "not recorded", "missing"))
UNKNOWN_OUTCOMES |= {"invalid", "inconclusive", "indeterminate", "equivocal", "pending", "refused"}
UNKNOWN_OUTCOMES |= {"not done", "not tested", "not applicable", "not asked", "no answer", "don't know"}
YES_OR_NO = dict.fromkeys(("yes", "y", "true", "t", "positive", "pos"), 1)
YES_OR_NO |= dict.fromkeys(("no", "n", "false", "f", "negative", "neg"), 0)
# With a leading zero, it is a code and no number.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9]\d*))(?:[.,]0*)?", re.ASCII)
_RARE = 10  # a typing error has at most a tenth as many rows as the spelling that was meant


def meaning(label: Any) -> Any:
    """Return a value that is equal for labels that mean the same. `1` and `1.0` do, and `01` does not."""
    return Decimal(label.replace(",", ".")) if isinstance(label, str) and _NUMBER.fullmatch(label) else label


def is_among(label: Any, named: Iterable[str]) -> bool:
    """Return whether a label is one of those that a key names."""
    return meaning(str(label).casefold()) in {meaning(name.strip().casefold()) for name in named}


def tidied(text: str) -> str:
    """Return a category with plain spacing, and a number in one spelling. One site writes `3.0`, and another `3`."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.replace(",", ".") if _NUMBER.fullmatch(text) else text


def case_errors(rows: Mapping[str, int]) -> dict[str, str]:
    """Return the spellings whose case is plainly a typing error, with what was meant, given the rows of each."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for spelling in sorted(rows, key=lambda spelling: (-rows[spelling], spelling)):
        alike[spelling.lower()].append(spelling)
    corrections: dict[str, str] = {}
    for word, (usual, *others) in alike.items():
        if not others or re.fullmatch(r"((\w)\2\W?)+", word):  # the case of `Aa` is what tells genotypes apart
            continue
        is_word = word in YES_OR_NO or sum(map(str.isalpha, word)) > 2
        usual_cases = (word, word.upper(), word.title(), word.capitalize())
        is_one_word = is_word and sum(spelling not in usual_cases for spelling in (usual, *others)) <= (len(word) > 4)
        if is_one_word or all(_RARE * rows[other] <= rows[usual] for other in others):
            corrections |= dict.fromkeys(others, usual)
    return corrections


def category_names(tables: Sequence[Iterable[str]]) -> dict[str, str]:
    """Return each spelling's category. It is in lower case, unless some table has two spellings that differ by case."""
    case_sensitive: set[str] = set()
    for spellings in tables:
        first: dict[str, str] = {}
        case_sensitive |= {text.lower() for text in spellings if first.setdefault(text.lower(), text) != text}
    return {
        text: text if text.lower() in case_sensitive else text.lower() for spellings in tables for text in spellings
    }
