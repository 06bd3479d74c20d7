"""Means and standard deviations from which no single person's value can be worked out."""

import math
from typing import NamedTuple

import numpy as np

from fedjax_ssp.disclosure.cells import MAX_CODES, People, person_numbers, rounded


class Mean(NamedTuple):
    """A column's mean and standard deviation, as they may leave a site."""

    rows: int  # rounded to a multiple of K, since it serves only as a weight
    mean: float
    sd: float
    is_capped: bool = False  # whether one person's extreme value was capped


def released_mean(values: np.ndarray, people: People) -> Mean | None:
    """Return the mean and the standard deviation as they may leave, or None if they would be about a few people."""
    if people.min_cell_size > 1 and (codes := codes_of(values)) is not None and len(codes) > 1:
        return _mean_of_codes(values, codes, people) if has_a_mean(values, people) else None
    return mean_of_quantity(values, people)


def mean_of_quantity(values: np.ndarray, people: People) -> Mean | None:
    """Return the same for values that are no codes, such as one group's part of a column with many values."""
    if not has_a_mean(values, people):
        return None
    rows = rounded(len(values), people.min_cell_size)
    if (values == values[0]).all():
        return Mean(rows, float(values[0]), 0.0)
    if people.min_cell_size == 1:
        return Mean(rows, float(values.mean()), float(values.std(ddof=1)))
    limited = capped(values, people)
    mean, sd = rounded_mean_and_sd(limited.mean(), limited.std(ddof=1), people.total(len(values)))
    return Mean(rows, mean, sd, bool((limited != values).any()))


def has_a_mean(values: np.ndarray, people: People) -> bool:
    """Return whether K people have a value, and it is not just a few who differ from the rest."""
    if people.total(len(values)) < people.min_cell_size:
        return False
    return people.min_cell_size == 1 or not people.are_few(values != np.median(values))


def shared_value(values: np.ndarray, people: People) -> float:
    """Return the value that most people have if K people or more have it, and otherwise 0."""
    distinct, places = np.unique(values, return_inverse=True)
    holders = people.count_each(places)
    return float(distinct[holders.argmax()]) if holders.max() >= people.min_cell_size else 0.0


def codes_of(values: np.ndarray) -> np.ndarray | None:
    """Return the different values, if they are so few that the column is treated as categories."""
    if len(np.unique(values[:: max(1, len(values) // 1000)])) > MAX_CODES:  # spares most columns a sort
        return None
    codes = np.unique(values)
    return codes if len(codes) <= MAX_CODES else None


def rounded_mean_and_sd(mean: float, sd: float, people: int) -> tuple[float, float]:
    """Round both to the first power of ten at or above SD / n, which is about what one person moves the mean by."""
    if not sd > 0:
        return float(mean), 0.0
    decimals = decimals_for(sd, people)
    return round(float(mean), decimals) + 0.0, max(round(float(sd), decimals), 10.0**-decimals)


def decimals_for(sd: float, people: int) -> int:
    """Return the number of decimals that a mean over so many people may have."""
    return -math.ceil(math.log10(sd / people))


def capped(values: np.ndarray, people: People) -> np.ndarray:
    """Apply the dominance rule: cap a person who makes up over half of the variance at the next most extreme value."""
    if people.min_cell_size == 1:
        return values
    persons = np.arange(len(values)) if people.ids is None else person_numbers(people.ids)
    while True:  # a high value can hide a low one
        squares = np.bincount(persons, (values - values.mean()) ** 2)
        if not squares.max(initial=0) > squares.sum() / 2 or not len(others := values[persons != squares.argmax()]):
            return values
        limited = values.clip(others.min(), others.max())
        if (limited == values).all():
            return values
        values = limited


def _mean_of_codes(values: np.ndarray, codes: np.ndarray, people: People) -> Mean | None:
    """Return a mean from the rounded counts of the common codes. An exact mean could be solved for the counts."""
    places = np.searchsorted(codes, values)
    is_common = people.count_each(places) >= people.min_cell_size
    if is_common.sum() < 2:
        return None
    counts = rounded(np.bincount(places), people.min_cell_size)[is_common]
    mean = np.average(codes[is_common], weights=counts)
    variance = np.average((codes[is_common] - mean) ** 2, weights=counts)
    return Mean(int(counts.sum()), float(mean), math.sqrt(variance))
