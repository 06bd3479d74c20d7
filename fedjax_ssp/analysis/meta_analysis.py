"""Combines the sites' own estimates of one quantity."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class RandomEffects(NamedTuple):
    """A random-effects mean, and how much the sites differ beyond chance."""

    estimate: float
    error: float
    q: float  # Cochran's, with one degree of freedom fewer than there are sites
    i2: float  # the share of the estimates' variance that is not chance
    tau2: float  # the variance of the true values between sites
    weights: list[float]  # each site's share in the mean


def dersimonian_laird(estimates: Sequence[float], errors: Sequence[float]) -> RandomEffects:
    """Return the random-effects mean of two or more estimates, by DerSimonian and Laird's method of moments."""
    values, variances = np.array(estimates), np.square(errors)
    fixed = 1 / variances
    q = float(fixed @ (values - np.average(values, weights=fixed)) ** 2)
    excess = max(q - (len(values) - 1), 0.0)
    tau2 = excess / float(fixed.sum() - fixed @ fixed / fixed.sum())
    weights = 1 / (variances + tau2)
    shares = weights / weights.sum()
    i2 = excess / q if excess else 0.0
    return RandomEffects(float(shares @ values), 1 / math.sqrt(weights.sum()), q, i2, tau2, shares.tolist())
