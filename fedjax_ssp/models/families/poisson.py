"""Poisson regression with a log link, for counts."""

import numpy as np
from scipy.special import xlogy

from fedjax_ssp.models.families.family import Family, IndependentRows, RowParts, squared_errors

_MAX_COUNT = 10**9
# A Newton step that overshoots must give finite sums, small enough for secure aggregation to mask. So above this log
# of the mean, which is far beyond any count, a row's loss goes on as a straight line.
_MAX_LOG_MEAN = 28.0


class PoissonLikelihood(IndependentRows):
    """The loss is half the deviance."""

    def _of_rows(self, y: np.ndarray, predictors: np.ndarray) -> RowParts:
        log_means = np.minimum(predictors, _MAX_LOG_MEAN)
        means = np.exp(log_means)
        residuals = means - y
        # This form of y log(y / mean) - (y - mean) keeps its digits where a large count is close to its mean.
        log_ratios = log_means - np.log(np.maximum(y, 1))
        losses = np.where(y > 0, y * (np.expm1(log_ratios) - log_ratios), means)
        losses += residuals * (predictors - log_means)
        # The floor keeps the sum finite where a step has given a row with a count a mean of almost 0.
        pearson = residuals**2 / np.maximum(means, y**2 * np.exp(-_MAX_LOG_MEAN)).clip(min=1e-300)
        return RowParts(losses, residuals, means, pearson)


def _are_counts(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y <= _MAX_COUNT) & (y == np.round(y))


def _deviances(y: np.ndarray, means: np.ndarray) -> np.ndarray:
    return 2 * (xlogy(y, y) - xlogy(y, means) - y + means)


POISSON = Family(
    name="poisson",
    title="Poisson, with a log link",
    task="regression",
    outcome=f"a count (a whole number from 0 to {_MAX_COUNT:,})",
    is_valid=_are_counts,
    likelihood=PoissonLikelihood,
    has_log_link=True,
    reports_dispersion=True,
    loss_factor=2,
    predictor="Log rate",
    inverse_link=np.exp,
    onnx_inverse_link="Exp",
    ratio="Rate ratio",
    row_scores={"loss": _deviances, "squared_error": squared_errors},
    # A sum of counts comes from the people whose count is above 0, so they are the cell that must not be small.
    outcome_cells=lambda y: np.where(y > 0, 1, -1),
    events_title="Rows with a count above 0",
    reveals_crosstab=True,
)
