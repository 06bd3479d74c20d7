"""`audit.jsonl`: each study, decision and message of a site. It names nobody in the table.

Each line holds the hash of the one before, and a seal under the site's key, so that the chain cannot be computed
anew without that key. `audit.head` is the last line's number and hash, so that the end cannot be cut off.
"""

import datetime
import hashlib
import hmac
import json
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import psutil

from fedjax_ssp.errors import InputError
from fedjax_ssp.net.trust.certificates import read_private, write_private
from fedjax_ssp.storage.folder import writing

Line = dict[str, Any]
_MAX_TEXT = 1000
_MAX_ITEMS = 60


def site_secret(keys: Path) -> bytes:
    """Return the secret that keys a site's log and its hashes of rows. It follows from the site's private key."""
    if not (keys / "site.key").exists():
        raise InputError(f"--keys: {keys} holds no site's keys. Give the folder that join was given.")
    return hashlib.sha256(b"table" + read_private(keys / "site.key")).digest()


def os_user() -> dict[str, str]:
    """Return the facts that say who runs this command, for a line of the log."""
    user = {"user": psutil.Process().username()}
    if "SUDO_USER" in os.environ:
        user["sudo_user"] = os.environ["SUDO_USER"]
    return user


class AuditLog:
    def __init__(self, keys: Path, secret: bytes) -> None:
        self.path = keys / "audit.jsonl"
        self._head = keys / "audit.head"
        self._lock = keys / ".audit.lock"
        self._key = hmac.digest(secret, b"audit", "sha256")

    def record(self, event: str, **facts: Any) -> None:
        """Append a line. It is on the disk when this returns."""
        with writing(self.path), filelock.FileLock(self._lock, mode=0o600):
            if not self.path.exists() and not self._head.exists():  # so that even a first line has a head before it
                write_private(self._head, self._sealed({"number": 0, "hash": ""}))
            self.path.touch()
            self._repair()
            with self.path.open("r+b") as log:
                last, rest = _last_line_and_rest(log)
                log.seek(0, os.SEEK_END)
                if rest:
                    log.write(b"\n")
                self._write_line(log, rest or last, event, facts)

    def _repair(self) -> None:
        """Replace a last line that a full disk or a crash has torn with a line that says so."""
        with self.path.open("rb") as log:
            last, rest = _last_line_and_rest(log)
        if not rest or self._unsealed(rest):
            return
        # The head is written after its line. So if it counts the torn line, that line was once whole, and was cut.
        head = self._read_head()
        if head and self._unsealed(last).get("number", 0) >= head[0]:
            facts = {"reason": "the last line was only partly written", "text": rest.decode(errors="replace")}
            with self.path.open("r+b") as log:
                log.seek(-len(rest), os.SEEK_END)
                self._write_line(log, last, "repaired", facts)

    def _write_line(self, log: BinaryIO, last: bytes, event: str, facts: Line) -> None:
        """Write the line that follows `last` at the file's position, and end the file there."""
        number = self._unsealed(last).get("number", 0)
        previous = _hashed(last) if last else ""
        head = self._read_head()
        if head and head[0] > number:  # after a cut, so the gap stays in the chain
            number, previous = head
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        facts = {name: _shortened(value) for name, value in facts.items()}
        line = self._sealed({"number": number + 1, "time": now, "event": event, **facts, "previous": previous})
        log.write(line + b"\n")
        log.truncate()
        log.flush()
        os.fsync(log.fileno())
        write_private(self._head, self._sealed({"number": number + 1, "hash": _hashed(line)}))

    def checked(self) -> tuple[list[Line], str]:
        """Check the whole chain. Return its lines, and the last line's hash."""
        with writing(self.path), filelock.FileLock(self._lock, mode=0o600):
            written = []
            if self.path.exists():
                self._repair()
                written = self.path.read_bytes().splitlines()
            head = self._read_head()
            has_head = self._head.exists()
        lines = []
        hashes = [""]
        for number, text in enumerate(written, 1):
            if not (line := self._unsealed(text)):
                raise InputError(f"{self.path}, line {number}: fails the check, since it has been changed or added")
            if (line.get("number"), line.get("previous")) != (number, hashes[-1]):
                raise InputError(
                    f"{self.path}, line {number}: fails the check, since a line before it is gone or moved"
                )
            lines.append(line)
            hashes.append(_hashed(text))
        if (written or has_head) and not head:
            raise InputError(f"{self.path}: fails the check, since {self._head.name} is gone or has been changed")
        if head and hashes[head[0] : head[0] + 1] != [head[1]]:
            raise InputError(f"{self.path}: fails the check, since it had {head[0]:,} lines and its end is cut off")
        return lines, hashes[-1]

    def _read_head(self) -> tuple[int, str] | None:
        head = self._unsealed(self._head.read_bytes()) if self._head.exists() else {}
        return (head["number"], head["hash"]) if "hash" in head else None

    def _sealed(self, line: Line) -> bytes:
        return json.dumps(line | {"seal": hmac.digest(self._key, json.dumps(line).encode(), "sha256").hex()}).encode()

    def _unsealed(self, text: bytes) -> Line:
        """Return a line's fields, or none unless this site has written it just so."""
        try:
            line = {key: value for key, value in json.loads(text).items() if key != "seal"}
        except (ValueError, AttributeError, RecursionError):
            return {}
        return line if hmac.compare_digest(self._sealed(line), text) else {}


def _last_line_and_rest(log: BinaryIO) -> tuple[bytes, bytes]:
    """Return the last line that ends in a newline, and whatever follows it."""
    if not os.fstat(log.fileno()).st_size:
        return b"", b""
    with mmap.mmap(log.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n")
        if end < 0:
            return b"", text[:]
        return text[text.rfind(b"\n", 0, end) + 1 : end], text[end + 1 :]


def _hashed(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _shortened(value: Any) -> Any:
    """Cut a long text or list, which may come from the coordinator."""
    if isinstance(value, str):
        return value[: _MAX_TEXT if value.isascii() else _MAX_TEXT // 4]
    if not isinstance(value, list):
        return value
    items = [str(item)[:32] for item in value[:_MAX_ITEMS]]
    if len(value) > _MAX_ITEMS:
        items.append(f"and {len(value) - _MAX_ITEMS:,} more")
    return items
