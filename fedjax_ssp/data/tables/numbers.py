"""Numbers as people type them: with either decimal mark, with thousands separators, with a currency or a unit."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

SAMPLE = 200
DIGITS = b"0123456789"
USUAL_GAPS = ("", "?", "NA", "N/A", "NULL", "null", "None")  # these need not cost a column the quick path
_GAP_CELLS, _NO_CELL = pa.array(USUAL_GAPS, pa.large_string()), pa.scalar(None, pa.large_string())
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_GROUP_MARKS = _SPACES + "'\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN = "[+\N{MINUS SIGN}-]?"
_MONEY, _LETTERS = "$¢£¥₠-₿", "A-Za-zµÀ-ÖØ-öø-ž\N{GREEK CAPITAL LETTER ALPHA}-\N{GREEK SMALL LETTER OMEGA}"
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
    """Numbers in which this mark cannot separate thousands."""
    return rf"\d*[{mark}](?:\d{{1,2}}|\d{{4,}}){_EXPONENT}|(?:0?|\d{{4,}})[{mark}]\d{{3}}"


def _with_groups(mark: str) -> str:
    """Numbers whose groups of thousands show that this is the decimal mark."""
    other = "," if mark == "." else "."
    return rf"{_in_groups(mark)}[{mark}]\d+|[1-9]\d{{0,2}}(?:[{other}]\d{{3}}){{2,}}"


class Amounts(NamedTuple):
    """What some cells hold."""

    values: np.ndarray  # NaN where there is no number
    units: pd.Series  # the currency or unit of each number; empty for none
    two_ways: np.ndarray  # the mark of a number like `1.234`, which may be a decimal one or separate thousands


def plain_numbers(cells: pa.ChunkedArray, mark: str = ".") -> np.ndarray | None:
    """The quick way, for a column of nothing but bare numbers and usual missing values. None for any other.

    The result may be the table's own memory, which is read-only.
    """

    def cast(given: pa.ChunkedArray) -> np.ndarray:
        given = pc.replace_substring(given, ",", ".") if mark == "," else given
        is_missing = pc.is_in(given, _GAP_CELLS)
        given = pc.if_else(is_missing, _NO_CELL, given) if pc.any(is_missing).as_py() else given
        return given.cast(pa.float64()).to_numpy()

    if cells.type == pa.float64():
        return cells.to_numpy()
    if mark == "," and holds(cells, "."):
        return None
    try:
        if len(cells) > 100 * SAMPLE:  # Arrow is slow to refuse a long column of text
            cast(cells[:SAMPLE])
        return cast(cells)
    except pa.ArrowInvalid:
        return None


def amounts(cells: pd.Series, mark: str) -> Amounts:
    """`mark` settles the numbers that read two ways."""
    parts = pc.extract_regex(pa.array(cells), _AMOUNT)

    def part(name: str) -> pd.Series:
        return pd.Series(pd.array(pc.struct_field(parts, name).fill_null(""), cells.dtype))

    text = (part("sign") + part("late_sign")).str.replace("\N{MINUS SIGN}", "-") + part("digits")
    fits = {one: _matches(text, f"^{_grammar(one)}$") for one in ".,"}
    two_ways = _matches(text, f"^{_TWO_WAYS}$")
    has_comma = fits[","] & (~fits["."] | (two_ways & (mark == ",")))
    bare = text.str.replace(f"[,{_GROUP_MARKS}]", "", regex=True)
    bare[has_comma] = text[has_comma].str.replace(f"[.{_GROUP_MARKS}]", "", regex=True).str.replace(",", ".")
    is_number = fits["."] | fits[","]
    values = pa.array(bare.where(is_number)).cast(pa.float64()).to_numpy(zero_copy_only=False).copy()
    marks = np.where(two_ways, np.where(_matches(text, ","), ",", "."), "")
    return Amounts(values, (part("currency") + part("unit")).where(is_number, ""), marks)


def as_arrow(cells: pd.Series) -> pa.ChunkedArray:
    array = pa.array(cells.array)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return cells if cells.type == pa.large_string() else pc.if_else(pc.is_nan(cells), "", cells.cast(pa.large_string()))


def holds(cells: pa.ChunkedArray, character: str) -> bool:
    """By the column's bytes, which is far quicker than cell by cell."""
    if cells.type != pa.large_string():
        return False
    return any((data[ends[0] : ends[-1]] == ord(character)).any() for ends, data in map(_bytes_of, cells.chunks))


