"""A model's scores on a site's rows. They come from groups of K people or more, in training as in `evaluate`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.disclosure.cells import People, group_starts, rounded, rounded_parts, rounding_step
from fedjax_ssp.disclosure.means import capped, decimals_for, rounded_mean_and_sd
from fedjax_ssp.models.families import Family, family_of
from fedjax_ssp.models.objective import Measured, Objective, counted_labels
from fedjax_ssp.scoring.calibration import INTERCEPT
from fedjax_ssp.scoring.question import LossSum, loss_sum_of
from fedjax_ssp.scoring.ranking import spread_groups
from fedjax_ssp.scoring.scored import Scored
from fedjax_ssp.scoring.tally import Tally, log_odds_of, mean_names, ranked_classes, tally_of

# Limits on the risk groups of one class, and on those of all the classes together.
_MIN_GROUPS, _MAX_GROUPS = 20, 500
_MAX_GROUPS_IN_ALL = 5000
# Of a calibration line: its slope times the SD of the linear predictors. A steeper one would be a threshold.
_MAX_STEEPNESS = 8


class ScoredRows(NamedTuple):
    """The rows on which a model is scored."""

    y: np.ndarray  # as the model's encoding has them
    people: People
    encoding: Encoding
    family_name: str | None = None  # `model.family`

    @property
    def family(self) -> Family:
        return family_of(self.encoding, self.family_name)

    @property
    def are_too_few(self) -> bool:
        """Whether the rows are those of fewer than K people."""
        return self.people.total(len(self.y)) < self.people.min_cell_size

    @property
    def has_small_class(self) -> bool:
        """Whether 1 to K - 1 people are in one cell of the outcome: they have one class, or the event, or lack it."""
        cells_of = self.family.outcome_cells
        return cells_of is not None and bool(self.people.is_small(self.people.count_each(cells_of(self.y))).any())

    @property
    def has_two_sides(self) -> bool:
        """Whether the outcome is an event or one of two classes."""
        return self.family.outcome_cells is not None and len(self.encoding.classes or ()) in (0, 2)

    def take(self, rows: np.ndarray) -> "ScoredRows":
        return self._replace(y=self.y[rows], people=self.people.take(rows))

    def outliers(self) -> np.ndarray:
        """Return the rows whose quantity the dominance rule caps."""
        if (
            self.encoding.classes
            or self.encoding.labels.time_column
            or self.encoding.labels.layout
            or self.y[0].size > 100
        ):
            return np.zeros(len(self.y), bool)
        targets = self.y.reshape(len(self.y), -1).astype(float)
        return np.any([capped(values, self.people) != values for values in targets.T], axis=0)


def released_tally(
    objective: Objective, measured: Measured, rows: ScoredRows, rounding: int, exact: Tally | None = None
) -> Tally | None:
    """Return the part of one evaluation during training that may leave the site.

    `rounding` is the multiple to which the study's counts are rounded. `exact` is the tally of `measured`, with curves,
    if the caller has already made it.
    """
    if rows.are_too_few:
        return None
    measured, y = _without_outliers(measured, rows)
    if exact is None or y is not rows.y:  # an outlier has been capped
        exact = tally_of(objective, measured, y, curves=True)
    sums = _with_rounded_count(objective, exact.sums[0], rounding)
    tally = Tally(sums[None], np.zeros((0, 3), int), np.zeros((0, 0)), np.zeros((0, 4, 0)))
    if objective.predicts_tokens:
        return tally
    if rows.has_small_class:
        kept = ("loss",) if rows.has_two_sides else ("loss", "accuracy")
        is_withheld = np.array([False, *(name not in kept for name in mean_names(objective))])
        return tally._replace(sums=(sums * ~is_withheld)[None], withheld=sums[0] * is_withheld[None])

    moments = exact.moments.copy()
    for target in moments[0].T if len(moments) else ():
        target[:2] = rounded(target[0], rounding), _rounded_mean(target[1], target[2], rows)
    tally = tally._replace(moments=moments, pairs=exact.pairs, confusion=_released_confusion(exact, measured, rows))
    if not len(exact.ranked) or np.isnan(exact.ranked).any():
        return tally._replace(confusion=_rounded_confusion(tally.confusion, rounding))
    tally = tally._replace(groups=_groups_of_each_class(measured, rows, rounding))
    if rows.has_two_sides:
        return _with_counts_from_groups(objective, tally)
    return tally._replace(confusion=_rounded_confusion(tally.confusion, rounding))


def released_loss_sum(measured: Measured, rows: ScoredRows, rounding: int) -> LossSum | None:
    """Return the part of a model's loss on the validation rows that may leave the site."""
    if rows.are_too_few:
        return None
    measured, y = _without_outliers(measured, rows)
    count, total = loss_sum_of(measured, counted_labels(rows.encoding, y))
    released = rounded(count, rounding)
    return LossSum(float(released), total / count * released) if count else None


