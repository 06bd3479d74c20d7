"""Users' text on its way in from a file, and out to a spreadsheet."""

import math
import re
import unicodedata
from pathlib import Path

import webencodings

from fedjax_ssp.errors import InputError

MAX_TEXT_BYTES = 4 * 2**30


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES // 2**30} GiB for a text file")
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it with the UTF-8 encoding.") from error
    return text


def number_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return float("nan")


def as_spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running `text` as a formula."""
    risky = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not math.isfinite(number_or_nan(text))
    return "'" + text if risky else text


def column_name(header: str) -> str:
    """`Step Seconds`, `step-seconds` and `step_seconds` are one column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", header).strip().lower())
