"""How often a site answers one kind of question under one approval. Enough answers would reveal its rows."""

import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.storage.folder import writing

ITERATIONS = 60  # of a regression
RIDGE_ITERATIONS = 120  # a fit with a ridge follows one without
CHECKS = 5  # of a regression's terms, of its leverage, and of each further question about the fit
SCORINGS = 5  # of a finished model
EVALUATIONS = 1000  # during training
UNSEEN_FOLDS = 20  # the most fits that an automatic approval covers
FILE = "answered.txt"


def fits(config: Config) -> int:
    """Return in how many fits a site takes part: the whole one, and those that leave out each other site."""
    return (config.eval.max_folds or 1) if config.eval.leave_site_out else 1


def folds_concern(config: Config) -> str | None:
    """Return why so many fits need a person's approval. The coordinator chooses their number, and so the limits."""
    if fits(config) <= UNSEEN_FOLDS:
        return None
    return f"The study may fit its model {fits(config):,} times. Check that it has so many sites to leave out in turn."


def iterations(config: Config) -> int:
    """Return how often a regression may ask a site for derivatives."""
    return fits(config) * (RIDGE_ITERATIONS if config.model.ridge else ITERATIONS)


def checks(config: Config) -> int:
    """Return how often a regression may ask a site for each check of a fit."""
    return fits(config) * CHECKS


class QuestionCounter:
    """Counts the questions that a site has answered in a study. The count is on disk, so it survives a restart."""

    def __init__(self, study_folder: Path, limits: Mapping[str, int]) -> None:
        self._path = study_folder / FILE
        self.limits = limits
        self._lock = threading.Lock()
        lines = self._path.read_text(encoding="utf-8").splitlines() if self._path.exists() else []
        self._answered = set(lines)
        self._counts = Counter(line.partition(" ")[0] for line in self._answered)

    def left(self, kind: str) -> int:
        """Return how many more questions of this kind the approval covers."""
        return max(0, self.limits[kind] - self._counts[kind])

    def spend(self, kind: str, question: str) -> bool:
        """Count a question, given its hash, and return whether it may be answered. A repeated one is free."""
        line = f"{kind} {question}"
        with self._lock:
            if line in self._answered:
                return True
            if not self.left(kind):
                return False
            with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
            self._answered.add(line)
            self._counts[kind] += 1
            return True
