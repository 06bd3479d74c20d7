"""A site's own record of the private steps that it has taken, over all its runs."""

import secrets
import threading
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from fedjax_ssp.config import PrivacyConfig
from fedjax_ssp.errors import RunError, as_input_error
from fedjax_ssp.net.trust.certificates import write_private
from fedjax_ssp.sites.messages import FinalRefusal, RefusalCode
from fedjax_ssp.storage.folder import writing
from fedjax_ssp.transforms.privacy.accounting import Mechanism, affordable_steps, counting, epsilon_of


class _Entry(BaseModel):
    rate: Annotated[float, Field(gt=0, le=1)]
    noise: Annotated[float, Field(gt=0)]
    steps: Annotated[int, Field(ge=0)]


class _File(BaseModel):
    format_version: Literal[1, 2]
    spent: list[_Entry]
    counts: dict[str, int] = {}  # the noised counts that were disclosed, by `stored_keys.count_hash`
    runs: list[str] = []  # that it has joined


class Account:
    """`privacy.json`. It is not tied to the table's content, or one changed cell would win the budget back."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._is_saved = True
        self._spent: Counter[Mechanism] = Counter()
        with as_input_error(f"{path}: damaged, and without it nobody knows what has been spent"):
            saved = _File.model_validate_json(path.read_bytes()) if path.exists() else _File(format_version=2, spent=[])
        for entry in saved.spent:
            self._spent[Mechanism(entry.rate, entry.noise)] += entry.steps
        self._counts = saved.counts
        self._runs = saved.runs

    def noised_count(self, subject: str, privacy: PrivacyConfig, people: int) -> int:
        """Return the number of people, with noise. Each `subject` is paid for once, and then gets the same answer."""
        if subject not in self._counts:
            mechanism = counting(privacy)
            try:
                self.spend(mechanism, 1, privacy)
            except RunError:
                raise self._out_of_budget(privacy) from None
            self._counts[subject] = max(1, round(people + secrets.SystemRandom().gauss(0, mechanism.noise)))
        return self._counts[subject]

    def join(self, run: str, mechanism: Mechanism, privacy: PrivacyConfig, steps: int) -> None:
        """Refuse a new run, unless there is budget for a job of so many steps."""
        if run in self._runs:
            return
        steps_when_unspent = affordable_steps(mechanism, privacy, {counting(privacy): 1}) or 1
        if self.steps_left(mechanism, privacy) < min(steps, steps_when_unspent):
            raise self._out_of_budget(privacy)
        self._runs.append(run)
        self._is_saved = False

    def _out_of_budget(self, privacy: PrivacyConfig) -> FinalRefusal:
        return FinalRefusal(
            "privacy.epsilon: this site has no budget left for a new study. "
            f"It has spent {self.epsilon(privacy.delta):.3g} of {privacy.epsilon:g}, and the rest pays for no job.",
            RefusalCode.OUT_OF_BUDGET,
        )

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
            self._spent = after
            self._is_saved = False

    def save(self) -> None:
        """Write the account to the disk. Call it before anything that was paid for leaves."""
        with self._lock, writing(self._path):
            if not self._is_saved:
                entries = [_Entry(rate=rate, noise=noise, steps=steps) for (rate, noise), steps in self._spent.items()]
                file = _File(format_version=2, spent=entries, counts=self._counts, runs=self._runs)
                write_private(self._path, file.model_dump_json(indent=2).encode())
                self._is_saved = True
