"""A local folder that stands for a prefix, and publishes its changes in a safe order.

Each object that has not been fetched is an empty file there. So the code that works in the folder sees which names
are taken, and replaces or deletes an object as it would a file.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fedjax_ssp.buckets.copies import private_copy
from fedjax_ssp.buckets.lease import Lease
from fedjax_ssp.buckets.prefix import Prefix, in_parallel
from fedjax_ssp.buckets.stores import Stored
from fedjax_ssp.errors import RunError
from fedjax_ssp.inputs.paths import Url

_NOTHING = "(?!)"
_UNFINISHED = re.compile(r"(^|/)\.|\.orbax-checkpoint-tmp")
_open: list["Mirror"] = []


class Layout(NamedTuple):
    """What a mirror must know of its files. Each pattern matches whole names, from the top of the folder."""

    fetched: str = _NOTHING  # at the start
    deletable: str = _NOTHING  # no other object is ever deleted
    growing: str = _NOTHING  # appended to, even while they are published
    first: str = _NOTHING  # these say whose the other files are, so they are uploaded before them
    # Each vouches for the files before it, so it is uploaded after them and deleted before them.
    last: tuple[str, ...] = ()


class Mirror:
    def __init__(
        self, prefix: Prefix, folder: Path, layout: Layout, lease: Lease | None, objects: dict[str, Stored]
    ) -> None:
        self.url, self.folder = prefix.url, folder
        self._prefix, self._layout, self._lease = prefix, layout, lease
        self._unfetched: dict[str, Stored] = {}
        self._published: dict[str, tuple[int, ...]] = {}  # each file's stamp, when it last stood for its object
        for name, stored in objects.items():
            with suppress(OSError):  # a bucket may hold both `a` and `a/b`, or a name that is too long for a file
                if not _UNFINISHED.search(name):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).touch(exist_ok=False)
                    self._unfetched[name], self._published[name] = stored, self._stamp(name)
        self._fetch(lambda name: bool(re.fullmatch(layout.fetched, name)))

    @property
    def is_lost(self) -> bool:
        """Whether another process has taken the prefix over."""
        return bool(self._lease and self._lease.is_lost)

    def fetch(self, path: Path) -> None:
        """Download one of the mirror's files, or all those in one of its folders."""
        start = f"{path.relative_to(self.folder).as_posix()}/"
        self._fetch(lambda name: f"{name}/".startswith(start))

    def _fetch(self, is_wanted: Callable[[str], bool]) -> None:
        wanted = {name: self._unfetched[name] for name in self._stand_ins(is_wanted)}
        self._prefix.download(wanted, self.folder)
        for name in wanted:
            del self._unfetched[name]
            self._published[name] = self._stamp(name)

    def _stand_ins(self, is_wanted: Callable[[str], bool] = bool) -> list[str]:
        """Return the objects for which there is still only an empty file."""
        return [name for name in self._unfetched if is_wanted(name) and self._is_published(name)]

    def _stamp(self, name: str) -> tuple[int, ...]:
        status = (self.folder / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _is_published(self, name: str) -> bool:
        return (self.folder / name).is_file() and self._published.get(name) == self._stamp(name)

    def publish(self) -> None:
        """Bring the bucket up to date, or raise a `RunError`. Only the growing files may change meanwhile."""
        try:
            self._publish()
        except OSError as error:
            raise RunError(f"{self.url}: cannot be written: {error}") from error

    def _publish(self) -> None:
        names = [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]
        changed = [name for name in names if not _UNFINISHED.search(name) and not self._is_published(name)]
        gone = [name for name in self._published.keys() - names if re.fullmatch(self._layout.deletable, name)]
        ranks = {name: self._rank(name) for name in (*changed, *gone)}
        for rank in sorted({*ranks.values()}):
            in_parallel(self._upload, [name for name in changed if ranks[name] == rank])
        for rank in sorted({*ranks.values()}, reverse=True):
            in_parallel(self._delete, [name for name in gone if ranks[name] == rank])

    def _rank(self, name: str) -> int:
        if re.fullmatch(self._layout.first, name):
            return -1
        return next((rank for rank, pattern in enumerate(self._layout.last, 1) if re.fullmatch(pattern, name)), 0)

    def _upload(self, name: str) -> None:
        stamp, path = self._stamp(name), self.folder / name
        with ExitStack() as stack:
            if re.fullmatch(self._layout.growing, name):  # a client takes the file's size once, and checks it later
                scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder.parent))
                path = Path(shutil.copy(path, scratch))
            self._require_lease()
            self._prefix.store.upload(self._prefix.key(name), path)
        self._published[name] = stamp
        self._unfetched.pop(name, None)

    def _delete(self, name: str) -> None:
        self._require_lease()
        self._prefix.store.delete(self._prefix.key(name))
        del self._published[name]

    def _require_lease(self) -> None:
        if self._lease:
            self._lease.require()

    def finish(self) -> None:
        """Publish for the last time. If that fails, keep the files on this machine, and say where."""
        try:
            self.publish()
        except RunError as error:
            for name in self._stand_ins():
                (self.folder / name).unlink()
            for folder in sorted(self.folder.rglob("*"), reverse=True):
                with suppress(OSError):  # it is a file, or holds one
                    folder.rmdir()
            kept = self.folder.rename(Path(tempfile.mkdtemp(prefix="fedjax-ssp-unsent-"), self.folder.name))
            raise RunError(f"{str(error).rstrip('.')}. This machine's copy is kept in {kept}") from error


@contextmanager
def mirrored(place: Path | Url, layout: Layout, only: Collection[str] = (), reads_only: bool = False) -> Iterator[Path]:
    """Yield a local folder to work in. For a URL, all that is written there is published, even after an error.

    Other writers are kept out of the whole prefix, unless `only` names the files that will be written. With
    `reads_only`, nobody is kept out and nothing is published.
    """
    if isinstance(place, Path):
        yield place
        return
    prefix = Prefix(place)
    with ExitStack() as stack:
        lease = None if only or reads_only else stack.enter_context(Lease(prefix))
        objects = (
            {name: stored for wanted in only for name, stored in prefix.one(wanted).items()}
            if only
            else prefix.listing()
        )
        mirror = Mirror(prefix, stack.enter_context(private_copy(place)), layout, lease, objects)
        _open.append(mirror)
        stack.callback(_open.remove, mirror)
        if not reads_only:
            stack.callback(mirror.finish)
        yield mirror.folder


def mirror_of(path: Path) -> Mirror | None:
    """Return the open mirror that holds the path, if one does."""
    return next((mirror for mirror in _open if path.is_relative_to(mirror.folder)), None)
