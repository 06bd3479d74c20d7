"""Users' text on its way in from a file, and out to a spreadsheet."""

import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import webencodings

from fedjax_ssp.errors import InputError

MAX_TEXT_BYTES = 4 * 2**30


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or what a byte-order mark says."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES // 2**30} GiB for a text file")
        with path.open("rb") as raw:
            encoding = webencodings.iter_decode([raw.read(3)], "utf-8")[1].name
        with path.open(encoding="utf-8-sig" if encoding == "utf-8" else "utf-16") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        text = webencodings.decode(path.read_bytes(), "utf-8")[0]
        line = text.partition("\N{REPLACEMENT CHARACTER}")[0].count("\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it with the UTF-8 encoding.") from error


def number_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return float("nan")


def as_spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running `text` as a formula."""
    risky = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not math.isfinite(number_or_nan(text))
    return "'" + text if risky else text


def from_spreadsheet_text(cell: str) -> str:
    return cell[1:] if as_spreadsheet_text(cell[1:]) == cell else cell


def for_terminal(text: str) -> str:
    """Spell out the control codes with which a file could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def column_name(header: str) -> str:
    """`Step Seconds`, `step-seconds` and `step_seconds` are one column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", header).strip().lower())
