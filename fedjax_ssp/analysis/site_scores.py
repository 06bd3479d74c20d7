"""What one site answers about a finished model: its scores, and its part of the pooled calibration."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter

from fedjax_ssp.analysis.ask import Request, SiteQuestion
from fedjax_ssp.analysis.local_ask import MAX_SITES, site_names
from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import stored
from fedjax_ssp.data.tables.schema.column import UNSEEN, recoding
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.data.tables.subgroups import MAX_SUBGROUPS
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.means import capped
from fedjax_ssp.disclosure.scores import ScoredRows, may_send_line_sums, released_scores, with_capped_rows
from fedjax_ssp.disclosure.studies import evaluate as rules
from fedjax_ssp.disclosure.subgroups import Subgroups, disclosed_subgroups, released_with_subgroups
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.report.statistics_text import SCORE_NAMES
from fedjax_ssp.scoring.calibration import INTERCEPT, SLOPE, LineSums
from fedjax_ssp.scoring.intervals import interval_names
from fedjax_ssp.scoring.predicted import Predicted, of_classes, of_quantities, of_survival
from fedjax_ssp.scoring.scored import Scored

NO_VALUE = "(missing)"  # the subgroup of the rows that lack `data.by`
_SCORED_FIELDS = {
    "examples": int,
    "scores": dict[str, FiniteFloat | None],
    **dict.fromkeys(["weights", "predictions"], tuple[FiniteFloat, ...]),
    **dict.fromkeys(["left_out", "filled_in"], dict[str, NonNegativeInt]),
    **dict.fromkeys(["is_rounded", "is_capped", "is_withheld"], bool),
    "design_effects": dict[str, FiniteFloat],
    "value_labels": dict[str, str],
}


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

    def subgroups(self, labelled: ScoredRows) -> Subgroups:
        """Return the rows with each value of `data.by`, as far as they may be scored."""
        column, codes = self.rows.data.tabular.subgroups, self.rows.data.train.by
        if column is None or codes is None:
            return Subgroups()
        codes, values = codes[self.rows.rows], [*column.spellings, NO_VALUE]
        if column.spellings.count(NO_VALUE):
            codes = np.where(codes < 0, values.index(NO_VALUE), codes)
        by_value = {values[code]: np.flatnonzero(codes == code) for code in np.unique(codes)}
        return disclosed_subgroups(by_value, labelled)


class LineRequest(Request):
    """Asks how well this calibration line fits a site's rows."""

    intercept: FiniteFloat
    slope: FiniteFloat


def exact_scores(predicted: Predicted, rows: ScoredRows) -> Scored:
    """Return the scores of some predictions. The dominance rule caps an extreme quantity and its errors."""
    if rows.encoding.labels.time_column:
        return of_survival(predicted)
    if rows.encoding.classes:
        return of_classes(predicted)
    family, is_outlier = rows.family, rows.outliers()
    targets = rows.y.reshape(len(rows.y), -1).astype(float)
    predictions = family.inverse_link(predicted.values)
    scores = {
        name: with_capped_rows(score(targets, predictions), is_outlier) for name, score in family.row_scores.items()
    }
    if predictions.shape[1] == 1:
        predictions = capped(with_capped_rows(predictions, is_outlier)[:, 0], rows.people)[:, None]
    scored = of_quantities(with_capped_rows(targets, is_outlier), predictions, scores, predicted.persons)
    return scored._replace(is_capped=bool(is_outlier.any()))


def _score(test: TestRows, model: TrainedModel) -> Scored | None:
    """Return one site's scores. At a real site, these are only the part that may leave."""
    if not len(test.rows.rows):
        return None
    rows = test.labelled(model)
    predicted, subgroups = _predicted(test, rows, model), test.subgroups(rows)
    scored = exact_scores(predicted, rows)
    scored = scored._replace(left_out=dict(test.left_out), filled_in=_filled_in(test.rows, model._encoding))
    of_each = [(value, exact_scores(predicted.take(part), rows.take(part))) for value, part in subgroups.rows.items()]
    scored = scored._replace(subgroups=tuple(of_each))
    if test.min_cell_size == 1:
        return scored
    has_small_cell = test.has_small_cell or subgroups.withholds_some
    if not of_each:
        return released_scores(scored, rows, has_small_cell)
    released = released_with_subgroups(scored, rows, subgroups, has_small_cell)
    labels = column.value_labels if (column := test.rows.data.tabular.subgroups) else {}
    named = {code: level for code, level in labels.items() if level in subgroups.rows}
    return released and released._replace(value_labels=named)


