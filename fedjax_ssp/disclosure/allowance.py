"""How often a site answers one kind of question under one approval. Enough answers would spell out its rows."""

import threading
from collections import Counter
from pathlib import Path

from fedjax_ssp.config import Config
from fedjax_ssp.storage.folder import writing

ITERATIONS, RIDGE_ITERATIONS, EVALUATIONS, SCORINGS = 60, 120, 1000, 5
FILE = "answered.txt"


def limits(config: Config) -> dict[str, int]:
    """Return the number of different questions of each kind that an approval covers."""
    return {
        "derivatives": RIDGE_ITERATIONS if config.model.ridge else ITERATIONS,
        "evaluate": EVALUATIONS,
        "validate": EVALUATIONS,
        **dict.fromkeys(("terms", "leverage", "score"), SCORINGS),
    }


class Allowance:
    """The questions that a site has answered for a study. They are on the disk, so that a restart resets nothing."""

    def __init__(self, study_folder: Path, config: Config) -> None:
        self._path = study_folder / FILE
        self.limits = limits(config)
        self._lock = threading.Lock()
        lines = self._path.read_text(encoding="utf-8").splitlines() if self._path.exists() else []
        self._answered = set(lines)
        self._counts = Counter(line.partition(" ")[0] for line in self._answered)

    def left(self, kind: str) -> int:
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
