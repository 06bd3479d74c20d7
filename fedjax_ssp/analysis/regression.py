"""The regression (`method.name = "newton"`): fits it, gathers what is reported of it, and writes its run folder."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import absolute_risk, estimates, propensity, proportional_hazards, site_estimates
from fedjax_ssp.analysis.ask import Analysis, Ask
from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.dispersion import overdispersion_notes
from fedjax_ssp.analysis.estimates import Tables
from fedjax_ssp.analysis.flows import regression_flow
from fedjax_ssp.analysis.leave_site_out import OF_SCORING, leave_site_out, refuse_idle_keys
from fedjax_ssp.analysis.newton import Fit
from fedjax_ssp.analysis.pooled_scores import ROW_COUNTS, without
from fedjax_ssp.analysis.stages import AgreedTable, Fitted, fit_stages
from fedjax_ssp.analysis.sums import OF_OUTCOME, OF_TREATMENT, Totals
from fedjax_ssp.analysis.validation import Validation, table_of, validate
from fedjax_ssp.config import Config, to_toml
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.flow import ineligible_rows
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.data.tables.schema.column import TOO_RARE
from fedjax_ssp.disclosure import studies
from fedjax_ssp.disclosure.cells import rounded
from fedjax_ssp.disclosure.regression import stored_counts
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.models.shapes import fitted_shapes
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.run.state import Result
from fedjax_ssp.setup.manifest import fixed_values
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.baseline import write_baseline
from fedjax_ssp.storage.flow import write_flow
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, write_atomically, write_csv, write_json
from fedjax_ssp.storage.saved_model import model_only_manifest, write_model

_TABLES: tuple[str, ...] = ("covariance", "tests", "propensity", "balance", "site_estimates", "baseline_hazard")
_TABLES += ("leave_site_out", "decision_curve")
_log = logging.getLogger(__name__)


def agreed_table(data: FederatedData, sites: list[str], digest: str, config: Config) -> AgreedTable:
    """Return the regression's terms on the columns that the sites have agreed. Refuse a column that would have none."""
    log_columns(data.encoding, config.expressions.written)
    left_out = data.encoding.tabular.left_out
    for name, reason in left_out.items():
        if reason == TOO_RARE:
            raise InputError(
                f"the column {name} would have no term, since {reason}. If it has categories, list them in "
                "data.levels. Otherwise put it in data.ignore_columns."
            )
    for name in column_names(config.data.features):
        if name in left_out:
            raise InputError(f"data.features: {name} would have no term, since {left_out[name]}")
    return AgreedTable(data, Design.of(data.encoding, config), sites, digest)


def _run(ask: Ask[AgreedTable], config: Config) -> Result:
    """Fit the regression, check that it may be published, score it, and write its folder."""
    data, design, sites, digest, differences = ask.subject
    contents = {"data.source": digest}
    manifest = model_only_manifest(design.model_encoding, sites, keys=fixed_values(config), contents=contents)
    if ask.out:
        identity.refuse_changes(RunFolder(ask.out), manifest)
        _refuse_other_tables(ask.out)
    refuse_idle_keys(ask, config)
    compared = site_estimates.compared_terms(design, config)
    site_estimates.require_sites(sites, config)

    stages = fit_stages(ask, config)
    fitted = stages.outcome
    notes = stages.notes + overdispersion_notes(ask, stages)
    tables = _tables(ask, stages, compared, config, notes)
    model = design.model(fitted.coefficients, config)
    if config.model.risk_at:
        baseline = absolute_risk.baseline(ask, stages, config, notes)
        tables["baseline_hazard"] = baseline.rows()
        model = replace(model, _baseline=baseline)
    folds = {"leave_site_out": leave_site_out(ask, config, notes)} if config.eval.leave_site_out else {}
    for note in notes:
        _log.warning("%s", note)

    validation = validate(ask, model) if data.test_examples else Validation({"examples": 0}, {}, {})
    loss_unit = design.family.loss_factor * float(np.square(design.encoding.labels.deviation))
    metrics = [{"exchange": number, "train_loss": loss * loss_unit} for number, loss in enumerate(fitted.losses, 1)]
    summary = {
        **_about_fit(ask.subject, stages, metrics, config),
        "notes": notes,
        "test_examples": validation.scores["examples"],
        **without(validation.scores, "examples", *ROW_COUNTS),
        **ask.about_sites(),
        "format_version": FORMAT_VERSION,
    }
    coefficients = estimates.coefficient_rows(design, fitted, config.model.ridge or 0.0)
    curves = validation.curves | _curves(ask.subject, model, fitted, coefficients)
    curves["flow"] = regression_flow(data, sites, summary, config)
    left_out = [f"The column {name} is left out: {why}." for name, why in data.encoding.tabular.left_out.items()]
    curves["column_notes"] = [*differences, *left_out]
    curves["tables"] = without(tables, "covariance")  # for the page
    curves |= folds
    tables |= folds | validation.tables
    result = Result(
        model, metrics, summary, config, table_of("device", validation.sites), coefficients, curves, tables=tables
    )
    return _written(result, RunFolder(ask.out), manifest) if ask.out else result


