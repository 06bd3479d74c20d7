"""Keeps other writers out of a prefix. A bucket has no lock that ends with its process, so the holder renews one."""

import itertools
import json
import logging
import secrets
import threading
import time
from contextlib import suppress

from fedjax_ssp.buckets.prefix import Prefix, refusing
from fedjax_ssp.buckets.stores import BucketError, requesting
from fedjax_ssp.errors import InputError

NAME = ".lease"
# A lease that has not changed for this long is free. Each side uses its own clock, so the clocks need not agree.
SECONDS = 30.0
_log = logging.getLogger(__name__)


class Lease:
    def __init__(self, prefix: Prefix) -> None:
        self._store, self._url, self._key = prefix.store, prefix.url, prefix.key(NAME)
        self._holder = secrets.token_hex(16)
        self._renewals = itertools.count()
        self._renewed = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self.is_lost = False

    def __enter__(self) -> "Lease":
        with refusing(self._url), requesting():
            if found := self._store.read(self._key):
                found = self._outlasted(found)
            if not self._write(found[1] if found else None):
                raise InputError(f"{self._url}: in use by another process")
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join()
        with suppress(BucketError), requesting():  # then it runs out by itself
            if self._own_version():
                self._store.delete(self._key)

    def _outlasted(self, found: tuple[bytes, str]) -> tuple[bytes, str] | None:
        """Wait until another's lease has run out or is given back, and refuse one that is renewed."""
        _log.warning("%s is locked. If its writer has died, this takes up to %g seconds.", self._url, SECONDS)
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            time.sleep(SECONDS / 30)
            if (now := self._store.read(self._key)) is None:
                return None
            if now != found:
                raise InputError(f"{self._url}: in use by another process")
        return found

    def require(self) -> None:
        """Raise a `BucketError` unless this process will hold the lease for some seconds yet."""
        with self._renewing, requesting():
            # The wall clock, since the monotonic one stands still while a machine is suspended.
            if not self.is_lost and not 0 <= time.time() - self._renewed < SECONDS / 6:
                version = self._own_version()
                self.is_lost = not (version and self._write(version))
        if self.is_lost:
            raise BucketError("another process has taken it over")

    def _keep(self) -> None:
        while not self._released.wait(SECONDS / 30):
            with suppress(BucketError):
                self.require()

    def _own_version(self) -> str | None:
        found = self._store.read(self._key)
        return found[1] if found and self._holder.encode() in found[0] else None

    def _write(self, version: str | None) -> bool:
        started = time.time()
        content = json.dumps({"holder": self._holder, "renewal": next(self._renewals)}).encode()
        # If the answer to a write is lost, the client's retry fails against that very write.
        if is_held := self._store.swap(self._key, content, version) or bool(self._own_version()):
            self._renewed = started
        return is_held
