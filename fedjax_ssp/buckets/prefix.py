"""Treats the objects under a URL as the files of a folder."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from fedjax_ssp.buckets.stores import PARALLEL_TRANSFERS, Stored, open_store, requesting
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import Url, is_plain_name


@contextmanager
def refusing(url: Url) -> Iterator[None]:
    """Turn a failed request or download into an `InputError` that names the URL."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{url}: cannot be used: {error}") from error


def in_parallel(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    """Call `transfer` with each name. After a failure, no more calls are started."""
    with requesting(), ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        list(pool.map(transfer, names))


class Prefix:
    """The objects under a URL, by their names from there."""

    def __init__(self, url: Url) -> None:
        self.url = url
        with refusing(url):
            self.store = open_store(url)

    def key(self, name: str) -> str:
        return (self.url / name).key

    def listing(self) -> dict[str, Stored]:
        """Return the objects. Those whose names are no plain paths, as with `..` or a final slash, are left out."""
        return self._listed(self.key(""), "")

    def one(self, name: str) -> dict[str, Stored]:
        """Return a listing of this object alone. It is empty if there is none."""
        return {found: stored for found, stored in self._listed(self.key(name), "/").items() if found == name}

    def _listed(self, start: str, delimiter: str) -> dict[str, Stored]:
        with refusing(self.url), requesting():
            found = self.store.objects(start, delimiter)
        named = {key.removeprefix(self.key("")): stored for key, stored in found.items()}
        return {name: stored for name, stored in named.items() if is_plain_name(name)}

    def download(self, objects: Mapping[str, Stored], folder: Path) -> None:
        """Write each object into the folder. No file is left half written."""

        def fetch(name: str) -> None:
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = folder / f".{os.urandom(8).hex()}.partial"
            try:
                self.store.download(self.key(name), partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

        with refusing(self.url):
            needed, free = sum(stored.size for stored in objects.values()), shutil.disk_usage(folder).free
            if needed > free:
                raise InputError(
                    f"{self.url}: its files need {needed / 1e9:,.1f} GB on this machine, and the disk of "
                    f"{folder.parents[2]} has {free / 1e9:,.1f} GB free"
                )
            in_parallel(fetch, objects)