def _line_sums(test: TestRows, model: TrainedModel, request: LineRequest) -> LineSums | None:
    """Return a site's part of the sums that fit the calibration line of all the sites, if it may leave."""
    if not len(test.rows.rows):
        return None
    rows = test.labelled(model)
    predicted = _predicted(test, rows, model)
    if rows.encoding.labels.time_column:
        line_rows: Any = predicted.as_survival()
    elif len(rows.encoding.classes or ()) == 2:
        line_rows = predicted.as_two_classes()
    else:
        raise ValueError("this model has no calibration line")
    other_counts = [*test.left_out.values(), *_filled_in(test.rows, model._encoding).values()]
    has_small_cell = test.has_small_cell or test.subgroups(rows).withholds_some
    if not may_send_line_sums(rows, other_counts, has_small_cell, line_rows[0], request.slope):
        return None
    return line_rows.sums(np.array([request.intercept, request.slope]))


def _predicted(test: TestRows, rows: ScoredRows, model: TrainedModel) -> Predicted:
    encoding, data, examples = model._encoding, test.rows.data, test.rows.examples
    outputs = model._outputs_of(stored(data, examples.x, encoding), data.reader)
    clusters = None if data.group_column == COPIES else test.rows.ids
    if encoding.classes:
        logits = encoding.logits(outputs)
        assert logits is not None
        if class_weights := encoding.class_weight_correction:
            logits = logits - np.log(class_weights)
        return Predicted(logits, rows.y, encoding.class_indices(outputs), clusters)
    is_stratified = rows.family.is_stratified and test.min_cell_size == 1 and len(site_names(test.rows)) <= MAX_SITES
    if not rows.family.is_stratified:
        rows.family.require_valid(rows.y, data.labels.extremes)
    values = outputs.reshape(len(rows.y), -1).astype(float)
    return Predicted(values, rows.y, None, clusters, examples.device if is_stratified else None)


def _filled_in(rows: OwnRows, encoding: Encoding) -> dict[str, int]:
    """Count the values that the model reads as the column's mean, or as none of its categories."""
    if not encoding.tabular.columns:
        return {}
    table = rows.data.tabular
    x = recoding(table.names or [], table.spellings, encoding.tabular.columns)(rows.examples.x)
    counts = {}
    for column, values in zip(encoding.tabular.columns, x.T, strict=True):
        is_lacking = np.isnan(values) | (values == UNSEEN) if column.categories else np.isnan(values)
        if is_lacking.any():
            counts[column.name] = int(is_lacking.sum())
    return counts


def read_scores(sent: Any, encoding: Encoding) -> Scored:
    """Return the scores that a real site has sent, after checking that a model with this encoding could have them."""
    subgroups = TypeAdapter(list[tuple[str, list[Any]]]).validate_python(sent["subgroups"])
    if len(dict(subgroups)) != len(subgroups) or len(subgroups) > MAX_SUBGROUPS + 1:
        raise ValueError("these are no subgroups")
    of_each = [(value, _read_one(dict(zip(Scored._fields, part, strict=True)), encoding)) for value, part in subgroups]
    return _read_one(sent, encoding)._replace(subgroups=tuple(of_each))


def _read_one(sent: Any, encoding: Encoding) -> Scored:
    fields: Any = {name: TypeAdapter(shape).validate_python(sent[name]) for name, shape in _SCORED_FIELDS.items()}
    scored = Scored(groups=np.asarray(sent["groups"], float).reshape(-1, 4), **fields)
    if scored.is_withheld or len(encoding.classes or ()) > 2:
        weights, predictions = 0, 0
    elif encoding.labels.time_column:
        weights, predictions = 1, 0
    else:
        weights, predictions = (1, 1) if encoding.classes else (2, 3)
    is_sound = (
        0 < scored.examples < 2**40
        and {"loss"} <= scored.scores.keys() <= {*SCORE_NAMES, *interval_names("auc", SLOPE, INTERCEPT)}
        and len(scored.weights) == weights
        and len(scored.predictions) in (0, predictions)
        and min(scored.design_effects.values(), default=0) >= 0
        and np.isfinite(scored.groups).all()
        and (scored.groups[:, 2] > 0).all()
    )
    if not is_sound:
        raise ValueError("this model cannot have these scores")
    return scored


def _read_line_sums(sent: Any, model: TrainedModel) -> LineSums:
    gradient, hessian = np.asarray(sent["gradient"], float).reshape(2), np.asarray(sent["hessian"], float).reshape(2, 2)
    sums = LineSums(float(sent["loss"]), gradient, hessian)
    if not all(np.isfinite(part).all() for part in sums):
        raise ValueError("the sums are not finite")
    return sums


SCORE = SiteQuestion(rules.SCORE, _score, lambda sent, model: read_scores(sent, model._encoding))
CALIBRATION = SiteQuestion(rules.CALIBRATION, _line_sums, _read_line_sums, LineRequest)
