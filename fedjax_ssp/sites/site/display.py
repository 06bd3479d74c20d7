"""What a site shows on its own screen while it works. None of it is sent."""

import logging
import time

from fedjax_ssp.report.formatting import score_name, shown
from fedjax_ssp.scoring.tally import Row

_PROGRESS_SECONDS = 10
_log = logging.getLogger(__name__)


class Display:
    def __init__(self) -> None:
        self.jobs = self.lost_jobs = 0
        self.scores: Row = {}  # exact, on the site's own test split
        self.has_model = False
        self._next_progress = 0.0

    def note_job(self, is_lost: bool = False) -> None:
        self.jobs += 1
        self.lost_jobs += is_lost

    def note_scores(self, scores: Row) -> None:
        self.scores = scores

    def note_model(self) -> None:
        self.has_model = True

    def show_progress(self) -> None:
        """Show how the training goes, unless that was done a moment ago."""
        if time.monotonic() >= self._next_progress:
            self.show("Training" if self.jobs else "Started")

    def show(self, status: str) -> None:
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS
        sentences = [f"{status}."]
        if self.jobs:
            sentences.append(f"Jobs done: {self.jobs}.")
        if self.lost_jobs:
            sentences.append(f"Of those, lost: {self.lost_jobs}.")
        if self.scores:
            scores = ", ".join(f"{score_name(name)} {shown(name)(value)}" for name, value in self.scores.items())
            sentences.append(f"On this site's test split: {scores}.")
        _log.info("%s", " ".join(sentences))
