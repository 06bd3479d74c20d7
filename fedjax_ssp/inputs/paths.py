"""Paths as users give them."""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from fedjax_ssp.errors import InputError

TABLE_SUFFIXES: tuple[str, ...] = (".csv", ".tsv", ".txt", ".data", ".jsonl", ".parquet", ".xlsx")
TABLE_SUFFIXES += (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")


@dataclass(frozen=True)
class Url:
    """A place in a bucket."""

    scheme: str
    bucket: str
    key: str  # empty at the top of the bucket

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "Url":
        return replace(self, key=f"{self.key}/{name}" if self.key else name)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> "Url":
        return replace(self, key=self.key.rpartition("/")[0])


def is_plain_name(name: str) -> bool:
    """Return whether an object's name is a path that stays within its folder, and that no other name also spells."""
    return not {"", ".", ".."} & set(name.split("/")) and not re.search(r"[\0\\]", name)


def as_url(given: object, key: str) -> Url | None:
    """Return the place in a bucket that is named, if one is. A `Path` has lost one of the two slashes."""
    if not (found := re.fullmatch(r"(gs|s3)://?([^/]*)/?(.*?)/*", str(given), re.DOTALL)):
        return None
    url = Url(*found.groups())
    # The URL is not repeated, since a password or a signature would be in it.
    if not re.fullmatch(r"[a-zA-Z0-9][\w.-]*", url.bucket) or "?" in url.key:
        raise InputError(f"{key}: expected {url.scheme}://BUCKET/PATH, with no password and no query")
    if url.key and not (is_plain_name(url.key) and url.key.isprintable()):
        raise InputError(f"{key}: {str(given)[:200]!r} has a part that is empty, dots or no plain name")
    return url


def path_or_url(given: str | Path | Url, key: str, folder: Path = Path()) -> Path | Url:
    """Return the place in a bucket, or else the absolute path."""
    return as_url(given, key) or local_path(given, key, folder)


def local_path(given: str | Path | Url, key: str, folder: Path = Path()) -> Path:
    """Return the absolute path. A relative one starts from `folder`; `key` is the key or flag to blame."""
    if url := as_url(given, key):
        raise InputError(f"{key}: must be on this machine, and {url} is in a bucket. Download it, or mount the bucket.")
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{key}: expected a path, but got {type(given).__name__}")
    if re.match(r"[a-zA-Z][\w+.-]+:/", str(given)):
        raise InputError(f"{key}: {given} is a URL. Download the file, and give that path.")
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
