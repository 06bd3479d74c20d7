"""A finished model's scores on rows that it has not seen: at each site, and pooled."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter
from scipy.special import log_softmax

from fedjax_ssp.analysis.ask import Ask, SiteQuestion
from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.encoding import Encoding, pooled
from fedjax_ssp.data.federated import stored
from fedjax_ssp.data.tables.schema.column import UNSEEN, recoding
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.scores import ScoredRows, released_scores, with_capped_rows
from fedjax_ssp.disclosure.studies import evaluate as rules
from fedjax_ssp.models.families import FAMILIES
from fedjax_ssp.models.survival import cox_losses
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.report.statistics_text import SCORE_NAMES
from fedjax_ssp.scoring.concordance import concordant_pairs
from fedjax_ssp.scoring.ranking import Ranking
from fedjax_ssp.scoring.scored import Scored
from fedjax_ssp.scoring.tally import Row

# The entries of the scores that account for the rows that were not scored.
ROW_COUNTS = ("rows_read", "rows_left_out")
_MEANS = ("accuracy", "brier", *(name for family in FAMILIES.values() for name in family.row_scores))


class Validation(NamedTuple):
    """A model's scores."""

    scores: Row  # of all the sites together
    sites: dict[str, Row]
    curves: dict[str, Any]  # for the report


class TestRows(NamedTuple):
    """The rows on which one site scores a model."""

    rows: OwnRows
    left_out: Mapping[str, int] = {}  # the other rows that were read, by reason
    min_cell_size: int = 1  # above 1 at a real site
    has_small_cell: bool = False  # whether one of the study's other counts is a small cell

    def labelled(self, model: TrainedModel) -> ScoredRows:
        """Return the rows' labels as the model has them, with the people behind them."""
        data, encoding = self.rows.data, model._encoding
        y = encoding.encode_labels(data.train.y[self.rows.rows], data.labels.numbers)
        return ScoredRows(y, People(self.rows.ids, self.min_cell_size), encoding, model._config.model.family)


def validate(ask: Ask[Any], model: TrainedModel) -> Validation:
    """Return a model's scores at each site and pooled. If one machine has all the rows, the pooled ones are exact."""
    by_site = _combined(ask.each(SCORE, model), model._encoding)
    all_rows = ask.pooled(SCORE, model)
    if all_rows is None:
        return by_site
    exact = _combined(all_rows, model._encoding)
    if by_site.sites and model._family.is_stratified:  # only the people of one site are compared
        exact.scores.pop("c_index", None)
        exact.scores.update({name: by_site.scores[name] for name in ("c_index", "loss") if name in by_site.scores})
    # The rows with no label are known only for all the sites together.
    return exact._replace(sites={site: without(row, *ROW_COUNTS) for site, row in by_site.sites.items()})


def without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def _score(test: TestRows, model: TrainedModel) -> Scored | None:
    """Return one site's scores. At a real site, these are only the part that may leave."""
    if not len(test.rows.rows):
        return None
    encoding, data = model._encoding, test.rows.data
    x = test.rows.examples.x
    rows = test.labelled(model)
    outputs = model._outputs_of(stored(data, x, encoding), data.reader)
    if encoding.labels.time_column:
        scored = _of_survival(outputs.ravel(), rows.y)
    elif encoding.classes:
        scored = _of_classes(outputs, rows, None if data.group_column == COPIES else test.rows.ids)
    else:
        rows.family.require_valid(rows.y, data.labels.extremes)
        scored = _of_quantities(outputs, rows)
    scored = scored._replace(left_out=dict(test.left_out), filled_in=_filled_in(test.rows, x, encoding))
    return scored if test.min_cell_size == 1 else released_scores(scored, rows, test.has_small_cell)


def _filled_in(rows: OwnRows, x: np.ndarray, encoding: Encoding) -> dict[str, int]:
    """Count the values that the model reads as the column's mean, or as none of its categories."""
    if not encoding.tabular.columns:
        return {}
    x = recoding(rows.data.tabular.names or [], rows.data.tabular.spellings, encoding.tabular.columns)(x)
    counts = {}
    for column, values in zip(encoding.tabular.columns, x.T, strict=True):
        is_lacking = np.isnan(values) | (values == UNSEEN) if column.categories else np.isnan(values)
        if is_lacking.any():
            counts[column.name] = int(is_lacking.sum())
    return counts