def _about_fit(table: AgreedTable, stages: Fitted, metrics: list[dict[str, Any]], config: Config) -> dict[str, Any]:
    """Return the summary's entries on the fit itself."""
    design, fitted = table.design, stages.outcome
    return {
        "method": config.method.name,
        "family": design.family.name,
        "stopped_by": "converged",
        "exchanges": len(metrics),
        "train_loss": metrics[-1]["train_loss"],
        "devices": len(table.sites),
        **_row_counts(table, fitted.totals, stages.terms.incomplete, config),
        "positive_class": design.encoding.positive_class,
        "standard_errors": "robust" if fitted.is_robust else "model",
        **({"dispersion": fitted.dispersion} if design.family.reports_dispersion else {}),
        **_about_model(fitted.totals, config),
        "ridge": config.model.ridge or 0.0,
        "references": stages.terms.references,
    }


def _tables(ask: Ask[AgreedTable], stages: Fitted, compared: list[int], config: Config, notes: list[str]) -> Tables:
    """Return the tables beside the coefficients that have any rows. Add to `notes` what their reader must know."""
    design, fitted = ask.subject.design, stages.outcome
    tables: Tables = {"covariance": estimates.covariance_rows(design, fitted), "tests": []}
    if not config.model.ridge:  # it shrinks the estimates, so no test would hold its level
        tables["tests"] += estimates.joint_tests(design, fitted)
        if design.family.task == "survival":
            tables["tests"] += proportional_hazards.trend_tests(ask, stages, notes)
    if design.propensity and stages.treatment:
        tables["propensity"] = estimates.coefficient_rows(design.propensity, stages.treatment)
        tables["balance"] = propensity.balance_rows(ask, stages.treatment, stages.weighting, notes)
    if compared and len(ask.subject.sites) > 1:
        tables["site_estimates"], tests = site_estimates.rows_and_tests(ask, stages.weighting, compared, notes)
        tables["tests"] += tests
    return {name: rows for name, rows in tables.items() if rows}


def _about_model(totals: Totals, config: Config) -> dict[str, Any]:
    """Return the summary's entries on any formulas, offset and weights. The effective sample size is Kish's."""
    keys = config.model
    given = {"formula": keys.formula, "offset": keys.offset, "weights": keys.weights, "propensity": keys.propensity}
    entries: dict[str, Any] = {name: text for name, text in given.items() if text is not None}
    if keys.weights or keys.propensity:
        entries["mean_weight"] = totals.mean_weight
        # With equal weights it is the number of rows, which a site may have rounded.
        step = config.privacy.smallest_cell if config.is_served else 1
        entries["effective_sample_size"] = rounded(totals.weight**2 / totals.squared_weight, step)
    return entries


