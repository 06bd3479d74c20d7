"""A site's own record of the private steps that it has taken, over all its runs."""

import threading
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from fedjax_ssp.config import PrivacyConfig
from fedjax_ssp.errors import RunError, blaming
from fedjax_ssp.privacy.accounting import Mechanism, affordable_steps, epsilon_of
from fedjax_ssp.storage.folder import writing
from fedjax_ssp.trust.certificates import write_private


class _Entry(BaseModel):
    rate: Annotated[float, Field(gt=0, le=1)]
    noise: Annotated[float, Field(gt=0)]
    steps: Annotated[int, Field(ge=0)]


class _File(BaseModel):
    format_version: Literal[1]
    spent: list[_Entry]


class Account:
    """It is not tied to the table's content, or one changed cell would win the budget back."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._is_saved = path, threading.Lock(), True
        self._spent: Counter[Mechanism] = Counter()
        with blaming(f"{path}: damaged, and without it nobody knows what has been spent"):
            for entry in _File.model_validate_json(path.read_bytes()).spent if path.exists() else ():
                self._spent[Mechanism(entry.rate, entry.noise)] += entry.steps

    def epsilon(self, delta: float) -> float:
        with self._lock:
            return epsilon_of(self._spent, delta)

    def steps_left(self, mechanism: Mechanism, privacy: PrivacyConfig) -> int:
        with self._lock:
            return affordable_steps(mechanism, privacy, self._spent)

    def spend(self, mechanism: Mechanism, steps: int, privacy: PrivacyConfig) -> None:
        with self._lock:
            after = self._spent + Counter({mechanism: steps})
            if steps and epsilon_of(after, privacy.delta) > (privacy.epsilon or 0):
                raise RunError("The coordinator has asked for more steps than this site's privacy budget allows.")
            self._spent, self._is_saved = after, False

    def save(self) -> None:
        """Before anything leaves."""
        with self._lock, writing(self._path):
            if not self._is_saved:
                entries = [_Entry(**mechanism._asdict(), steps=steps) for mechanism, steps in self._spent.items()]
                write_private(self._path, _File(format_version=1, spent=entries).model_dump_json(indent=2).encode())
                self._is_saved = True
