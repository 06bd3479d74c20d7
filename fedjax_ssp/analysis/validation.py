"""A finished model's scores on rows that it has not seen, as a question."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import FiniteFloat, TypeAdapter
from scipy.special import log_softmax

from fedjax_ssp.data.copies import COPIES
from fedjax_ssp.data.encoding import Encoding, pooled
from fedjax_ssp.data.federated import stored
from fedjax_ssp.data.small_cells import People, cuts
from fedjax_ssp.data.survival import times_and_events
from fedjax_ssp.data.table_question import OwnRows
from fedjax_ssp.models.survival import cox_losses
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.report.formatting import VALIDATION_SCORES
from fedjax_ssp.scoring.concordance import concordant_pairs
from fedjax_ssp.scoring.ranking import Ranking
from fedjax_ssp.scoring.tally import Row

_MEANS = ("accuracy", "brier", "loss")
_MAX_RUNS, _POINTS_A_RUN = 500, 8


class Scored(NamedTuple):
    examples: int
    scores: dict[str, float | None]
    # For two classes: the mean log-odds of some people of one class, that class, and their rows.
    runs: np.ndarray = np.zeros((0, 3))
    # For two classes, by how much repeated rows widen the AUC's variance; for survival, the comparable pairs; for a
    # regression, the target's mean and variance.
    weights: tuple[float, ...] = ()


class Validation(NamedTuple):
    scores: Row
    sites: dict[str, Row]
    curves: dict[str, Any]


def _ask(holder: Holder, model: TrainedModel) -> Scored | None:
    own: OwnRows = holder.held_out
    data, encoding, people, examples = own.data, model._encoding, own.people, own.examples
    if people.count(np.ones(len(examples.y), bool)) < people.fewest:
        return None
    outputs, y = (
        model._outputs_of(stored(data, examples.x, encoding), data.reader),
        encoding.encode_labels(examples.y, data.label_numbers),
    )
    if encoding.time_column:
        concordant, pairs = concordant_pairs(outputs.ravel(), y)
        if people.are_few(times_and_events(y)[1]) or not pairs:
            return Scored(len(y), {})
        return Scored(
            len(y),
            {"c_index": concordant / pairs, "loss": float(cox_losses(outputs.ravel(), y).mean())},
            weights=(pairs,),
        )
    if not encoding.classes:
        targets, guesses = (one.reshape(len(y), -1).astype(float) for one in (y, outputs))
        errors, variances = ((guesses - targets) ** 2).mean(axis=0), targets.var(axis=0)
        explained = float(np.mean(1 - errors / variances)) if variances.all() else None
        return Scored(
            len(y),
            {"r2": explained, "loss": float(errors.mean())},
            weights=(float(targets.mean()), float(variances.mean())),
        )

    logits = encoding.logits(outputs)
    assert logits is not None
    scores: Row = {
        "accuracy": float(np.mean(encoding.class_indices(outputs) == y)),
        "loss": float(-log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()),
    }
    if len(encoding.classes) > 2:
        return Scored(len(y), scores)
    if people.are_few(y == 0) or people.are_few(y == 1):
        return Scored(len(y), {})
    return _ranked(
        scores, logits[:, 1] - logits[:, 0] - encoding.weighted_log_odds, y == 1, people, data.group_column != COPIES
    )


def _ranked(scores: Row, log_odds: np.ndarray, is_positive: np.ndarray, people: People, are_visits: bool) -> Scored:
    ranking, design_effect = Ranking.of(log_odds, is_positive), 1.0
    if is_positive.any() and not is_positive.all():
        if people.ids is not None and are_visits and ranking.auc_variance():
            design_effect = _variance_by_person(ranking, log_odds, is_positive, people.ids) / ranking.auc_variance()
        scores |= {"auc": ranking.auc(), **ranking.auc_interval(design_effect), "pr_auc": ranking.pr_auc()}
    runs = [
        _runs(log_odds[side], people.take(side), label)
        for label, side in enumerate((~is_positive, is_positive))
        if side.any()
    ]
    return Scored(len(log_odds), scores | {"brier": ranking.brier()}, np.concatenate(runs), (design_effect,))


def _variance_by_person(ranking: Ranking, log_odds: np.ndarray, is_positive: np.ndarray, ids: np.ndarray) -> float:
    """DeLong's, with each person's rows as one (Obuchowski, Biometrics 1997)."""
    places, (negatives, positives) = np.searchsorted(ranking.log_odds, log_odds), ranking.placements()
    influence = np.where(is_positive, positives[places], negatives[places]) - ranking.auc()
    influence /= np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    of_each = np.bincount(np.unique(ids, return_inverse=True)[1], influence)
    return float(of_each @ of_each * len(of_each) / max(len(of_each) - 1, 1))


def _runs(log_odds: np.ndarray, people: People, label: int) -> np.ndarray:
    order = np.argsort(log_odds, kind="stable")
    people, rows, starts = people.take(order), len(order), np.arange(len(order))
    if people.fewest > 1:
        candidates = range(0, rows, -(-rows // _MAX_RUNS))
        starts = np.array([0, *cuts(candidates, rows, lambda part: not people.take(part).are_few(order[part] >= 0))])
    sizes = np.diff([*starts, rows])
    return np.column_stack([np.add.reduceat(log_odds[order], starts) / sizes, np.full(len(sizes), label), sizes])


def _spread(runs: np.ndarray) -> np.ndarray:
    """Each run's rows over the stretch around its mean. As one tie, they would flatter the precision."""
    if (runs[:, 2] == 1).all():
        return runs
    parts = []
    for label in np.unique(runs[:, 1]):
        means, _, rows = runs[runs[:, 1] == label].T
        shares = np.repeat(rows / _POINTS_A_RUN, _POINTS_A_RUN)
        # The outer runs reach as far out as their neighbours lie inwards.
        ends = np.pad(means, 1, "reflect", reflect_type="odd")
        values = np.interp(shares.cumsum() - shares / 2, [0, *(rows.cumsum() - rows / 2), rows.sum()], ends)
        parts.append(np.column_stack([values, np.full(len(values), label), shares]))
    return np.concatenate(parts)


