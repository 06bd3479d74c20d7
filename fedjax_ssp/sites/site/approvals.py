"""The studies that a site has met, each in a folder `studies/HASH`, and what was decided on them."""

import datetime
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import filelock
from pydantic import BaseModel, Field

from fedjax_ssp.disclosure import limits
from fedjax_ssp.disclosure.study_names import ApprovalKind
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs.text import printable
from fedjax_ssp.net.trust.certificates import private_folder, write_private
from fedjax_ssp.sites.site.audit import AuditLog, os_user
from fedjax_ssp.storage.folder import writing

State = Literal["waiting", "approved", "refused"]
_UNLISTED = "its approval does not list all that would now leave this site"


class Study(BaseModel):
    """`study.json`. Its fields are stored by these names."""

    format_version: Literal[1] = 1
    hash: str
    kind: ApprovalKind
    words: str  # the text that is approved
    outputs: list[str] = []  # the hash of each that the text lists
    concerns: list[str] = []  # why it cannot be approved automatically
    state: State = "waiting"
    by_officer: bool = False  # whether a person decided, who was shown the concerns
    met: datetime.datetime = Field(default_factory=lambda: datetime.datetime.now(datetime.UTC))
    # Of a protocol: the footprints in the history and the rows of each analysis, whose differences are the concerns.
    covered: list[str] = []
    columns: dict[str, list[str]] = {}  # of a protocol: those that each analysis reads
    rounds_counts: bool = False  # of a protocol: whether all its analyses do

    def lists(self, outputs: Iterable[str]) -> bool:
        """Return whether the text lists these outputs. One from an earlier release may not."""
        return set(outputs) <= set(self.outputs)

    def shown(self) -> str:
        """Return the study as it is shown to whoever decides on it, with no control characters."""
        lines = [f"Study {self.hash[:8]}, {self.state}"]
        if self.concerns:
            lines.append("  Why it cannot be approved automatically:")
            lines += [f"    {concern}" for concern in self.concerns]
        return "\n".join(map(printable, [*lines, *self.words.split("\n")]))


class Studies:
    def __init__(self, keys: Path, log: AuditLog) -> None:
        self.folder = keys / "studies"
        self._log = log

    def find(self, name: str) -> Study | None:
        if not (path := self.folder / name / "study.json").exists():
            return None
        with as_input_error(f"{path}: damaged"):
            return Study.model_validate_json(path.read_bytes())

    def folder_of(self, name: str, analysis: str | None = None) -> Path:
        """Return the folder for the counts and the model of a study, or of one analysis of a protocol."""
        folder = self.folder / name / "analyses" / analysis if analysis else self.folder / name
        private_folder(folder)
        return folder

    def every(self) -> list[Study]:
        found = (self.find(path.parent.name) for path in self.folder.glob("*/study.json"))
        return sorted(filter(None, found), key=lambda study: study.met)

    def waiting(self) -> list[Study]:
        return [study for study in self.every() if study.state == "waiting"]

    def choose(self, beginning: str | None) -> Study:
        """Return the study whose hash begins so or, with no `beginning`, the only one that waits."""
        if beginning:
            found = [study for study in self.every() if study.hash.startswith(beginning.lower())]
        else:
            found = self.waiting()
        if not found:
            raise InputError(
                f"STUDY: this site has met none called {beginning}" if beginning else "no study is waiting"
            )
        if len(found) > 1:
            names = ", ".join(f"{study.hash[: len(beginning or '') + 8]} ({study.kind})" for study in found)
            raise InputError(f"STUDY: name one of {names}. --list shows them.")
        return found[0]

    def put_to_officer(self, study: Study, concerns: list[str]) -> Study:
        """Store a study as waiting, unless it has been refused since it was read. Return what is stored."""
        with self._changing(study.hash) as stored:
            if stored and stored.state == "refused":
                return stored
            if study.state == "approved":
                is_listed = stored is None or stored.lists(study.outputs)
                reason = "it could now single out a few people" if is_listed else _UNLISTED
                self._log.record("waiting", study=study.hash, reason=reason)
            return self._save(study.model_copy(update={"concerns": concerns, "state": "waiting"}))

    def decide(self, study: Study, state: State, decider: str, by_officer: bool = True) -> Study:
        """Store and log a decision. An approval never overwrites a refusal that was made since `study` was read."""
        with self._changing(study.hash) as stored:
            if stored and stored.state == "refused" and study.state != "refused":
                return stored
            if by_officer and state == "approved":  # which covers as many questions again
                for counts in list((self.folder / study.hash).rglob(limits.FILE)):
                    counts.unlink()
            despite = {"despite": " ".join(study.concerns)} if state == "approved" and study.concerns else {}
            self._log.record(state, study=study.hash, decider=decider, **os_user(), **despite)
            return self._save(study.model_copy(update={"state": state, "by_officer": by_officer}))

    def clear_concerns(self, name: str) -> None:
        """Use up the concerns that an approval has covered."""
        with self._changing(name) as stored:
            if stored and stored.state == "approved":
                self._save(stored.model_copy(update={"concerns": []}))

    def cover(self, name: str, footprint: str) -> None:
        """Note that a footprint is that of one of a protocol's own analyses."""
        with self._changing(name) as stored:
            if stored and footprint not in stored.covered:
                self._save(stored.model_copy(update={"covered": [*stored.covered, footprint]}))

    @contextmanager
    def _changing(self, name: str) -> Iterator[Study | None]:
        """Yield the stored study, under a lock that the site shares with the command `approve`."""
        private_folder(self.folder / name)
        with writing(self.folder), filelock.FileLock(self.folder / ".lock", mode=0o600):
            yield self.find(name)

    def _save(self, study: Study) -> Study:
        write_private(self.folder / study.hash / "study.json", study.model_dump_json(indent=2).encode())
        return study

    def command_for(self, study: Study) -> str:
        """Return the command line that approves the study."""
        return f"fedjax-ssp approve {study.hash[:8]} --keys {shlex.quote(str(self.folder.parent))}"


def is_approved_at_the_terminal() -> bool:
    """Ask whether to approve the study that has just been shown. Piped input never approves."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print("Approve it? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
