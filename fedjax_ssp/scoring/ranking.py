"""The scores and curves of two classes, from how many of each have each predicted log-odds."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from fedjax_ssp.scoring.intervals import Z

_CURVE_POINTS, _CALIBRATION_BINS, _EXAMPLES_A_BIN = 200, 10, 20
_POINTS_A_GROUP = 8


def spread_groups(groups: np.ndarray) -> np.ndarray:
    """Replace each group by evenly spaced points with its mean and SD. As one tie, a group would distort the AUC.

    A row of `groups` starts with a mean log-odds, a class, a number of rows and the SD of their log-odds.
    """
    is_tie = groups[:, 3] == 0
    offsets = np.linspace(-1, 1, _POINTS_A_GROUP)
    points = np.repeat(groups[~is_tie], _POINTS_A_GROUP, axis=0)
    points[:, 0] += np.resize(offsets / offsets.std(), len(points)) * points[:, 3]
    points[:, 2] /= _POINTS_A_GROUP
    points[:, 3] = 0
    return np.concatenate([groups[is_tie], points])


class Ranking(NamedTuple):
    """How many negative and positive examples have each predicted log-odds. Both classes must occur."""

    log_odds: np.ndarray  # rising
    negatives: np.ndarray
    positives: np.ndarray

    @staticmethod
    def of(log_odds: np.ndarray, is_positive: np.ndarray, weights: Any = 1.0) -> "Ranking":
        values, places = np.unique(log_odds, return_inverse=True)
        return Ranking(
            values, *(np.bincount(places, side * weights, len(values)) for side in (~is_positive, is_positive))
        )

    @staticmethod
    def of_groups(groups: np.ndarray) -> "Ranking":
        """Return the ranking of risk groups, whose rows are as `spread_groups` takes them."""
        log_odds, labels, rows = spread_groups(groups)[:, :3].T
        return Ranking.of(log_odds, labels == 1, rows)

    def placements(self) -> tuple[np.ndarray, np.ndarray]:
        """Return DeLong's placements at each log-odds.

        These are the share of positives ranked above a negative, and the share of negatives ranked below a positive.
        """
        _, negatives, positives = self
        positives_above = 1 - (positives.cumsum() - positives / 2) / positives.sum()
        negatives_below = (negatives.cumsum() - negatives / 2) / negatives.sum()
        return positives_above, negatives_below

    def auc(self) -> float:
        return float(np.average(self.placements()[1], weights=self.positives))

    def auc_variance(self) -> float:
        """Return DeLong's variance of the AUC, for independent examples."""
        auc, sides = self.auc(), zip(self.placements(), self[1:], strict=True)
        return float(sum(rows @ (shares - auc) ** 2 / max(rows.sum() - 1, 1) / rows.sum() for shares, rows in sides))

    def auc_interval(self, design_effect: float = 1.0, auc: float | None = None) -> dict[str, float | None]:
        """Return the 95% interval around `auc`, by default this ranking's own.

        It is computed on the scale of the log-odds, so that it stays below 1.
        """
        auc = self.auc() if auc is None else auc
        variance = self.auc_variance() * design_effect
        if not (variance > 0 and 0 < auc < 1):
            return {"auc_low": None, "auc_high": None}
        half_width = Z * np.sqrt(variance) / (auc * (1 - auc))
        return {"auc_low": float(expit(logit(auc) - half_width)), "auc_high": float(expit(logit(auc) + half_width))}

    def pr_auc(self) -> float:
        """Return the average precision."""
        hits, calls = self.positives[::-1].cumsum(), (self.positives + self.negatives)[::-1].cumsum()
        return float(np.average(hits / np.maximum(calls, 1e-9), weights=self.positives[::-1]))

    def brier(self) -> float:
        chances = expit(self.log_odds)
        return float((self.negatives @ chances**2 + self.positives @ (1 - chances) ** 2) / np.sum(self[1:]))

    def curves(self, positive: Any) -> dict[str, Any]:
        """Return the ROC curve and the calibration, for the report."""
        above = np.cumsum(np.array(self[1:])[:, (self.negatives + self.positives) > 0][:, ::-1], axis=1)
        points = np.unique(np.linspace(0, above.shape[1] - 1, _CURVE_POINTS).astype(int))
        false, true = ([0.0, *(side[points] / side[-1]).tolist()] for side in above)
        roc = {"positive": positive, "auc": self.auc(), "false_positive_rate": false, "true_positive_rate": true}
        return {"roc": roc, "calibration": self._calibration()}

    def _calibration(self) -> dict[str, list[float]]:
        """Return the predicted and the observed risk, in groups of about equal size."""
        rows = self.negatives + self.positives
        count = int(np.clip(rows.sum() // _EXAMPLES_A_BIN, 1, _CALIBRATION_BINS))
        bins = np.minimum((rows.cumsum() - rows / 2) * count // rows.sum(), count - 1).astype(int)
        sizes, expected, observed = (
            np.bincount(bins, weights) for weights in (rows, rows * expit(self.log_odds), self.positives)
        )
        kept = sizes > 0
        return {
            "predicted": (expected[kept] / sizes[kept]).tolist(),
            "observed": (observed[kept] / sizes[kept]).tolist(),
            "examples": sizes[kept].tolist(),
        }
