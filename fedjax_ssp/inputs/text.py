"""Users' text on its way in from a file, and out to a spreadsheet."""

import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import webencodings

from fedjax_ssp.errors import InputError

MAX_TEXT_BYTES = 4 * 2**30
_PIECE = 2**16
_SIGNED_NUMBER = re.compile(r"[+-][$€£]?[.,]?\d[\d.,\s']*([eE][+-]?\d+)?[%€]?")
_NEEDS_QUOTES = re.compile('[,;"\t\r\n]')


def read_text(path: Path) -> str:
    return read_utf8(path).tobytes().decode()


def read_utf8(path: Path) -> np.ndarray:
    """Return a file's text as UTF-8 bytes with plain newlines.

    The file is in UTF-8, or in the encoding that its byte-order mark names. A `.gz` is unpacked.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if file.seek(MAX_TEXT_BYTES) and file.read(1):
                raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES // 2**30} GiB for a text file")
            is_large = not isinstance(file, gzip.GzipFile) and path.stat().st_size > _PIECE
            file.seek(0)
            raw = np.asarray(np.memmap(path, np.uint8, "r")) if is_large else np.frombuffer(file.read(), np.uint8)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    pieces = (raw[at : at + _PIECE].tobytes() for at in range(0, len(raw), _PIECE))
    if all(piece.isascii() and b"\r" not in piece for piece in pieces):
        return raw
    try:
        text = webencodings.decode(raw.tobytes(), "utf-8", "strict")[0]
    except UnicodeError as error:
        text = webencodings.decode(raw.tobytes(), "utf-8")[0]
        line = text.partition("\N{REPLACEMENT CHARACTER}")[0].count("\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it with the UTF-8 encoding.") from error
    return np.frombuffer(text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n"), np.uint8)


def number_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return float("nan")


def as_spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running `text` as a formula."""
    risky = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _SIGNED_NUMBER.fullmatch(text)
    return "'" + text if risky else text


def csv_line(cells: Iterable[object]) -> str:
    """Return a line of CSV whose text stays text, also in a spreadsheet that splits at semicolons or tabs."""

    def written(cell: object) -> str:
        if not isinstance(cell, str):
            return "" if cell is None else str(cell)
        cell = as_spreadsheet_text(cell)
        return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell

    return (",".join(map(written, cells)) or '""') + "\n"


def from_spreadsheet_text(cell: str) -> str:
    """Undo `as_spreadsheet_text`."""
    return cell[1:] if as_spreadsheet_text(cell[1:]) == cell else cell


def for_terminal(text: str) -> str:
    """Spell out the control codes with which a file could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def printable(text: str) -> str:
    """Return `text` as one line, with line breaks, control codes and invisible characters spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def column_name(header: str) -> str:
    """Return a header's name as keys spell it. `Step Seconds`, `step-seconds` and `step_seconds` are one column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", header).strip().lower())


def column_names(headers: Iterable[str | None]) -> list[str]:
    return [column_name(header) for header in headers if header]
