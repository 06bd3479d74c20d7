"""Paths as users give them."""

import hashlib
import re
from pathlib import Path

from fedjax_ssp.errors import InputError


def local_path(given: str | Path, key: str, folder: Path = Path()) -> Path:
    """Return the absolute path. A relative one starts from `folder`; `key` is the key or flag to blame."""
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
