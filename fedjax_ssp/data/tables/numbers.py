"""Parses numbers as people type them: with either decimal mark, thousands separators, a currency or a unit."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_ssp.data.tables.formats.text_arrays import SAMPLE_SIZE, as_arrow, empty_as_null, holds, holds_above, sampled

_USUAL_MISSING = ("", "?", "NA", "N/A", "NULL", "null", "None")  # `plain_numbers` reads these too
_USUAL_MISSING_CELLS = pa.array(_USUAL_MISSING, pa.large_string())
_NULL = pa.scalar(None, pa.large_string())
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_GROUP_MARKS = _SPACES + "'\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN = "[+\N{MINUS SIGN}-]?"
_MONEY = "$¢£¥₠-₿"
_LETTERS = "A-Za-zµÀ-ÖØ-öø-ž\N{GREEK CAPITAL LETTER ALPHA}-\N{GREEK SMALL LETTER OMEGA}"
_CURRENCY = f"(?:(?:US|[ACR])?[{_MONEY}]|USD|EUR|GBP|CHF)"
_UNIT = f"[{_LETTERS}{_MONEY}%‰°][{_LETTERS}%/²³.]{{0,11}}"
_EXPONENT = r"(?:[eE][+-]?\d+)?"
_TWO_WAYS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


def _with_affixes(digits: str) -> str:
    before = rf"(?P<sign>{_SIGN})(?P<currency>{_CURRENCY}?)[{_SPACES}]?(?P<late_sign>{_SIGN})"
    return rf"^\s*{before}(?P<digits>{digits})[{_SPACES}]?(?P<unit>(?:{_UNIT})?)\s*$"


_AMOUNT = _with_affixes(rf"[.,]?\d(?:[\d.,{_GROUP_MARKS}]*\d)?\.?{_EXPONENT}")


def _in_groups(mark: str) -> str:
    other = "," if mark == "." else "."
    return rf"[1-9]\d{{0,2}}(?:[{other}{_GROUP_MARKS}]\d{{3}})+"


def _grammar(mark: str) -> str:
    return rf"[+-]?(?:{_in_groups(mark)}(?:[{mark}]\d+)?|(?:\d+[{mark}]?\d*|[{mark}]\d+){_EXPONENT})"


def _with_decimals(mark: str) -> str:
    """Return a pattern for the numbers in which this mark cannot separate thousands."""
    return rf"\d*[{mark}](?:\d{{1,2}}|\d{{4,}}){_EXPONENT}|(?:0?|\d{{4,}})[{mark}]\d{{3}}"


def _with_groups(mark: str) -> str:
    """Return a pattern for the numbers whose groups of thousands show that this is the decimal mark."""
    other = "," if mark == "." else "."
    return rf"{_in_groups(mark)}[{mark}]\d+|[1-9]\d{{0,2}}(?:[{other}]\d{{3}}){{2,}}"


class Amounts(NamedTuple):
    """The numbers and units in some cells."""

    values: np.ndarray  # NaN where there is no number
    units: pd.Series  # the currency or unit of each number; empty for none
    two_ways: np.ndarray  # the mark of a number like `1.234`, which may be a decimal one or separate thousands


def plain_numbers(cells: pa.ChunkedArray, mark: str = ".") -> np.ndarray | None:
    """Return the values of a column that has only bare numbers and the usual missing values, or else None.

    This is the fast path for large tables. The result may be read-only.
    """

    def cast(given: pa.ChunkedArray) -> np.ndarray:
        if mark == ",":
            given = pc.replace_substring(given, ",", ".")
        if holds_above(given, "9"):  # a letter or a question mark
            given = pc.if_else(pc.is_in(given, _USUAL_MISSING_CELLS), _NULL, given)
        else:
            given = empty_as_null(given)
        return given.cast(pa.float64()).to_numpy()

    if mark == "," and holds(cells, "."):
        return None
    try:
        if len(cells) > 5 * SAMPLE_SIZE:  # Arrow is slow to refuse a long column of text
            cast(cells[:SAMPLE_SIZE])
        return cast(cells)
    except pa.ArrowInvalid:
        return None


def amounts(cells: pd.Series, mark: str) -> Amounts:
    """Parse each cell as a number with an optional unit. The decimal `mark` settles those that read two ways."""
    parts = pc.extract_regex(pa.array(cells), _AMOUNT)

    def part(name: str) -> pd.Series:
        return pd.Series(pd.array(pc.struct_field(parts, name).fill_null(""), cells.dtype))

    text = (part("sign") + part("late_sign")).str.replace("\N{MINUS SIGN}", "-") + part("digits")
    fits = {decimal: _matches(text, f"^{_grammar(decimal)}$") for decimal in ".,"}
    two_ways = _matches(text, f"^{_TWO_WAYS}$")
    has_comma = fits[","] & (~fits["."] | (two_ways & (mark == ",")))
    bare = text.str.replace(f"[,{_GROUP_MARKS}]", "", regex=True)
    bare[has_comma] = text[has_comma].str.replace(f"[.{_GROUP_MARKS}]", "", regex=True).str.replace(",", ".")
    is_number = fits["."] | fits[","]
    values = pa.array(bare.where(is_number)).cast(pa.float64()).to_numpy(zero_copy_only=False).copy()
    marks = np.where(two_ways, np.where(_matches(text, ","), ",", "."), "")
    return Amounts(values, (part("currency") + part("unit")).where(is_number, ""), marks)


def sample_of(cells: pa.ChunkedArray) -> list[str]:
    """Return the distinct cells among the `sampled` ones, without the usual missing values."""
    some = sampled(cells).unique().to_pylist()
    return [cell for cell in dict.fromkeys(map(str.strip, some)) if cell not in _USUAL_MISSING]


def share_of_numbers(cells: pa.ChunkedArray) -> float:
    """Return the share of numbers in a sample of the distinct cells, or 1 if all are missing."""
    some = sample_of(cells)
    return float(np.mean([bool(re.match(_AMOUNT, cell)) for cell in some])) if some else 1.0


def shows_mark(cells: pa.ChunkedArray, mark: str) -> bool:
    """Return whether some number can only be read with this decimal mark."""
    if not (holds(cells, ".") or holds(cells, ",")):
        return False
    pattern = _with_affixes(f"{_with_decimals(mark)}|{_with_groups(mark)}")
    return any(_matches(some, pattern).any() for some in (cells[:SAMPLE_SIZE], cells[SAMPLE_SIZE:]))


def shows_groups(cells: pa.ChunkedArray) -> bool:
    return bool(_matches(cells, _with_affixes(f"{_with_groups('.')}|{_with_groups(',')}")).any())


def may_hold_numbers(cells: pa.ChunkedArray) -> bool:
    return bool(_matches(cells, _AMOUNT).any())


def _matches(cells: pa.ChunkedArray | pd.Series, pattern: str) -> np.ndarray:
    cells = as_arrow(cells) if isinstance(cells, pd.Series) else cells
    if len(cells) <= SAMPLE_SIZE:  # Arrow would compile the pattern at each call
        return np.array([bool(re.search(pattern, cell, re.ASCII)) for cell in cells.to_pylist()], bool)
    return pc.match_substring_regex(cells, pattern).to_numpy().astype(bool)
