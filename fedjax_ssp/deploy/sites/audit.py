"""`audit.jsonl`: each study, decision and message of a site. It names no person.

Each line holds the hash of the one before, and a seal under the site's key, so that the chain cannot be computed
anew without that key. `audit.head` is the last line's number and hash, so that the end cannot be cut off.
"""

import datetime
import hashlib
import hmac
import json
import os
from pathlib import Path
from typing import Any

import filelock

from fedjax_ssp.errors import InputError
from fedjax_ssp.net.trust.certificates import read_private, write_private
from fedjax_ssp.storage.folder import writing

Line = dict[str, Any]
_MAX_LINE = 2**15
_MAX_TEXT, _MAX_ITEMS = 1000, 60


def site_secret(keys: Path) -> bytes:
    if not (keys / "site.key").exists():
        raise InputError(f"--keys: {keys} holds no site's keys. Give the folder that join was given.")
    return hashlib.sha256(b"table" + read_private(keys / "site.key")).digest()


class AuditLog:
    def __init__(self, keys: Path, secret: bytes) -> None:
        self.path, self._head, self._lock = keys / "audit.jsonl", keys / "audit.head", keys / ".audit.lock"
        self._key = hmac.digest(secret, b"audit", "sha256")

    def record(self, event: str, **facts: Any) -> None:
        with writing(self.path), filelock.FileLock(self._lock, mode=0o600), self.path.open("a+b") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _MAX_LINE))
            tail = log.read()
            last = tail.removesuffix(b"\n").rpartition(b"\n")[2]
            ends = [(self._unsealed(last).get("number", 0), _hashed(last)), self._read_head() or (0, "")]
            # After a cut, the head is further on, and the gap stays in the chain.
            number, previous = max(ends, key=lambda end: end[0]) if tail or self._head.exists() else (0, "")
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            line = self._sealed(
                {"number": number + 1, "time": now, "event": event, **_short(facts), "previous": previous}
            )
            log.write(b"\n" * (tail[-1:] not in (b"", b"\n")) + line + b"\n")
            log.flush()
            os.fsync(log.fileno())
            write_private(self._head, self._sealed({"number": number + 1, "hash": _hashed(line)}))

    def checked(self) -> tuple[list[Line], str]:
        """Return the lines, and the last one's hash."""
        with filelock.FileLock(self._lock, mode=0o600):
            written, head = self.path.read_bytes().splitlines() if self.path.exists() else [], self._read_head()
            has_head = self._head.exists()
        lines, hashes = [], [""]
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
        """Empty, unless this site has written it just so."""
        try:
            line = {key: value for key, value in json.loads(text).items() if key != "seal"}
        except (ValueError, AttributeError, RecursionError):
            return {}
        return line if hmac.compare_digest(self._sealed(line), text) else {}


def _hashed(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _short(facts: Line) -> Line:
    def short(value: Any) -> Any:
        if isinstance(value, list):
            more = [f"and {len(value) - _MAX_ITEMS:,} more"] * (len(value) > _MAX_ITEMS)
            return [str(item)[:32] for item in value[:_MAX_ITEMS]] + more
        return value[: _MAX_TEXT // (1 if value.isascii() else 4)] if isinstance(value, str) else value

    return {key: short(value) for key, value in facts.items()}
