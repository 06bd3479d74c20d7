"""The verdicts of `scripts/battery/table.py`, against numbers worked out by hand."""

from math import nan

import pytest

from scripts.battery.verdicts import Outcome, Standing, is_within, shortfalls, standing


@pytest.mark.parametrize(
    ("score", "ours", "theirs", "points", "expected"),
    [
        ("accuracy", 0.82, 0.83, 1, True),
        ("accuracy", 0.819, 0.83, 1, False),
        ("accuracy", 0.819, 0.83, 2, True),
        ("auc", 0.75, 0.70, 1, True),
        ("loss", 2.1, 2.0, 1, True),
        ("loss", 2.11, 2.0, 1, False),
        ("loss", 0.0111, 0.01, 2, False),
        ("loss", 9.0, nan, 1, True),
        ("loss", nan, nan, 1, False),
    ],
)
def test_a_point_is_a_hundredth_of_a_score_or_a_twentieth_of_a_loss(score, ours, theirs, points, expected):
    assert is_within(score, ours, theirs, points) is expected


def test_a_diverged_seed_counts_as_the_worst_and_misses_the_target():
    def outcome(times, scores, saved):
        return Outcome(times, scores, scores, [nan] * len(times), saved, None)

    outcomes = [
        outcome([0, 1], [0.1, 0.9], nan),
        outcome([0, 2, 8], [0.1, 0.5, 0.7], 0.85),
        outcome([0, 2, 8], [0.1, 0.6, 0.7], 0.8),
    ]
    ours = standing("accuracy", outcomes, early_time=2)
    assert ours == (0.5, 0.8, 1)
    rivals = {"quick": Standing(0.6, 0.7, 0), "thorough": Standing(0.3, 0.9, 0)}
    assert shortfalls("accuracy", ours, rivals, 1, False) == ["diverged", "behind `thorough` at the end"]
    sound = ours._replace(end=0.9, diverged=0)
    assert shortfalls("accuracy", sound, rivals, 1, True) == ["behind `quick` early"]
    assert shortfalls("accuracy", sound, rivals, 1, False) == []