def _of_survival(risks: np.ndarray, y: np.ndarray) -> Scored:
    """Return the C-index and Cox's loss."""
    concordant, pairs = concordant_pairs(risks, y)
    scores = {"c_index": concordant / pairs if pairs else None, "loss": float(cox_losses(risks, y).mean())}
    return Scored(len(y), scores, weights=(pairs,))


def _of_quantities(outputs: np.ndarray, rows: ScoredRows) -> Scored:
    """Return the family's scores and R². The dominance rule caps an extreme label and its errors."""
    family = rows.family
    targets = rows.y.reshape(len(rows.y), -1).astype(float)
    predictions = family.inverse_link(outputs.reshape(len(rows.y), -1).astype(float))
    is_outlier = rows.outliers()
    means = {
        name: with_capped_rows(score(targets, predictions), is_outlier).mean(axis=0)
        for name, score in family.row_scores.items()
    }
    targets = with_capped_rows(targets, is_outlier)
    variances = targets.var(axis=0)
    scores = {"r2": float(np.mean(1 - _squared_error(means) / variances)) if variances.all() else None}
    scores |= {name: float(mean.mean()) for name, mean in means.items()}
    weights = (float(targets.mean()), float(variances.mean()))
    return Scored(len(targets), scores, weights=weights, is_capped=bool(is_outlier.any()))


def _squared_error(scores: Mapping[str, Any]) -> Any:
    return scores.get("squared_error", scores["loss"])


def _of_classes(outputs: np.ndarray, rows: ScoredRows, ids: np.ndarray | None) -> Scored:
    """Return the accuracy and the loss. For two classes, add the AUC, the PR-AUC and the Brier score."""
    encoding, y = rows.encoding, rows.y
    logits = encoding.logits(outputs)
    assert logits is not None
    if class_weights := encoding.class_weight_correction:
        logits = logits - np.log(class_weights)
    scores: Row = {
        "accuracy": float(np.mean(encoding.class_indices(outputs) == y)),
        "loss": float(-log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()),
    }
    if logits.shape[1] > 2:
        return Scored(len(y), scores)

    log_odds = logits[:, 1] - logits[:, 0]
    is_positive = y == 1
    ranking = Ranking.of(log_odds, is_positive)
    design_effect = 1.0  # by how much people with several rows widen the AUC's variance
    if is_positive.any() and not is_positive.all():
        if ids is not None and ranking.auc_variance():
            design_effect = _variance_by_person(ranking, log_odds, is_positive, ids) / ranking.auc_variance()
        scores |= {"auc": ranking.auc(), **ranking.auc_interval(design_effect), "pr_auc": ranking.pr_auc()}
    groups = np.column_stack([log_odds, is_positive, np.ones(len(y)), np.zeros(len(y))])
    return Scored(len(y), scores | {"brier": ranking.brier()}, groups, (design_effect,))


def _variance_by_person(ranking: Ranking, log_odds: np.ndarray, is_positive: np.ndarray, ids: np.ndarray) -> float:
    """Return DeLong's variance of the AUC, with each person's rows as one cluster (Obuchowski, Biometrics 1997)."""
    places = np.searchsorted(ranking.log_odds, log_odds)
    negatives, positives = ranking.placements()
    influence = np.where(is_positive, positives[places], negatives[places]) - ranking.auc()
    influence /= np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    by_person = np.bincount(np.unique(ids, return_inverse=True)[1], influence)
    return float(by_person @ by_person * len(by_person) / max(len(by_person) - 1, 1))


def _read(sent: Any, model: TrainedModel) -> Scored:
    """Return the scores that a real site has sent, after checking that this model could have them."""
    encoding = model._encoding
    counts = dict[str, NonNegativeInt]
    shapes = {"examples": int, "scores": dict[str, FiniteFloat | None], "weights": tuple[FiniteFloat, ...]}
    shapes |= {"left_out": counts, "filled_in": counts, "is_rounded": bool, "is_capped": bool, "is_withheld": bool}
    fields: Row = {name: TypeAdapter(shape).validate_python(sent[name]) for name, shape in shapes.items()}
    scored = Scored(groups=np.asarray(sent["groups"], float).reshape(-1, 4), **fields)
    if scored.is_withheld or len(encoding.classes or ()) > 2:
        weights = 0
    else:
        weights = 1 if encoding.classes or encoding.labels.time_column else 2
    is_sound = (
        0 < scored.examples < 2**40
        and {"loss"} <= scored.scores.keys() <= {*SCORE_NAMES, "auc_low", "auc_high"}
        and len(scored.weights) == weights
        and np.isfinite(scored.groups).all()
        and (scored.groups[:, 2] > 0).all()
    )
    if not is_sound:
        raise ValueError("this model cannot have these scores")
    return scored


