"""Private folders for local copies, and messages that name the URL in place of the copy."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs.paths import Url

_PREFIX = "fedjax-ssp-copy-"
_urls: dict[str, str] = {}  # by the path of the copy


def stands_for(path: Path, url: Url) -> None:
    _urls[str(path)] = str(url)


def with_urls(text: object) -> str:
    """Return the text with the path of each local copy replaced by its URL."""
    text = str(text)
    for path, url in list(_urls.items()):
        text = text.replace(path, url)
    return text


@contextmanager
def naming_urls() -> Iterator[None]:
    """Let an error name URLs in place of their local copies."""
    try:
        yield
    except (InputError, RunError) as error:
        error.args = (with_urls(error), *error.args[1:])
        raise


@contextmanager
def private_copy(url: Url, inside: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder with the URL's name, which only this user can open, and then delete it."""
    inside = inside or Path(tempfile.gettempdir())
    _delete_abandoned(inside)
    parent = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=inside)).resolve()
    folder = parent / "files" / url.name
    try:
        with filelock.FileLock(parent / "lock"), naming_urls():
            folder.mkdir(parents=True)
            stands_for(folder, url)
            yield folder
    finally:
        _urls.pop(str(folder), None)
        shutil.rmtree(parent, ignore_errors=True)


def _delete_abandoned(inside: Path) -> None:
    """Delete the copies of this user's killed processes. A live one holds its lock from before `files` is made."""
    for parent in inside.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # which includes filelock.Timeout
            if parent.lstat().st_uid == os.getuid() and not parent.is_symlink() and (parent / "files").is_dir():
                with filelock.FileLock(parent / "lock", timeout=0):
                    shutil.rmtree(parent)
