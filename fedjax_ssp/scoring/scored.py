"""A finished model's scores on the rows of one device."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Scored(NamedTuple):
    """One site's scores, with what is needed to pool them with those of other sites."""

    examples: int
    scores: dict[str, float | None]
    # For two classes, a row for each group of one class: its mean log-odds, that class, its rows, and the SD of
    # their log-odds. Exact scores have a group for each row, in the rows' order.
    groups: np.ndarray = np.zeros((0, 4))
    # For two classes, by how much repeated rows widen the AUC's variance; for survival, the comparable pairs; for a
    # regression, the target's mean and variance.
    weights: tuple[float, ...] = ()
    left_out: Mapping[str, int] = {}  # the rows that were read and not scored, by reason
    filled_in: Mapping[str, int] = {}  # for each column, the rows with no value, or a category that the model lacks
    is_rounded: bool = False
    is_capped: bool = False  # whether one person's extreme quantity was capped
    is_withheld: bool = False  # whether the other scores are, since a class has too few people
    # For two classes, the mean risk. For one quantity, the predictions' mean, their variance, and their covariance with
    # the target.
    predictions: tuple[float, ...] = ()
    design_effects: Mapping[str, float] = {}  # by how much repeated rows widen the variances of the calibration
    subgroups: tuple[tuple[str, "Scored"], ...] = ()  # each value of `data.by` that is disclosed, with its scores
    value_labels: Mapping[str, str] = {}  # by its code, each of those values that is a value label
