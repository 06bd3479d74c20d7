"""Standardised mean differences (SMD) between groups, as R's `tableone` gives them.

Each is without its sign. For more than two groups, it is the mean over all the pairs of groups.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np


def of_means(groups: Sequence[tuple[float, float]]) -> float | None:
    """Return the SMD of a quantity, given each group's mean and SD: |m1 - m2| / sqrt((s1² + s2²) / 2)."""
    return _mean_of(
        _distance(mean - other_mean, (sd**2 + other_sd**2) / 2)
        for (mean, sd), (other_mean, other_sd) in itertools.combinations(groups, 2)
    )


def of_levels(groups: Sequence[Sequence[int]]) -> float | None:
    """Return Yang and Dalton's SMD of a category, given each group's count of each level.

    It is the Mahalanobis distance between the shares, under the mean of their multinomial covariances.
    """
    shares = [np.divide(counts, sum(counts)) for counts in groups]
    return _mean_of(_between_shares(*pair) for pair in itertools.combinations(shares, 2))


def _between_shares(first: np.ndarray, second: np.ndarray) -> float:
    # The covariance is a diagonal matrix less two outer products, so the distance has a closed form.
    both = first + second
    separation = np.sum((first - second)[both > 0] ** 2 / both[both > 0]) / 2
    return 2 * math.sqrt(separation / (1 - separation)) if separation < 1 - 1e-12 else math.inf


def _distance(difference: float, variance: float) -> float:
    if not difference:
        return 0.0
    return abs(difference) / math.sqrt(variance) if variance else math.inf


def _mean_of(distances: Iterable[float]) -> float | None:
    """Return the mean, or None if there is no pair, or if two groups have no value in common and no spread."""
    found = list(distances)
    return sum(found) / len(found) if found and math.inf not in found else None