def _combined(answers: Mapping[str, Scored | None], encoding: Encoding) -> Validation:
    """Pool the sites' scores. The AUC comes from their risk groups, and the C-index from the pairs within each site."""
    sites = {
        site: _row_of([scored]) | scored.scores if scored else {"examples": None} for site, scored in answers.items()
    }
    answered = [scored for scored in answers.values() if scored]
    complete = [scored for scored in answered if not scored.is_withheld]
    sizes = np.array([scored.examples for scored in complete])
    scores = _row_of(answered)
    curves = {}
    for name in _MEANS:
        scores |= _mean(name, answered, [scored.examples for scored in answered])
    if complete and encoding.labels.time_column:
        scores |= _mean("c_index", complete, [scored.weights[0] for scored in complete])
    elif complete and not encoding.classes:
        if (variance := float(pooled(np.array([scored.weights for scored in complete]), sizes)[1])) > 0:
            scores["r2"] = 1 - _squared_error(scores) / variance
    elif complete and _has_both_classes(groups := np.concatenate([scored.groups for scored in complete])):
        ranking = Ranking.of_groups(groups)
        scores |= _pooled_aucs(ranking, complete)
        curves = ranking.curves(encoding.positive_class)
    if len(complete) == 1:  # that site's own scores are exact
        scores |= {name: score for name, score in complete[0].scores.items() if name not in ("accuracy", "loss")}
    if curves:
        curves["roc"]["auc"] = scores["auc"]
    lacks_scores = [site for site, scored in answers.items() if not scored or _lacks_scores(scored)]
    if lacks_scores:
        scores["sites_without_scores"] = lacks_scores
        scores["scored_examples"] = sum(scored.examples for scored in answered if not _lacks_scores(scored))
    return Validation(scores, sites, curves)


def _has_both_classes(groups: np.ndarray) -> bool:
    return {*groups[:, 1]} == {0, 1}


def _pooled_aucs(ranking: Ranking, sites: list[Scored]) -> Row:
    """Return the AUC, its interval and the PR-AUC of several sites. `ranking` is that of all their risk groups."""
    scores: Row = {}
    auc, pr_auc = ranking.auc(), ranking.pr_auc()
    if len(sites) > 1 and any((scored.groups[:, 2] > 1).any() for scored in sites):
        auc, pr_auc = np.clip([auc, pr_auc] - _grouping_errors(sites), 0, 1).tolist()
        scores["auc_estimated"] = True
    design_effect = np.average([scored.weights[0] for scored in sites], weights=[scored.examples for scored in sites])
    return scores | {"auc": auc, **ranking.auc_interval(float(design_effect), auc), "pr_auc": pr_auc}


def _grouping_errors(sites: list[Scored]) -> np.ndarray:
    """Return by how much the risk groups overstate the AUC and the PR-AUC, on average over the positive rows.

    Each site sends its true scores beside its groups. The groups of all the sites together err in much the same way.
    """
    errors, positives = [], []
    for scored in sites:
        auc, pr_auc = scored.scores.get("auc"), scored.scores.get("pr_auc")
        if auc is not None and pr_auc is not None and _has_both_classes(scored.groups):
            ranking = Ranking.of_groups(scored.groups)
            errors.append([ranking.auc() - auc, ranking.pr_auc() - pr_auc])
            positives.append(ranking.positives.sum())
    return np.average(errors, axis=0, weights=positives) if errors else np.zeros(2)


def _lacks_scores(scored: Scored) -> bool:
    return scored.is_withheld and "accuracy" not in scored.scores


def _row_of(parts: list[Scored]) -> Row:
    """Return the entries that account for every row that was read."""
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
    """Return the weighted mean of a score over the sites that have it, or no entry if none has."""
    pairs = [(scored.scores.get(name), weight) for scored, weight in zip(parts, weights, strict=True)]
    known = np.array([pair for pair in pairs if pair[0] is not None and pair[1] > 0])
    return {name: float(np.average(known[:, 0], weights=known[:, 1]))} if len(known) else {}


SCORE = SiteQuestion(rules.SCORE, _score, _read)
