"""Internal-external validation: fits a regression without each site in turn, and scores it on that site's rows."""

import logging
from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedjax_ssp.analysis.ask import Ask, Request, SampleQuestion
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.meta_analysis import dersimonian_laird
from fedjax_ssp.analysis.pooled_scores import Pooling
from fedjax_ssp.analysis.settings.validation import refuse_threshold, require_folds, site_as_term
from fedjax_ssp.analysis.site_scores import CALIBRATION, SCORE, exact_scores, read_scores
from fedjax_ssp.analysis.stages import AgreedTable, fit_stages
from fedjax_ssp.analysis.sums import FitRequest
from fedjax_ssp.analysis.validation import table_of
from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import MAX_SITES
from fedjax_ssp.data.flow import ALL
from fedjax_ssp.disclosure.scores import ScoredRows, findings_on_scores, released_scores
from fedjax_ssp.disclosure.studies import evaluate as rules
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.scoring.calibration import INTERCEPT, OE_RATIO, SLOPE
from fedjax_ssp.scoring.intervals import Z, standard_error, with_interval
from fedjax_ssp.scoring.predicted import Predicted
from fedjax_ssp.scoring.scored import Scored
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.refusals import refuse

# The scores that have a random-effects mean, with the function to the scale on which it is taken, and its inverse.
_SCALES: dict[str, tuple[Any, Any]] = {
    "auc": (logit, expit),
    SLOPE: (float, float),
    INTERCEPT: (float, float),
    OE_RATIO: (np.log, np.exp),
}
_POOLED = ("examples", "loss", "c_index", "r2", "counts_rounded")
_log = logging.getLogger(__name__)


class HeldOutRequest(Request):
    """Asks for the scores of these coefficients, on the rows that a site fits. No row is weighted."""

    coefficients: np.ndarray

    def require_terms(self, terms: int) -> None:
        FitRequest(coefficients=self.coefficients).require_terms(terms)


def refuse_idle_keys(ask: Ask[AgreedTable], config: Config) -> None:
    """Refuse the keys of a regression's validation that its table gives no meaning."""
    table, keys = ask.subject, config.eval
    refuse_threshold(config, table.design.encoding)
    if keys.threshold is not None and not (table.data.test_examples or keys.leave_site_out):
        refuse({"eval.threshold": "no rows are scored without data.test_share, data.test_where or eval.leave_site_out"})
    if keys.leave_site_out and not ask.checks_disclosure:
        raise InputError(
            f"eval.leave_site_out: needs a table that names up to {MAX_SITES} sites, in data.device_column"
        )
    require_folds(config, len(table.sites))
    for column in table.design.columns if keys.leave_site_out else ():
        if {level.lower() for level in column.categories or ()} == {site.lower() for site in table.sites}:
            raise site_as_term(column.name)


def leave_site_out(ask: Ask[AgreedTable], config: Config, notes: list[str]) -> list[Row]:
    """Return the rows of `leave_site_out.csv`. Add to the whole fit's `notes` what their reader must know."""
    table = ask.subject
    answers: dict[str, Scored | None] = {}
    of_whole = set(notes)
    for site in table.sites:
        _log.info("Fitting without %s.", site)
        others = [other for other in table.sites if other != site]
        try:
            fitted = fit_stages(ask.among(others, table._replace(sites=others)), config)
        except (InputError, RunError) as error:
            kind = InputError if isinstance(error, InputError) else RunError
            raise kind(f"eval.leave_site_out: the fit without {site} has failed. {error}") from error
        notes += [f"Without {site}: {note}" for note in fitted.notes if note not in of_whole]
        answers |= ask.among([site], table).each_sample(HELD_OUT, HeldOutRequest(coefficients=fitted.coefficients))

    pooling = Pooling(table.design.encoding, table.design.family, config.eval.threshold)
    sites = pooling.of_each(answers)
    pooled = pooling._replace(threshold=None).of_all(answers)
    summary: Row = {name: pooled[name] for name in _POOLED if name in pooled}
    for name, (scale, back) in _SCALES.items():
        if any(name in row for row in sites.values()):
            summary |= _random_effects_mean(list(sites.values()), name, scale, back)
    if lacking := pooled.get("sites_without_scores"):
        notes.append(f"Leaving each site out: too few people, or too few with one outcome, at {', '.join(lacking)}.")
    # A site may be named like the summary, so the rows are keyed by their places.
    rows = table_of("site", {str(place): row for place, row in enumerate([*sites.values(), summary])})
    return [row | {"site": site} for site, row in zip([*sites, ALL], rows, strict=True)]


def _random_effects_mean(sites: list[Row], name: str, scale: Any, back: Any) -> Row:
    """Return the mean of a score over the sites that have its interval, with their number and I²."""
    known = [(scale(row[name]), error) for row in sites if (error := standard_error(row, name, scale))]
    if len(known) < 2:
        return {f"{name}_sites": len(known)}
    mean = dersimonian_laird(*np.transpose(known).tolist())
    figures = with_interval(name, mean.estimate, Z * mean.error, back)
    return figures | {f"{name}_i2": mean.i2, f"{name}_sites": len(known)}


def _labelled(sample: Sample, design: Design) -> ScoredRows:
    labels = design.encoding.labels
    y = sample.y.astype(int) if design.encoding.classes else sample.y * labels.deviation + labels.mean
    return ScoredRows(y, sample.people, design.encoding, design.family.name)


def _scores(sample: Sample, rows: ScoredRows, coefficients: np.ndarray) -> Scored:
    labels = rows.encoding.labels
    predictors = sample.x @ coefficients + (0 if sample.offset is None else sample.offset)
    predictors = predictors.round(10)  # equal rows must tie, wherever they fall in the matrix product
    if rows.encoding.classes:
        values, guesses = np.column_stack([0 * predictors, predictors]), 1 * (predictors > 0)
    else:
        values, guesses = (predictors * labels.deviation + labels.mean)[:, None], None
    return exact_scores(Predicted(values, rows.y, guesses, sample.clusters), rows)


def _exact(sample: Sample, design: Design, request: HeldOutRequest) -> Scored | None:
    rows = _labelled(sample, design)._replace(people=sample.people._replace(min_cell_size=1))
    return _scores(sample, rows, request.coefficients) if len(rows.y) else None


def _released(sample: Sample, design: Design, request: HeldOutRequest, has_small_cell: bool) -> Scored | None:
    rows = _labelled(sample, design)
    # The study's other counts include all the site's rows, so the incomplete ones would follow by subtraction.
    has_small_cell = has_small_cell or rows.people.could_be_few(sample.incomplete)
    return released_scores(_scores(sample, rows, request.coefficients), rows, has_small_cell)


def _findings(site: str, sample: Sample, design: Design) -> list[str]:
    return [f"When it is left out: {finding}" for finding in findings_on_scores({site: _labelled(sample, design)})]


HELD_OUT = SampleQuestion(
    rules.HELD_OUT,
    HeldOutRequest,
    _exact,
    lambda sent, table: read_scores(sent, table.design.encoding),
    at_real_site=_released,
    findings=_findings,
)
OF_SCORING = (SCORE, CALIBRATION, HELD_OUT)  # the questions of a regression about how well it predicts
