"""What follows from acting on a predicted risk: the errors at one threshold, and the net benefit at each."""

import numpy as np
from scipy.special import logit

from fedjax_ssp.scoring.intervals import Figures, share_with_interval
from fedjax_ssp.scoring.ranking import Ranking

_THRESHOLDS = np.arange(1, 100) / 100


def at_threshold(ranking: Ranking, threshold: float, design_effect: float) -> Figures:
    """Return the sensitivity, the specificity and the predictive values, if a risk from `threshold` on is positive."""
    false, true = _called_positive(ranking, threshold)
    negatives, positives = ranking.negatives.sum(), ranking.positives.sum()
    shares = {
        "sensitivity": (true, positives),
        "specificity": (negatives - false, negatives),
        "ppv": (true, true + false),
        "npv": (negatives - false, negatives + positives - true - false),
    }
    figures: Figures = {}
    for name, (part, whole) in shares.items():
        figures |= share_with_interval(name, part, whole, design_effect)
    return figures


def decision_curve(ranking: Ranking) -> list[dict[str, float]]:
    """Return the net benefit of the model at each threshold, beside that of treating everyone and nobody."""
    false, true = _called_positive(ranking, _THRESHOLDS)
    negatives, positives = ranking.negatives.sum(), ranking.positives.sum()
    harm, rows = _THRESHOLDS / (1 - _THRESHOLDS), negatives + positives
    columns = [_THRESHOLDS, (true - harm * false) / rows, (positives - harm * negatives) / rows, 0 * harm]
    names = ("threshold", "net_benefit", "treat_all", "treat_none")
    return [dict(zip(names, row, strict=True)) for row in np.transpose(columns).round(5).tolist()]


def _called_positive(ranking: Ranking, thresholds: float | np.ndarray) -> list[np.ndarray]:
    """Return the negative and the positive examples whose risk is at or above each threshold."""
    first = np.searchsorted(ranking.log_odds, logit(thresholds))
    return [np.append(side[::-1].cumsum()[::-1], 0)[first] for side in ranking[1:]]
