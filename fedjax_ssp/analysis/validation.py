"""A finished model's scores on rows that it has not seen: at each site, and pooled."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter
from scipy.special import log_softmax

from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.encoding import Encoding, pooled
from fedjax_ssp.data.federated import stored
from fedjax_ssp.data.tables.columns import UNSEEN, recoding
from fedjax_ssp.data.tables.question import OwnRows
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.scores import ScoredRows, released_scores, with_capped_rows
from fedjax_ssp.models.survival import cox_losses
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.report.formatting import VALIDATION_SCORES
from fedjax_ssp.scoring.concordance import concordant_pairs
from fedjax_ssp.scoring.ranking import Ranking, spread_groups
from fedjax_ssp.scoring.scored import Scored
from fedjax_ssp.scoring.tally import Row


class Validation(NamedTuple):
    scores: Row
    sites: dict[str, Row]
    curves: dict[str, Any]


class TestRows(NamedTuple):
    """The rows that one holder scores."""

    rows: OwnRows
    left_out: Mapping[str, int] = {}  # the others that were read, by reason
    smallest_cell: int = 1  # above 1 at a site
    has_small_cell: bool = False  # among the study's other counts

    def labelled(self, encoding: Encoding) -> ScoredRows:
        data = self.rows.data
        y = encoding.encode_labels(data.train.y[self.rows.rows], data.label_numbers)
        return ScoredRows(y, People(self.rows.ids, self.smallest_cell), encoding)


def _ask(holder: Holder, model: TrainedModel) -> Scored | None:
    test: TestRows = holder.held_out
    if not len(test.rows.rows):
        return None
    encoding, data, x = model._encoding, test.rows.data, test.rows.examples.x
    rows = test.labelled(encoding)
    outputs = model._outputs_of(stored(data, x, encoding), data.reader)
    if encoding.time_column:
        scored = _of_survival(outputs.ravel(), rows.y)
    elif encoding.classes:
        scored = _of_classes(outputs, rows, None if data.group_column == COPIES else test.rows.ids)
    else:
        scored = _of_quantities(outputs, rows)
    scored = scored._replace(left_out=dict(test.left_out), filled_in=_filled_in(test.rows, x, encoding))
    return scored if test.smallest_cell == 1 else released_scores(scored, rows, test.has_small_cell)


def _filled_in(rows: OwnRows, x: np.ndarray, encoding: Encoding) -> dict[str, int]:
    """Count the values that the model reads as the column's mean, or as none of its categories."""
    if not encoding.table:
        return {}
    x = recoding(rows.data.columns or [], rows.data.spellings, encoding.table)(x)
    counts = {}
    for column, values in zip(encoding.table, x.T, strict=True):
        is_lacking = np.isnan(values) | (values == UNSEEN) if column.categories else np.isnan(values)
        if is_lacking.any():
            counts[column.name] = int(is_lacking.sum())
    return counts


def _of_survival(risks: np.ndarray, y: np.ndarray) -> Scored:
    concordant, pairs = concordant_pairs(risks, y)
    scores = {"c_index": concordant / pairs if pairs else None, "loss": float(cox_losses(risks, y).mean())}
    return Scored(len(y), scores, weights=(pairs,))


def _of_quantities(outputs: np.ndarray, rows: ScoredRows) -> Scored:
    targets, guesses = (array.reshape(len(rows.y), -1).astype(float) for array in (rows.y, outputs))
    is_outlier = rows.outliers()
    errors = with_capped_rows((guesses - targets) ** 2, is_outlier).mean(axis=0)
    targets = with_capped_rows(targets, is_outlier)
    variances = targets.var(axis=0)
    scores = {"r2": float(np.mean(1 - errors / variances)) if variances.all() else None, "loss": float(errors.mean())}
    weights = (float(targets.mean()), float(variances.mean()))
    return Scored(len(targets), scores, weights=weights, is_capped=bool(is_outlier.any()))


def _of_classes(outputs: np.ndarray, rows: ScoredRows, ids: np.ndarray | None) -> Scored:
    encoding, y = rows.encoding, rows.y
    logits = encoding.logits(outputs)
    assert logits is not None
    if class_weights := encoding.weights_to_take_out:
        logits = logits - np.log(class_weights)
    scores: Row = {
        "accuracy": float(np.mean(encoding.class_indices(outputs) == y)),
        "loss": float(-log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()),
    }
    if logits.shape[1] > 2:
        return Scored(len(y), scores)

    log_odds, is_positive = logits[:, 1] - logits[:, 0], y == 1
    ranking, design_effect = Ranking.of(log_odds, is_positive), 1.0
    if is_positive.any() and not is_positive.all():
        if ids is not None and ranking.auc_variance():
            design_effect = _variance_by_person(ranking, log_odds, is_positive, ids) / ranking.auc_variance()
        scores |= {"auc": ranking.auc(), **ranking.auc_interval(design_effect), "pr_auc": ranking.pr_auc()}
    groups = np.column_stack([log_odds, is_positive, np.ones(len(y)), np.zeros(len(y))])
    return Scored(len(y), scores | {"brier": ranking.brier()}, groups, (design_effect,))


