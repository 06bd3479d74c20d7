"""The calibration of several sites' rows together, from what each site has sent."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from scipy.special import expit, stdtrit

from fedjax_ssp.data.encoding import pooled
from fedjax_ssp.disclosure.studies.evaluate import CALIBRATION_ROUNDS
from fedjax_ssp.models.families import Family
from fedjax_ssp.scoring import calibration
from fedjax_ssp.scoring.calibration import INTERCEPT, SLOPE, Figure, LineSums, LogisticRows, SumsAt
from fedjax_ssp.scoring.intervals import interval_names, standard_error, with_interval
from fedjax_ssp.scoring.ranking import spread_groups
from fedjax_ssp.scoring.scored import Scored
from fedjax_ssp.scoring.tally import Row

# From a line to each site's exact sums, or None where it sends none.
ExactSums = Callable[[np.ndarray], Mapping[str, LineSums | None]]
_ESTIMATED = {"calibration_estimated": True}


def calibration_of(sites: Mapping[str, Scored], family: Family, exact_sums: ExactSums | None) -> Row:
    """Return the calibration of sites that have sent all their scores. More than two classes have none."""
    parts = list(sites.values())
    if family.is_stratified:
        return _line_figures(calibration.OF_SURVIVAL, sites, _near_own_slope, exact_sums)
    if family.task == "regression":
        return _of_quantities(parts, family) if all(part.predictions for part in parts) else {}
    groups = np.concatenate([part.groups for part in parts])
    if not len(groups):
        return {}
    figures = _observed_over_expected(parts)
    if {*groups[:, 1]} == {0, 1}:
        figures = _line_figures(calibration.OF_TWO_CLASSES, sites, _from_groups, exact_sums) | figures
    return figures


def _line_figures(
    figures: tuple[Figure, ...],
    sites: Mapping[str, Scored],
    stand_in: Callable[[Scored], SumsAt],
    exact_sums: ExactSums | None,
) -> Row:
    """Fit each figure to stand-ins for the sites' sums, and go on from there with the exact sums of those that can."""
    parts = list(sites.values())
    row: Row = {}
    for figure in figures:
        if len(parts) == 1 and figure.name in parts[0].scores:
            row |= {name: parts[0].scores.get(name) for name in interval_names(figure.name)}
            continue
        stand_ins = {site: stand_in(scored) for site, scored in sites.items()}
        fit = calibration.fit_line(_Total(stand_ins, None), np.array(figure.start, float), figure.free)
        is_exact = False
        if fit and exact_sums and not all(part.is_rounded for part in parts):
            total = _Total(stand_ins, exact_sums)
            if better := calibration.fit_line(total, fit.line, figure.free, CALIBRATION_ROUNDS // len(figures)):
                fit, is_exact = better, total.is_exact
        row |= figure.entries(fit, _design_effect(parts, figure.name)) | ({} if is_exact else _ESTIMATED)
    return row


class _Total:
    """Adds up the sites' sums at a line, with a stand-in for each site that sends none."""

    def __init__(self, stand_ins: Mapping[str, SumsAt], exact_sums: ExactSums | None) -> None:
        self._stand_ins, self._exact_sums = stand_ins, exact_sums
        self.is_exact = True

    def __call__(self, line: np.ndarray) -> LineSums:
        sent = self._exact_sums(line) if self._exact_sums else {}
        self.is_exact &= all(sent.get(site) for site in self._stand_ins)
        return LineSums.total([sent.get(site) or stand_in(line) for site, stand_in in self._stand_ins.items()])


def _from_groups(scored: Scored) -> SumsAt:
    return LogisticRows(*spread_groups(scored.groups)[:, :3].T).sums


def _near_own_slope(scored: Scored) -> SumsAt:
    """Return the parabola that a site's loss follows near its own slope."""
    slope, error = scored.scores.get(SLOPE) or 0.0, standard_error(scored.scores, SLOPE)
    information = scored.design_effects.get(SLOPE, 1.0) / error**2 if error else 0.0

    def sums(line: np.ndarray) -> LineSums:
        distance = line[1] - slope
        return calibration.slope_sums(information * distance**2 / 2, information * distance, information)

    return sums


def _observed_over_expected(parts: list[Scored]) -> Row:
    """Return the rows of the positive class over the sum of the predicted risks."""
    rows = observed = expected = 0.0
    for part in parts:
        log_odds, labels, sizes = spread_groups(part.groups)[:, :3].T
        rows += sizes.sum()
        observed += sizes @ labels
        expected += part.predictions[0] * part.examples if part.predictions else sizes @ expit(log_odds)
    variance = (1 - observed / rows) / observed * _design_effect(parts, INTERCEPT) if observed else 0.0
    figures = calibration.observed_over_expected(observed, expected, variance)
    return figures | ({} if all(part.predictions for part in parts) else _ESTIMATED)


def _of_quantities(parts: list[Scored], family: Family) -> Row:
    """Return the mean error and the slope of least squares or, for counts, observed over expected."""
    sizes = np.array([part.examples for part in parts])
    moments = np.array([[part.weights, part.predictions[:2]] for part in parts]).swapaxes(1, 2)
    means, (of_y, of_predictions) = pooled(moments, sizes)
    between = np.prod(moments[:, 0] - means, axis=1)
    covariance = np.average([part.predictions[2] for part in parts] + between, weights=sizes)
    rows, design_effect = sizes.sum(), _design_effect(parts, INTERCEPT)

    def left_by(slope: float) -> float:
        """Return the variance of the errors that this multiple of the predictions leaves."""
        return max(of_y - 2 * slope * covariance + slope**2 * of_predictions, 0.0) * design_effect

    def half_width(variance: float, freedom: int) -> float | None:
        return float(stdtrit(freedom, 0.975)) * math.sqrt(variance / freedom) if freedom > 0 else None

    if not family.is_least_squares:  # the variance is the sandwich, so it allows for overdispersion
        variance = left_by(means[0] / means[1]) / rows / means[0] ** 2 if means.min() > 0 else 0.0
        return calibration.observed_over_expected(means[0], means[1], variance)
    figures = with_interval(SLOPE, None, None)
    if of_predictions > 1e-20 * means[1] ** 2:
        slope = covariance / of_predictions
        figures = with_interval(SLOPE, slope, half_width(left_by(slope) / of_predictions, rows - 2))
    return figures | with_interval(INTERCEPT, means[0] - means[1], half_width(left_by(1), rows - 1))


def _design_effect(parts: list[Scored], name: str) -> float:
    effects = [part.design_effects.get(name, 1.0) for part in parts]
    return float(np.average(effects, weights=[part.examples for part in parts]))