def released_scores(exact: Scored, rows: ScoredRows, has_small_cell: bool) -> Scored | None:
    """Return the part of a finished model's scores that may leave. `has_small_cell` is about the other counts."""
    if rows.are_too_few:
        return None
    people = rows.people
    rounding = _rounding_of_scores(rows, [*exact.left_out.values(), *exact.filled_in.values()], has_small_cell)

    scores, weights, groups = dict(exact.scores), exact.weights, np.zeros((0, 4))
    predictions: tuple[float, ...] = ()
    if rows.has_small_class:
        kept = ("loss",) if rows.has_two_sides else ("loss", "accuracy")
        scores, weights = {name: scores[name] for name in kept if name in scores}, ()
    elif len(exact.groups):
        groups = risk_groups(exact.groups[:, 0], exact.groups[:, 1] == 1, people, rounding)
        if rounding == 1:
            predictions = exact.predictions
        else:  # beside the groups, calibration-in-the-large would give the exact number of cases
            scores = {name: score for name, score in scores.items() if not name.startswith(INTERCEPT)}
    elif not (rows.encoding.classes or rows.encoding.labels.time_column):
        weights = (_rounded_mean(weights[0], weights[1], rows), weights[1])
        if exact.predictions:
            mean, variance, covariance = exact.predictions
            predictions = (_rounded_mean(mean, variance, rows), variance, covariance)
    if rounding > 1:  # all the digits of a fraction would give its denominator away
        scores = {name: _rounded_score(name, score, exact.examples, rounding) for name, score in scores.items()}
    return Scored(
        rounded(exact.examples, rounding),
        scores,
        groups,
        weights,
        {reason: rounded(count, rounding) for reason, count in exact.left_out.items() if rounded(count, rounding)},
        {column: rounded(count, rounding) for column, count in exact.filled_in.items() if rounded(count, rounding)},
        is_rounded=rounding > 1,
        # In a small cell, the mark would show that just one person has a count.
        is_capped=exact.is_capped and not rows.has_small_class,
        is_withheld=rows.has_small_class,
        predictions=predictions,
        design_effects={} if rows.has_small_class else {name: round(x, 2) for name, x in exact.design_effects.items()},
    )


def may_send_line_sums(
    rows: ScoredRows, other_counts: Iterable[int], has_small_cell: bool, predictors: np.ndarray, slope: float
) -> bool:
    """Return whether the sums for a calibration line may leave. They imply the exact numbers of rows and of cases."""
    is_gentle = abs(slope) <= 1 or abs(slope) * predictors.std() <= _MAX_STEEPNESS
    return is_gentle and not rows.are_too_few and _rounding_of_scores(rows, other_counts, has_small_cell) == 1


def _rounding_of_scores(rows: ScoredRows, other_counts: Iterable[int], has_small_cell: bool) -> int:
    has_small_cell = has_small_cell or rows.has_small_class or any(map(rows.people.could_be_few, other_counts))
    return rounding_step(has_small_cell, rows.people.min_cell_size)


def findings_on_scores(sites: Mapping[str, ScoredRows]) -> list[str]:
    """Return which sites of a local run would be missing from a model's scores if they were real."""
    findings = []
    for site, rows in sites.items():
        if rows.are_too_few:
            findings.append(f"Site {site!r} would send no score, since it has too few people.")
        elif rows.has_small_class and rows.has_two_sides:
            findings.append(f"Site {site!r} would send only its loss, since too few of its people have one outcome.")
    return findings