def _variance_by_person(ranking: Ranking, log_odds: np.ndarray, is_positive: np.ndarray, ids: np.ndarray) -> float:
    """DeLong's, with each person's rows as one (Obuchowski, Biometrics 1997)."""
    places, (negatives, positives) = np.searchsorted(ranking.log_odds, log_odds), ranking.placements()
    influence = np.where(is_positive, positives[places], negatives[places]) - ranking.auc()
    influence /= np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    of_each = np.bincount(np.unique(ids, return_inverse=True)[1], influence)
    return float(of_each @ of_each * len(of_each) / max(len(of_each) - 1, 1))


def _read(sent: Any, encoding: Encoding) -> Scored | None:
    counts = dict[str, NonNegativeInt]
    shapes = {"examples": int, "scores": dict[str, FiniteFloat | None], "weights": tuple[FiniteFloat, ...]}
    shapes |= {"left_out": counts, "filled_in": counts, "is_rounded": bool, "is_capped": bool, "is_withheld": bool}
    fields: Row = {name: TypeAdapter(shape).validate_python(sent[name]) for name, shape in shapes.items()}
    scored = Scored(groups=np.asarray(sent["groups"], float).reshape(-1, 4), **fields)
    if scored.is_withheld or len(encoding.classes or ()) > 2:
        weights = 0
    else:
        weights = 1 if encoding.classes or encoding.time_column else 2
    is_sound = (
        0 < scored.examples < 2**40
        and {"loss"} <= scored.scores.keys() <= {*VALIDATION_SCORES, "auc_low", "auc_high"}
        and len(scored.weights) == weights
        and np.isfinite(scored.groups).all()
        and (scored.groups[:, 2] > 0).all()
    )
    return scored if is_sound else None


def _combine(answers: Mapping[str, Scored | None], encoding: Encoding) -> Validation:
    """Of several sites, the AUC comes from their groups, and the C-index from the pairs within each."""
    sites = {
        site: _row_of([scored]) | scored.scores if scored else {"examples": None} for site, scored in answers.items()
    }
    every = [scored for scored in answers.values() if scored]
    whole = [scored for scored in every if not scored.is_withheld]
    scores, curves = _row_of(every), {}
    for name in ("accuracy", "brier", "loss"):
        scores |= _mean(name, every, [scored.examples for scored in every])
    if whole and encoding.time_column:
        scores |= _mean("c_index", whole, [scored.weights[0] for scored in whole])
    elif whole and not encoding.classes:
        sizes = np.array([scored.examples for scored in whole])
        if (variance := float(pooled(np.array([scored.weights for scored in whole]), sizes)[1])) > 0:
            scores["r2"] = 1 - scores["loss"] / variance
    elif whole:
        log_odds, labels, rows, _ = spread_groups(np.concatenate([scored.groups for scored in whole])).T
        if {*labels} == {0, 1}:
            ranking = Ranking.of(log_odds, labels == 1, rows)
            design_effect = np.average([one.weights[0] for one in whole], weights=[one.examples for one in whole])
            scores |= {"auc": ranking.auc(), **ranking.auc_interval(float(design_effect)), "pr_auc": ranking.pr_auc()}
            curves = ranking.curves(encoding.positive_class)
    if len(whole) == 1:  # whose own are exact
        scores |= {name: score for name, score in whole[0].scores.items() if name not in ("accuracy", "loss")}
    if curves:
        curves["roc"]["auc"] = scores["auc"]
    lacks_scores = [site for site, scored in answers.items() if not scored or _lacks_scores(scored)]
    if lacks_scores:
        scores["sites_without_scores"] = lacks_scores
        scores["scored_examples"] = sum(scored.examples for scored in every if not _lacks_scores(scored))
    return Validation(scores, sites, curves)


def _lacks_scores(scored: Scored) -> bool:
    return scored.is_withheld and "accuracy" not in scored.scores


def _row_of(parts: list[Scored]) -> Row:
    """Account for every row that was read."""
    left_out, filled_in = Counter[str](), Counter[str]()
    for scored in parts:
        left_out.update(scored.left_out)
        filled_in.update(scored.filled_in)
    examples = sum(scored.examples for scored in parts)
    row: Row = {"examples": examples, "rows_read": examples + left_out.total(), "rows_left_out": dict(left_out)}
    marks = {
        "values_filled_in": dict(filled_in),
        "counts_rounded": any(scored.is_rounded for scored in parts),
        "outlier_capped": any(scored.is_capped for scored in parts),
    }
    return row | {name: mark for name, mark in marks.items() if mark}


def _mean(name: str, parts: list[Scored], weights: list[Any]) -> Row:
    pairs = [(scored.scores.get(name), weight) for scored, weight in zip(parts, weights, strict=True)]
    known = np.array([pair for pair in pairs if pair[0] is not None and pair[1] > 0])
    return {name: float(np.average(known[:, 0], weights=known[:, 1]))} if len(known) else {}


VALIDATION = Question("score", _ask, _combine, _read)