def _row_counts(table: AgreedTable, totals: Totals, incomplete: int, config: Config) -> dict[str, Any]:
    """Return the summary's entries that account for every row that was read."""
    data = table.data
    exact = {"rows": totals.rows, "people": totals.people, "events": totals.events, "incomplete": incomplete}
    counts = {name: round(count) for name, count in exact.items()}
    is_rounded = False
    if config.is_served:
        counts, is_rounded = stored_counts(counts, data.rounding, config.privacy.smallest_cell)
    left_out = ineligible_rows(data.flows, config.data.where)
    left_out |= {data.encoding.lack_of_label: data.unlabelled, "missing value": counts["incomplete"]}
    return {
        "rows_read": counts["rows"] + data.test_examples + sum(left_out.values()),
        "rows_left_out": {reason: count for reason, count in left_out.items() if count},
        "counts_rounded": is_rounded,
        "examples": counts["rows"],
        "incomplete_rows": counts["incomplete"],
        "unlabelled_rows": data.unlabelled,
        "people": counts["people"],
        "events": counts["events"] if table.design.family.outcome_cells else None,
    }


def _curves(table: AgreedTable, model: TrainedModel, fitted: Fit, coefficients: list[dict[str, Any]]) -> dict[str, Any]:
    """Return what the report draws of the fit itself."""
    design = table.design

    def std_errors(rows: np.ndarray) -> np.ndarray:
        assert design.formula
        values = dict(zip(design.model_encoding.tabular.names or (), rows.T, strict=True))
        x = design.formula.matrix(design.terms, values, "the fitted shapes", True)
        contrasts = (x[1:] - x[0]) * design.encoding.labels.deviation
        return np.sqrt(np.sum(contrasts @ fitted.covariance * contrasts, axis=1).clip(min=0))

    curves = fitted_shapes(model, std_errors if design.formula else None)
    curves["written"] = model._config.expressions.written
    kinds = {term.name: term.kind for term in table.design.terms}
    curves["coefficients"] = [row | {"kind": kinds[row["term"]]} for row in coefficients]
    if table.data.life_tables:
        curves["kaplan_meier"] = {"all": kaplan_meier(table.data.life_tables)}
    return curves


def _refuse_other_tables(out: Path) -> None:
    """Refuse a folder in which a first fit would overwrite a table of the user's."""
    taken = [f"{name}.csv" for name in _TABLES if (out / f"{name}.csv").exists()]
    if taken and not RunFolder(out).manifest.exists():
        raise InputError(f"{out}: holds {taken[0]} but is not a run folder; choose another --out")


def _written(result: Result, folder: RunFolder, manifest: dict[str, Any]) -> Result:
    """Write the run folder, and return the result that knows it."""
    with locked(folder.path):
        identity.refuse_changes(folder, manifest)
        write_json(folder.manifest, manifest)
        write_atomically(folder.config, to_toml(result.config))
        write_model(folder.model, result.model.variables, result.model._encoding)
        write_baseline(folder, result.model._baseline)
        write_flow(folder.path, result._curves["flow"])
        write_csv(folder.coefficients, result.coefficients)
        for name, rows in result.tables.items():
            write_csv(folder.path / f"{name}.csv", rows)
        write_csv(folder.metrics, result.metrics)
        if result.by_device:
            write_csv(folder.by_device, result.by_device)
        write_json(folder.curves, {"format_version": FORMAT_VERSION, **result._curves})
        write_json(folder.summary, result.summary)
        write_run_report(folder)
    return replace(result, _folder=folder.path)


_QUESTIONS = (
    *OF_OUTCOME,
    *OF_TREATMENT,
    propensity.OVERLAP,
    propensity.BALANCE,
    site_estimates.SITE_ESTIMATES,
    proportional_hazards.TRENDS,
    absolute_risk.POOLED_BASELINE,
    absolute_risk.SITE_BASELINE,
    *OF_SCORING,
)
REGRESSION = Analysis(studies.REGRESSION.name, _QUESTIONS, _run)