def starts_with(cells: pa.ChunkedArray, first: str, second: bytes | None = None) -> np.ndarray:
    """Whether each cell begins with this character and, if some are given, goes on with one of those."""

    def of_chunk(chunk: pa.Array) -> np.ndarray:
        ends, data = _bytes_of(chunk)
        if not len(data):
            return np.zeros(len(chunk), bool)
        found = data.take(ends[:-1], mode="clip") == ord(first)
        rows = np.flatnonzero(found)
        found[rows] = ends[rows + 1] - ends[rows] > (second is not None)
        if second:
            found[rows] &= np.isin(data.take(ends[rows] + 1, mode="clip"), list(second))
        return found

    if cells.type != pa.large_string():
        return np.zeros(len(cells), bool)
    return np.concatenate([np.zeros(0, bool), *map(of_chunk, cells.chunks)])


def end_differently(cells: pa.ChunkedArray) -> bool:
    """Whether no two cells of text have the same last eight bytes. Most ids show so that they all differ."""

    def ends_of(chunk: pa.Array) -> np.ndarray:
        ends, data = _bytes_of(chunk)
        padded = np.concatenate([np.zeros(8, np.uint8), data[: ends[-1]]])
        words = np.ndarray(ends[-1] + 1, "<u8", padded, strides=(1,))
        return words[ends[1:]] >> (64 - 8 * np.minimum(np.diff(ends), 8)).astype(np.uint64)

    words = np.sort(np.concatenate([np.zeros(0, np.uint64), *map(ends_of, cells.chunks)]))
    return not (words[1:] == words[:-1]).any()


def sampled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Some from all over the column, wherever its chunks end. Arrow's own `take` would first join those."""
    step, starts = max(1, len(cells) // SAMPLE), np.cumsum([0, *map(len, cells.chunks)])
    some = [
        chunk.take(np.arange(-start % step, len(chunk), step))
        for chunk, start in zip(cells.chunks, starts, strict=False)
    ]
    return pa.chunked_array(some, cells.type)


def sample_of(cells: pa.ChunkedArray) -> list[str]:
    """The different cells among the `sampled` ones, without the usual missing values."""
    some = as_text(sampled(cells)).unique().to_pylist()
    return [cell for cell in dict.fromkeys(map(str.strip, some)) if cell not in USUAL_GAPS]


def share_of_numbers(cells: pa.ChunkedArray) -> float:
    some = sample_of(cells)
    return float(np.mean([bool(re.match(_AMOUNT, cell)) for cell in some])) if some else 1.0


def shows_mark(cells: pa.ChunkedArray, mark: str) -> bool:
    """Whether some number can only be read with this decimal mark."""
    if not (holds(cells, ".") or holds(cells, ",")):
        return False
    pattern = _with_affixes(f"{_with_decimals(mark)}|{_with_groups(mark)}")
    return any(_matches(some, pattern).any() for some in (cells[:SAMPLE], cells[SAMPLE:]))


def shows_groups(cells: pa.ChunkedArray) -> bool:
    return bool(_matches(cells, _with_affixes(f"{_with_groups('.')}|{_with_groups(',')}")).any())


def may_hold_numbers(cells: pa.ChunkedArray) -> bool:
    return bool(_matches(cells, _AMOUNT).any())


def _matches(cells: pa.ChunkedArray | pd.Series, pattern: str) -> np.ndarray:
    cells = as_arrow(cells) if isinstance(cells, pd.Series) else cells
    if len(cells) <= SAMPLE:  # Arrow would compile the pattern at each call
        return np.array([bool(re.search(pattern, cell, re.ASCII)) for cell in cells.to_pylist()], bool)
    return pc.match_substring_regex(cells, pattern).to_numpy().astype(bool)


def _bytes_of(chunk: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Where each cell starts, and where the last ends; and the bytes."""
    _, ends, data = chunk.buffers()
    if not len(chunk):
        return np.zeros(1, int), np.zeros(0, np.uint8)
    return np.frombuffer(ends, np.int64, len(chunk) + 1, 8 * chunk.offset), np.frombuffer(data or b"", np.uint8)
