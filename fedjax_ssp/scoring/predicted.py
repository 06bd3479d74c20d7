"""The exact scores of a finished model's predictions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_softmax

from fedjax_ssp.models.survival import cox_losses
from fedjax_ssp.scoring.calibration import INTERCEPT, CoxRows, LogisticRows, own_figures
from fedjax_ssp.scoring.concordance import concordant_pairs
from fedjax_ssp.scoring.ranking import Ranking
from fedjax_ssp.scoring.scored import Scored


class Predicted(NamedTuple):
    """A model's predictions for some rows, beside their labels."""

    values: np.ndarray  # for each row, the logits of the classes, or else the linear predictors
    y: np.ndarray
    guesses: np.ndarray | None = None  # the predicted classes
    clusters: np.ndarray | None = None  # each row's person, if that is known
    sites: np.ndarray | None = None  # each row's, since Cox's model compares people only within a site

    def take(self, rows: np.ndarray) -> "Predicted":
        return Predicted._make(None if array is None else array[rows] for array in self)

    @property
    def persons(self) -> np.ndarray | None:
        """Each row's person as a number from 0, or None if nobody has two rows."""
        if self.clusters is None:
            return None
        ids, numbers = np.unique(self.clusters, return_inverse=True)
        return numbers if len(ids) < len(numbers) else None

    def as_two_classes(self) -> LogisticRows:
        return LogisticRows(self.values[:, 1] - self.values[:, 0], self.y)

    def as_survival(self) -> CoxRows:
        if self.sites is None:
            return CoxRows(self.values.ravel(), self.y, [np.arange(len(self.y))])
        order = np.argsort(self.sites, kind="stable")
        starts = np.unique(self.sites[order], return_index=True)[1]
        return CoxRows(self.values.ravel(), self.y, np.split(order, starts[1:]))


def of_survival(predicted: Predicted) -> Scored:
    """Return the C-index, Cox's loss and the calibration slope."""
    risks, y, strata = rows = predicted.as_survival()
    concordant, pairs = np.sum([concordant_pairs(risks[part], y[part]) for part in strata], axis=0).tolist()
    loss = sum(float(cox_losses(risks[part], y[part]).sum()) for part in strata) / len(y)
    figures, design_effects = own_figures(rows, predicted.persons)
    scores = {"c_index": concordant / pairs if pairs else None, "loss": loss, **figures}
    return Scored(len(y), scores, weights=(pairs,), design_effects=design_effects)


def of_quantities(
    targets: np.ndarray, predictions: np.ndarray, row_scores: Mapping[str, np.ndarray], persons: np.ndarray | None
) -> Scored:
    """Return the means of the family's scores, R², and the moments from which the calibration follows."""
    means = {name: values.mean(axis=0) for name, values in row_scores.items()}
    variances = targets.var(axis=0)
    scores = {"r2": float(np.mean(1 - squared_error(means) / variances)) if variances.all() else None}
    scores |= {name: float(mean.mean()) for name, mean in means.items()}
    scored = Scored(len(targets), scores, weights=(float(targets.mean()), float(variances.mean())))
    if targets.shape[1] > 1:
        return scored
    y, p = (targets - targets.mean()).ravel(), (predictions - predictions.mean()).ravel()
    moments = (float(predictions.mean()), float(p @ p / len(p)), float(p @ y / len(p)))
    if persons is None or not (errors := y - p).any():
        return scored._replace(predictions=moments)
    by_person = np.bincount(persons, errors)
    design_effects = {INTERCEPT: float(by_person @ by_person / (errors @ errors))}
    return scored._replace(predictions=moments, design_effects=design_effects)


def squared_error(scores: Mapping[str, Any]) -> Any:
    return scores.get("squared_error", scores["loss"])


def of_classes(predicted: Predicted) -> Scored:
    """Return the accuracy and the loss. For two classes, add the AUCs, the Brier score and the calibration."""
    logits, y = predicted.values, predicted.y
    scores: dict[str, Any] = {
        "accuracy": float(np.mean(predicted.guesses == y)),
        "loss": float(-log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()),
    }
    if logits.shape[1] > 2:
        return Scored(len(y), scores)

    rows, is_positive = predicted.as_two_classes(), y == 1
    log_odds = rows.log_odds
    ranking = Ranking.of(log_odds, is_positive)
    design_effect = 1.0  # by how much people with several rows widen the AUC's variance
    design_effects: dict[str, float] = {}
    if is_positive.any() and not is_positive.all():
        if predicted.clusters is not None and ranking.auc_variance():
            by_person = _variance_by_person(ranking, log_odds, is_positive, predicted.clusters)
            design_effect = by_person / ranking.auc_variance()
        figures, design_effects = own_figures(rows, predicted.persons)
        scores |= {"auc": ranking.auc(), **ranking.auc_interval(design_effect), "pr_auc": ranking.pr_auc(), **figures}
    groups = np.column_stack([log_odds, is_positive, np.ones(len(y)), np.zeros(len(y))])
    scored = Scored(len(y), scores | {"brier": ranking.brier()}, groups, (design_effect,))
    return scored._replace(predictions=(float(expit(log_odds).mean()),), design_effects=design_effects)


def _variance_by_person(ranking: Ranking, log_odds: np.ndarray, is_positive: np.ndarray, ids: np.ndarray) -> float:
    """Return DeLong's variance of the AUC, with each person's rows as one cluster (Obuchowski, Biometrics 1997)."""
    places = np.searchsorted(ranking.log_odds, log_odds)
    negatives, positives = ranking.placements()
    influence = np.where(is_positive, positives[places], negatives[places]) - ranking.auc()
    influence /= np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    by_person = np.bincount(np.unique(ids, return_inverse=True)[1], influence)
    return float(by_person @ by_person * len(by_person) / max(len(by_person) - 1, 1))