def risk_groups(
    log_odds: np.ndarray, is_positive: np.ndarray, people: People, rounding: int, max_groups: int = _MAX_GROUPS
) -> np.ndarray:
    """Return a row for each group of one class and of similar risk: its mean log-odds, class, rows and SD."""
    groups = []
    for label, side in enumerate((~is_positive, is_positive)):
        order = np.flatnonzero(side)[np.argsort(log_odds[side], kind="stable")]
        if not len(order):
            continue
        members = people.take(order)
        places = (
            np.arange(len(order)) if members.ids is None else 1 + np.flatnonzero(members.ids[1:] != members.ids[:-1])
        )
        starts = group_starts(places[:: max(1, -(-len(places) // max_groups))].tolist(), len(order), members)
        sizes = np.diff([*starts, len(order)])
        means = np.add.reduceat(log_odds[order], starts) / sizes
        sds = np.sqrt(np.add.reduceat((log_odds[order] - np.repeat(means, sizes)) ** 2, starts) / sizes)
        groups.append(np.column_stack([means, np.full(len(sizes), label), rounded_parts(sizes, rounding), sds]))
    joined = np.concatenate(groups)
    if (sd := log_odds.std()) > 0:
        joined[:, [0, 3]] = joined[:, [0, 3]].round(decimals_for(sd, people.total(len(log_odds))))
    return joined


def with_capped_rows(values: np.ndarray, is_outlier: np.ndarray) -> np.ndarray:
    """Return the values, with those of the outliers brought within the range of the others."""
    if not is_outlier.any() or is_outlier.all():
        return values
    others = values[~is_outlier]
    return values.clip(others.min(axis=0), others.max(axis=0))


def _without_outliers(measured: Measured, rows: ScoredRows) -> tuple[Measured, np.ndarray]:
    """Apply the dominance rule. One person's extreme label would be most of the loss and of the variance."""
    is_outlier = rows.outliers()
    if not is_outlier.any():
        return measured, rows.y
    values = {name: with_capped_rows(each, is_outlier) for name, each in measured.values.items()}
    guesses = None if measured.guesses is None else with_capped_rows(measured.guesses, is_outlier)
    return measured._replace(values=values, guesses=guesses), with_capped_rows(rows.y, is_outlier)


def _with_rounded_count(objective: Objective, sums: np.ndarray, rounding: int) -> np.ndarray:
    """Scale the sums to the rounded count, which leaves their means as they are. The number correct is a count too."""
    if rounding == 1 or not sums[0]:
        return sums.copy()
    scaled = sums * rounded(sums[0], rounding) / sums[0]
    if "accuracy" in (names := mean_names(objective)):
        place = 1 + names.index("accuracy")
        scaled[place] = np.round(scaled[place])
    return scaled


def _released_confusion(exact: Tally, measured: Measured, rows: ScoredRows) -> np.ndarray:
    """Return the confusion matrix, rounded if one of its cells is small."""
    if not len(exact.confusion):
        return exact.confusion
    cells = np.where(rows.y >= 0, rows.y.astype(np.int64) * rows.encoding.outputs + measured.guesses, -1)
    has_small_cell = rows.people.is_small(rows.people.count_each(cells)).any()
    return _rounded_confusion(exact.confusion, rounding_step(has_small_cell, rows.people.min_cell_size))


def _rounded_confusion(confusion: np.ndarray, rounding: int) -> np.ndarray:
    confusion = np.column_stack([confusion[:, :2], rounded(confusion[:, 2], rounding)])
    return confusion[confusion[:, 2] > 0]


def _groups_of_each_class(measured: Measured, rows: ScoredRows, rounding: int) -> np.ndarray:
    """Return `Tally.groups`: for each ranked class, the risk groups of that class and of all the others."""
    is_counted = rows.y >= 0
    labels, log_odds = rows.y[is_counted], log_odds_of(rows.encoding, measured.outputs)[is_counted]
    people = rows.people
    if rows.y.ndim > 1:
        examples = np.nonzero(is_counted)[0]
        people = people._replace(ids=examples if people.ids is None else people.ids[examples])
    classes = ranked_classes(log_odds.shape[1])
    max_groups = int(np.clip(_MAX_GROUPS_IN_ALL // len(classes), _MIN_GROUPS, _MAX_GROUPS))
    parts = [risk_groups(log_odds[:, label], labels == label, people, rounding, max_groups) for label in classes]
    return np.concatenate([np.insert(part, 4, label, axis=1) for label, part in zip(classes, parts, strict=True)])


def _with_counts_from_groups(objective: Objective, tally: Tally) -> Tally:
    """Estimate the confusion matrix and the number correct from the groups.

    Exact counts would change by one whenever a person's risk crosses the threshold between two evaluations, and so
    show that person's class.
    """
    log_odds, labels, sizes = spread_groups(tally.groups)[:, :3].T
    is_called = log_odds + objective.encoding.weighted_log_odds > 0
    confusion = []
    for label in (0, 1):
        total, called = sizes[labels == label].sum(), sizes[(labels == label) & is_called].sum()
        confusion += [[label, 0, round(total) - round(called)], [label, 1, round(called)]]
    counts = np.array([cell for cell in confusion if cell[2]])
    sums = tally.sums.copy()
    if "accuracy" in (names := mean_names(objective)):
        accuracy = np.average(counts[:, 0] == counts[:, 1], weights=counts[:, 2])
        sums[0, 1 + names.index("accuracy")] = sums[0, 0] * accuracy
    return tally._replace(sums=sums, confusion=counts)


def _rounded_mean(mean: float, variance: float, rows: ScoredRows) -> float:
    return rounded_mean_and_sd(mean, variance**0.5, rows.people.total(len(rows.y)))[0]


def _rounded_score(name: str, score: Any, examples: int, rounding: int) -> float | None:
    """Return a score with too few digits to give away the exact number of rows."""
    if score is None or name in ("loss", "squared_error"):  # neither is a fraction of a count
        return score
    if name == "accuracy":
        released = rounded(examples, rounding)
        return round(score * released) / released
    return round(score, 3)
