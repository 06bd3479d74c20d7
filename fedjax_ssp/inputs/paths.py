"""Paths as users give them."""

import hashlib
import os
import re
from pathlib import Path

from fedjax_ssp.errors import InputError

TABLE_SUFFIXES: tuple[str, ...] = (".csv", ".tsv", ".txt", ".data", ".jsonl", ".parquet", ".xlsx")
TABLE_SUFFIXES += (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")


def local_path(given: str | Path, key: str, folder: Path = Path()) -> Path:
    """Return the absolute path. A relative one starts from `folder`; `key` is the key or flag to blame."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{key}: expected a path, but got {type(given).__name__}")
    if re.match(r"[a-zA-Z][\w+.-]+:/", str(given)):
        raise InputError(f"{key}: {given} is a URL. Mount the bucket or download the file, and give that path.")
    try:
        path = (folder / Path(given).expanduser()).resolve()
        str(path).encode()  # it must fit in config.toml
        path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{key}: cannot use the path {str(given)[:200]!r}: {str(error)[:200]}") from error
    return path


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, ignoring `.gz`: that of `rows.CSV.gz` is `.csv`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