def _read(sent: Any, encoding: Encoding) -> Scored | None:
    shape = tuple[int, dict[str, FiniteFloat | None], tuple[FiniteFloat, ...]]
    examples, scores, weights = TypeAdapter(shape).validate_python([sent["examples"], sent["scores"], sent["weights"]])
    runs = np.asarray(sent["runs"], float).reshape(-1, 3)
    wanted = (2 if not encoding.classes and not encoding.time_column else int(len(encoding.classes or ()) <= 2)) * bool(
        scores
    )
    is_sound = (
        0 < examples < 2**40 and scores.keys() <= {*VALIDATION_SCORES, "auc_low", "auc_high"} and len(weights) == wanted
    )
    return (
        Scored(examples, scores, runs, weights)
        if is_sound and np.isfinite(runs).all() and (runs[:, 2] > 0).all()
        else None
    )


def _combine(answers: Mapping[str, Scored | None], encoding: Encoding) -> Validation:
    """Of several sites, the AUC comes from their runs, and the C-index from the pairs within each."""
    sites = {
        site: {"examples": one.examples, **one.scores} if one else {"examples": None} for site, one in answers.items()
    }
    if not (told := [one for one in answers.values() if one and one.scores]):
        return Validation({"examples": 0}, sites, {})
    sizes, weights = np.array([one.examples for one in told]), np.array([one.weights for one in told])

    def mean(name: str, by: np.ndarray = sizes) -> Row:
        values = [one.scores.get(name) for one in told]
        return {} if None in values or by.sum() <= 0 else {name: float(np.average(np.array(values), weights=by))}

    scores = {"examples": int(sizes.sum())} | {key: value for name in _MEANS for key, value in mean(name).items()}
    curves, (log_odds, labels, rows) = {}, np.concatenate([_spread(one.runs) for one in told]).T
    if encoding.time_column:
        scores |= mean("c_index", weights[:, 0])
    elif not encoding.classes and "loss" in scores and (variance := float(pooled(weights, sizes)[1])) > 0:
        scores["r2"] = 1 - scores["loss"] / variance
    elif encoding.classes and {*labels} == {0, 1}:
        ranking = Ranking.of(log_odds, labels == 1, rows)
        interval = ranking.auc_interval(float(np.average(weights[:, 0], weights=sizes)))
        scores |= {"auc": ranking.auc(), **interval, "pr_auc": ranking.pr_auc()}
        curves = ranking.curves(encoding.positive_class)
    scores |= told[0].scores if len(told) == 1 else {}
    if curves:
        curves["roc"]["auc"] = scores["auc"]
    return Validation(scores, sites, curves)


VALIDATION = Question("score", _ask, _combine, _read)
