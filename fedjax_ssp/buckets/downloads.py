"""Downloads what is only read: into a folder that is then deleted, or for data into a cache."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from fedjax_ssp.buckets.copies import private_copy, stands_for
from fedjax_ssp.buckets.prefix import Prefix, refusing
from fedjax_ssp.buckets.stores import Stored
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import Url

_log = logging.getLogger(__name__)


@contextmanager
def downloaded(place: Path | Url, pattern: str) -> Iterator[Path]:
    """Yield a local folder. For a URL, it has the objects whose whole names match, as they were at one moment."""
    if isinstance(place, Path):
        yield place
        return
    prefix = Prefix(place)

    def listing() -> dict[str, Stored]:
        return {name: stored for name, stored in prefix.listing().items() if re.fullmatch(pattern, name)}

    with private_copy(place) as folder:
        prefix.download(objects := listing(), folder)
        _require_unchanged(place, objects, listing)
        yield folder


def cached(url: Url, key: str) -> Path:
    """Return a lasting copy of the object at the URL, or of the folder of all those under it.

    The bucket is listed at each call, and a copy is stored under its object's version. So none is ever out of date.
    """
    prefix = Prefix(url.parent)
    is_file = bool(url.key and prefix.one(url.name))
    prefix = prefix if is_file else Prefix(url)

    def listing() -> dict[str, Stored]:
        found = prefix.one(url.name) if is_file else prefix.listing()
        return {name: stored for name, stored in found.items() if not re.search(r"(^|/)\.", name) or is_file}

    if not (objects := listing()):
        raise InputError(f"{key}: {url} does not exist")
    versions = {name: _digest(str(prefix.url / name), *stored) for name, stored in objects.items()}
    root = (platformdirs.user_cache_path("fedjax-ssp") / "buckets").resolve()
    folder = root / _digest(str(url), sorted(versions.values())) / url.name
    with refusing(url):
        root.mkdir(0o700, parents=True, exist_ok=True)
        (shelf := root / "objects").mkdir(exist_ok=True)
        if absent := {name: stored for name, stored in objects.items() if not (shelf / versions[name]).exists()}:
            _log.info("Downloading %s: %s MB.", url, f"{sum(stored.size for stored in absent.values()) / 1e6:,.1f}")
            _shelve(prefix, absent, shelf, versions, lambda: _require_unchanged(url, objects, listing))
        for name, version in versions.items():
            path = folder if is_file else folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                os.link(shelf / version, path)
    stands_for(folder, url)
    return folder


def _shelve(
    prefix: Prefix, objects: dict[str, Stored], shelf: Path, versions: dict[str, str], check: Callable[[], None]
) -> None:
    """Download the objects. Each gets its version's name only once `check` has shown that it is of that version."""
    with private_copy(prefix.url, inside=shelf.parent) as arriving:
        prefix.download(objects, arriving)
        check()
        for name in objects:
            with suppress(FileExistsError):  # another process was first, and may be reading its own
                os.link(arriving / name, shelf / versions[name])


def _require_unchanged(url: Url, objects: dict[str, Stored], listing: Callable[[], dict[str, Stored]]) -> None:
    if listing() != objects:
        raise InputError(f"{url}: changed while it was being downloaded. Try again.")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
