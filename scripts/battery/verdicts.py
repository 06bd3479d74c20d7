"""What a run has scored, and whether one score is close enough to another. A diverged run scores NaN."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Outcome(NamedTuple):
    """A run's curve, and the score of the model that it saved."""

    time: list[float]
    loss: list[float]
    score: list[float]
    learning_rate: list[float]
    saved: float
    error: str | None  # why the run failed, if it did

    def row_at(self, time: float) -> int:
        return max(row for row, then in enumerate(self.time) if then <= time)

    def score_at(self, time: float) -> float:
        """Return the score at a time. A run that had stopped by then has that of its saved model."""
        return self.saved if time > self.time[-1] else self.score[self.row_at(time)]


class Standing(NamedTuple):
    """The medians of an entrant's runs, and how many of them diverged."""

    early: float
    end: float
    diverged: int


def badness(score: str, value: float) -> float:
    """Return a number that is lower for a better value of this score, and highest for a diverged run."""
    if not math.isfinite(value):
        return math.inf
    return value if score == "loss" else -value


def median(score: str, values: Sequence[float]) -> float:
    """Return the middle value, or the worse of two. A diverged run counts as the worst."""
    return sorted(values, key=lambda value: badness(score, value))[len(values) // 2]


def is_within(score: str, ours: float, theirs: float, points: int) -> bool:
    """Return whether ours is at most so many points behind. A point is 0.01 of accuracy or AUC, or 5% of a loss."""
    margin = points * (0.05 * abs(theirs) if score == "loss" else 0.01) if math.isfinite(theirs) else 0
    return math.isfinite(ours) and round(badness(score, ours) - badness(score, theirs) - margin, 9) <= 0


def standing(score: str, outcomes: Sequence[Outcome], early_time: float) -> Standing:
    early = median(score, [outcome.score_at(early_time) for outcome in outcomes])
    saved = [outcome.saved for outcome in outcomes]
    return Standing(early, median(score, saved), sum(not math.isfinite(value) for value in saved))


def shortfalls(score: str, ours: Standing, rivals: Mapping[str, Standing], points: int, early_too: bool) -> list[str]:
    """Return the ways in which ours misses a target. One diverged seed is a miss, whatever the median."""
    found = ["diverged"] if ours.diverged else []
    for name, theirs in rivals.items():
        if early_too and not is_within(score, ours.early, theirs.early, points):
            found.append(f"behind `{name}` early")
        if not is_within(score, ours.end, theirs.end, points):
            found.append(f"behind `{name}` at the end")
    return found


def shown(score: str, value: float) -> str:
    if not math.isfinite(value):
        return "diverged"
    return {"accuracy": f"{value:.1%}", "auc": f"{value:.3f}", "loss": f"{value:#.4g}"}[score]
