"""The studies that a standing site has met, each in a folder `studies/HASH`, and what was decided on them."""

import datetime
import hashlib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from fedjax_ssp.config import Config, flatten
from fedjax_ssp.deploy.sites.audit import AuditLog
from fedjax_ssp.deploy.sites.policy_file import Kind
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.features import UNSENT_KEYS
from fedjax_ssp.net.trust.certificates import private_folder, write_private
from fedjax_ssp.storage.folder import writing

State = Literal["waiting", "approved", "refused"]
# These change nothing of what a site tells, or follow from the number of sites and their speeds.
_NOT_HASHED = (
    *("stop.", "runtime.", "checkpoint.", "compare.", "fleet.", "eval.every", "eval.tensorboard"),
    *("data.devices", "data.accept_differences", "method.offer_every", *UNSENT_KEYS),
)


class Study(BaseModel):
    format_version: Literal[1] = 1
    hash: str
    kind: Kind
    words: str
    state: State = "waiting"
    met: datetime.datetime = Field(default_factory=lambda: datetime.datetime.now(datetime.UTC))

    def shown(self) -> str:
        return f"Study {self.hash[:8]}, {self.state}\n{self.words}"


def study_hash(config: Config, *more: str | None) -> str:
    keys = {key: value for key, value in flatten(config).items() if not key.startswith(_NOT_HASHED)}
    return hashlib.sha256(json.dumps([keys, more], sort_keys=True).encode()).hexdigest()[:40]


class Studies:
    def __init__(self, keys: Path, log: AuditLog) -> None:
        self.folder, self._log = keys / "studies", log

    def find(self, name: str) -> Study | None:
        if not (path := self.folder / name / "study.json").exists():
            return None
        with blaming(f"{path}: damaged"):
            return Study.model_validate_json(path.read_bytes())

    def every(self) -> list[Study]:
        found = (self.find(path.parent.name) for path in self.folder.glob("*/study.json"))
        return sorted(filter(None, found), key=lambda study: study.met)

    def waiting(self) -> list[Study]:
        return [study for study in self.every() if study.state == "waiting"]

    def choose(self, beginning: str | None) -> Study:
        """By the beginning of its hash, or else the only one that waits."""
        found = [one for one in self.every() if one.hash.startswith(beginning.lower())] if beginning else self.waiting()
        if not found:
            raise InputError(
                f"STUDY: this site has met none called {beginning}" if beginning else "no study is waiting"
            )
        if len(found) > 1:
            names = ", ".join(f"{one.hash[: len(beginning or '') + 8]} ({one.kind})" for one in found)
            raise InputError(f"STUDY: name one of {names}. --list shows them.")
        return found[0]

    def save(self, study: Study) -> None:
        private_folder(self.folder / study.hash)
        with writing(self.folder):
            write_private(self.folder / study.hash / "study.json", study.model_dump_json(indent=2).encode())

    def decide(self, study: Study, state: State, decider: str) -> Study:
        self._log.record(state, study=study.hash, decider=decider)
        self.save(decided := study.model_copy(update={"state": state}))
        return decided
