"""Pools the scores that sites have sent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.analysis.pooled_calibration import ExactSums, calibration_of
from fedjax_ssp.analysis.site_scores import NO_VALUE
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.encoding import Encoding, pooled
from fedjax_ssp.data.tables.spelling import category_names
from fedjax_ssp.models.families import FAMILIES, Family
from fedjax_ssp.scoring.decisions import at_threshold, decision_curve
from fedjax_ssp.scoring.predicted import squared_error
from fedjax_ssp.scoring.ranking import Ranking
from fedjax_ssp.scoring.scored import Scored
from fedjax_ssp.scoring.tally import Row

# The entries of the scores that account for the rows that were not scored.
ROW_COUNTS = ("rows_read", "rows_left_out")
_MEANS = ("accuracy", "brier", *(name for family in FAMILIES.values() for name in family.row_scores))
Answers = Mapping[str, Scored | None]


class Pooling(NamedTuple):
    """How the scores of one model are pooled."""

    encoding: Encoding
    family: Family
    threshold: float | None = None

    def of_each(self, answers: Answers) -> dict[str, Row]:
        """Return each site's own scores."""
        return {site: self._own(scored) if scored else {"examples": None} for site, scored in answers.items()}

    def _own(self, scored: Scored) -> Row:
        row = _row_of([scored]) | scored.scores
        return row if scored.is_withheld else row | self._derived({"": scored}, None)

    def of_all(self, answers: Answers, exact_sums: ExactSums | None = None) -> Row:
        """Pool the sites' scores. The AUC comes from their risk groups, and the C-index from the pairs within each."""
        answered = [scored for scored in answers.values() if scored]
        by_site = _complete(answers)
        complete = list(by_site.values())
        scores = _row_of(answered)
        for name in _MEANS:
            scores |= _mean(name, answered, [scored.examples for scored in answered])
        if complete and self.family.is_stratified:
            scores |= _mean("c_index", complete, [scored.weights[0] for scored in complete])
        elif complete and not self.encoding.classes:
            moments = np.array([scored.weights for scored in complete])
            if (variance := float(pooled(moments, np.array([scored.examples for scored in complete]))[1])) > 0:
                scores["r2"] = 1 - squared_error(scores) / variance
        elif ranking := _ranking_of_both_classes(complete):
            scores |= _pooled_aucs(ranking, complete)
        if len(complete) == 1:  # that site's own scores are exact
            scores |= {name: score for name, score in complete[0].scores.items() if name not in ("accuracy", "loss")}
        if complete:
            scores |= self._derived(by_site, exact_sums)
        if lacks_scores := [site for site, scored in answers.items() if not scored or _lacks_scores(scored)]:
            scores["sites_without_scores"] = lacks_scores
            scores["scored_examples"] = sum(scored.examples for scored in answered if not _lacks_scores(scored))
        return scores

    def _derived(self, sites: Mapping[str, Scored], exact_sums: ExactSums | None) -> Row:
        """Return the calibration, and the scores at the threshold."""
        scores = calibration_of(sites, self.family, exact_sums)
        if self.threshold is None:
            return scores
        parts = list(sites.values())
        groups = np.concatenate([scored.groups for scored in parts])
        scores |= at_threshold(Ranking.of_groups(groups), self.threshold, max(_design_effect(parts), 1))
        return scores | ({"threshold_estimated": True} if (groups[:, 2] > 1).any() else {})

    def of_subgroups(self, answers: Answers, order: Sequence[str]) -> dict[str, Row]:
        """Return the scores of each subgroup, pooled over the sites that have disclosed it, in any given `order`."""
        by_site = {site: dict(scored.subgroups) for site, scored in answers.items() if scored}
        categories = category_names(list(by_site.values()))
        spellings: dict[str, str] = {}  # of each category, as the first site has it
        by_value: dict[str, dict[str, Scored]] = {}
        for site, subgroups in by_site.items():
            for value, scored in subgroups.items():
                by_value.setdefault(spellings.setdefault(categories[value], value), {})[site] = scored
        places = {level.lower(): place for place, level in enumerate(order)}
        values = sorted(natural_order(by_value), key=lambda value: (value == NO_VALUE, places.get(value.lower(), 0)))
        return {value: without(self.of_all(by_value[value]), *ROW_COUNTS) for value in values}

    def curves(self, answers: Answers, scores: Row) -> dict[str, Any]:
        """Return the curves of two classes. `scores` are the pooled ones."""
        if not (ranking := _ranking_of_both_classes(list(_complete(answers).values()))):
            return {}
        curves = ranking.curves(self.encoding.positive_class)
        curves["roc"]["auc"] = scores["auc"]
        return curves | {"decision_curve": decision_curve(ranking)}


def without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def _complete(answers: Answers) -> dict[str, Scored]:
    return {site: scored for site, scored in answers.items() if scored and not scored.is_withheld}


def _ranking_of_both_classes(sites: list[Scored]) -> Ranking | None:
    groups = np.concatenate([np.zeros((0, 4)), *(scored.groups for scored in sites)])
    return Ranking.of_groups(groups) if _has_both_classes(groups) else None


def _design_effect(sites: list[Scored]) -> float:
    """Return by how much people with several rows widen the variance of the AUC."""
    return float(np.average([scored.weights[0] for scored in sites], weights=[scored.examples for scored in sites]))


def _has_both_classes(groups: np.ndarray) -> bool:
    return {*groups[:, 1]} == {0, 1}


def _pooled_aucs(ranking: Ranking, sites: list[Scored]) -> Row:
    """Return the AUC, its interval and the PR-AUC of several sites. `ranking` is that of all their risk groups."""
    scores: Row = {}
    auc, pr_auc = ranking.auc(), ranking.pr_auc()
    if len(sites) > 1 and any((scored.groups[:, 2] > 1).any() for scored in sites):
        auc, pr_auc = np.clip([auc, pr_auc] - _grouping_errors(sites), 0, 1).tolist()
        scores["auc_estimated"] = True
    return scores | {"auc": auc, **ranking.auc_interval(_design_effect(sites), auc), "pr_auc": pr_auc}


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
