"""The calibration line: a regression of the outcome on a model's linear predictor, whose ideal is (0, 1)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fedjax_ssp.models.families.cox import CoxLikelihood
from fedjax_ssp.scoring.intervals import Figures, Z, with_interval

SLOPE, INTERCEPT, OE_RATIO = "calibration_slope", "calibration_intercept", "oe_ratio"
_MAX_ROUNDS = 60
_CONVERGED = 1e-11  # twice the fall in the loss that the next step promises
_SHORT_STEP = 1e-4  # a longer step on a flat loss leads to infinity
_SINGULAR = 1e12


class LineSums(NamedTuple):
    """The loss of one line on some rows, and its derivatives by the intercept and the slope."""

    loss: float
    gradient: np.ndarray
    hessian: np.ndarray

    @staticmethod
    def total(parts: "list[LineSums]") -> "LineSums":
        return LineSums._make(map(sum, zip(*parts, strict=True)))


SumsAt = Callable[[np.ndarray], LineSums]


class LineFit(NamedTuple):
    """A line, fitted in the coordinates `free`. The last of them is the figure that is reported."""

    line: np.ndarray
    free: list[int]
    influence: np.ndarray  # that figure's row of the inverse Hessian

    @property
    def variance(self) -> float:
        return float(self.influence[-1])


class Figure(NamedTuple):
    """One figure of the calibration, and the fit that gives it."""

    name: str
    start: tuple[float, float]
    free: list[int]

    def entries(self, fit: LineFit | None, design_effect: float = 1.0) -> Figures:
        if fit is None:
            return with_interval(self.name, None, None)
        return with_interval(self.name, fit.line[self.free[-1]], Z * math.sqrt(fit.variance * design_effect))


# Calibration-in-the-large is the intercept with the slope held at 1. Cox's model has no intercept.
OF_TWO_CLASSES = (Figure(SLOPE, (0, 0), [0, 1]), Figure(INTERCEPT, (0, 1), [0]))
OF_SURVIVAL = (Figure(SLOPE, (0, 0), [1]),)


class LogisticRows(NamedTuple):
    """Predicted log-odds, with the outcomes as 0 and 1. Each stands for `rows` rows."""

    log_odds: np.ndarray
    y: np.ndarray
    rows: np.ndarray | float = 1.0

    def sums(self, line: np.ndarray) -> LineSums:
        log_odds, fitted = self.log_odds, line[0] + line[1] * self.log_odds
        risks = expit(fitted)
        residuals, weights = self.rows * (risks - self.y), self.rows * risks * (1 - risks)
        mixed = weights @ log_odds
        return LineSums(
            float(np.sum(self.rows * np.logaddexp(0, (1 - 2 * self.y) * fitted))),
            np.array([residuals.sum(), residuals @ log_odds]),
            np.array([[weights.sum(), mixed], [mixed, weights @ log_odds**2]]),
        )

    def row_gradients(self, line: np.ndarray) -> np.ndarray:
        residuals = expit(line[0] + line[1] * self.log_odds) - self.y
        return np.column_stack([residuals, residuals * self.log_odds])


class CoxRows(NamedTuple):
    """Predicted log hazards, with the outcomes. Each of the `strata` has the rows that share a baseline hazard."""

    log_hazards: np.ndarray
    y: np.ndarray
    strata: list[np.ndarray]

    def sums(self, line: np.ndarray) -> LineSums:
        parts = [(part.loss, part.gradient()[0], part.hessian()[0, 0]) for part in self._likelihoods(line)]
        return slope_sums(*np.sum(parts, axis=0))

    def row_gradients(self, line: np.ndarray) -> np.ndarray:
        gradients = np.zeros((len(self.y), 2))
        for rows, part in zip(self.strata, self._likelihoods(line), strict=True):
            gradients[rows, 1:] = part.row_gradients()
        return gradients

    def _likelihoods(self, line: np.ndarray) -> list[CoxLikelihood]:
        return [CoxLikelihood(self.log_hazards[rows, None], self.y[rows], line[1:]) for rows in self.strata]


def slope_sums(loss: float, gradient: float, hessian: float) -> LineSums:
    """Return the sums of a loss in which the intercept has no part."""
    return LineSums(float(loss), np.array([0, gradient], float), np.diag([0, float(hessian)]))


def fit_line(sums_at: SumsAt, start: np.ndarray, free: list[int], rounds: int = _MAX_ROUNDS) -> LineFit | None:
    """Fit a line by Newton's method, with at most so many calls of `sums_at`. Return None if it has no finite fit."""
    line, sums, step = start, sums_at(start), None
    for left in reversed(range(rounds)):
        if step is None:
            hessian = sums.hessian[np.ix_(free, free)]
            scales = np.sqrt(np.diag(hessian).clip(min=0))
            if not (scales > 1e-9).all() or not np.linalg.cond(hessian / np.outer(scales, scales)) < _SINGULAR:
                return None
            inverse, step = np.linalg.inv(hessian), np.zeros(2)
            step[free] = -inverse @ sums.gradient[free]
            reach, length = 1 + np.abs(line).max(), np.abs(step).max()
            if -sums.gradient @ step < _CONVERGED and length < _SHORT_STEP * reach:
                return LineFit(line + step, free, inverse[-1])
            step *= min(1, 4 * reach / length)  # where the risks are near 0 or 1, a whole step goes far too far
        if not left:
            break
        trial = sums_at(line + step)
        if trial.loss <= sums.loss + 1e-11 * abs(sums.loss):
            line, sums, step = line + step, trial, None
        else:
            step = step / 2
    return None


def own_figures(rows: LogisticRows | CoxRows, persons: np.ndarray | None) -> tuple[Figures, dict[str, float]]:
    """Return the calibration of some rows, and by how much people with several rows widen each figure's variance."""
    figures: Figures = {}
    design_effects = {}
    for figure in OF_TWO_CLASSES if isinstance(rows, LogisticRows) else OF_SURVIVAL:
        fit = fit_line(rows.sums, np.array(figure.start, float), figure.free)
        design_effect = 1.0
        if fit and persons is not None:
            by_person = np.bincount(persons, rows.row_gradients(fit.line)[:, fit.free] @ fit.influence)
            design_effect = design_effects[figure.name] = float(by_person @ by_person) / fit.variance
        figures |= figure.entries(fit, design_effect)
    return figures, design_effects


def observed_over_expected(observed: float, expected: float, log_variance: float) -> Figures:
    """Return the ratio of two totals, given the variance of its logarithm."""
    if not (expected > 0 and observed > 0):
        return with_interval(OE_RATIO, 0.0 if expected > 0 else None, None)
    half_width = Z * math.sqrt(log_variance) if log_variance > 0 else None
    return with_interval(
        OE_RATIO, math.log(observed) - math.log(expected), half_width, lambda end: np.exp(min(end, 700))
    )
