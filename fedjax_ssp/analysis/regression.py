"""The regression (`method.name = "newton"`): checks the terms, fits them, and makes a model and a run folder."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.analysis import newton
from fedjax_ssp.analysis.ask import Analysis, Ask, Request
from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.sums import DERIVATIVES, LEVERAGE, TERMS, LeverageRequest, Totals, crosstab_length
from fedjax_ssp.analysis.validation import ROW_COUNTS, SCORE, Validation, validate, without
from fedjax_ssp.config import Config, to_toml
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.data.tables.schema.column import TOO_RARE
from fedjax_ssp.disclosure import studies
from fedjax_ssp.disclosure.regression import (
    LEVERAGE_REFUSAL,
    crosstab_refusal,
    rare_outcome_refusal,
    rare_terms_refusal,
    read_term_counts,
    stored_counts,
)
from fedjax_ssp.disclosure.rehearsal import min_cell_size_at_sites
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.shapes import fitted_shapes
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.run.state import Result
from fedjax_ssp.setup.manifest import fixed_values
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, write_atomically, write_csv, write_json
from fedjax_ssp.storage.saved_model import model_only_manifest, write_model

_log = logging.getLogger(__name__)


class AgreedTable(NamedTuple):
    """What is settled before a regression's first question."""

    data: FederatedData  # for its counts of rows and its life tables
    design: Design
    sites: list[str]
    digest: str  # of the sites' data


class _CheckedTerms(NamedTuple):
    """What the sites' counts of people say about the terms."""

    incomplete: int  # the rows that are left out for a missing value
    references: dict[str, str]  # each column's reference level
    is_reference: np.ndarray  # the terms that stand in for a reference level that no row has


def agreed_table(data: FederatedData, sites: list[str], digest: str, config: Config) -> AgreedTable:
    """Return the regression's terms on the columns that the sites have agreed. Refuse a column that would have none."""
    log_columns(data.encoding)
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
    data, design, sites, digest = ask.subject
    manifest = model_only_manifest(design.encoding, sites, keys=fixed_values(config), contents={"data.source": digest})
    if ask.out:
        identity.refuse_changes(RunFolder(ask.out), manifest)

    ridge = config.model.ridge or 0.0
    terms = _checked_terms(ask, config)
    fitted = newton.fit(design, ridge, ask, terms.is_reference)
    if ask.checks_disclosure:
        request = LeverageRequest(coefficients=fitted.coefficients, inverse=fitted.inverse)
        if ask.total(LEVERAGE, request)[0] > 0.5:  # the number of sites that have such a person
            ask.refuse(RunError(LEVERAGE_REFUSAL))
    notes = _notes(design, fitted, terms.references)
    for note in notes:
        _log.warning("%s", note)

    model = _model(design, fitted.coefficients, config)
    validation = validate(ask, model) if data.test_examples else Validation({"examples": 0}, {}, {})
    loss_unit = design.family.loss_factor * float(np.square(design.encoding.labels.deviation))
    metrics = [{"exchange": number, "train_loss": loss * loss_unit} for number, loss in enumerate(fitted.losses, 1)]
    summary = {
        "method": config.method.name,
        "family": design.family.name,
        "stopped_by": "converged",
        "exchanges": len(metrics),
        "train_loss": metrics[-1]["train_loss"],
        "devices": len(sites),
        **_row_counts(ask.subject, fitted.totals, terms.incomplete, config),
        "positive_class": design.encoding.positive_class,
        "standard_errors": "robust" if fitted.is_robust else "model",
        **({"dispersion": fitted.dispersion} if design.family.reports_dispersion else {}),
        "ridge": ridge,
        "references": terms.references,
        "notes": notes,
        "test_examples": validation.scores["examples"],
        **without(validation.scores, "examples", *ROW_COUNTS),
        **ask.about_sites(),
        "format_version": FORMAT_VERSION,
    }
    coefficients = newton.coefficient_rows(design, fitted, ridge)
    curves = validation.curves | _curves(ask.subject, model, coefficients)
    result = Result(model, metrics, summary, config, _by_device(validation), coefficients, curves)
    return _written(result, RunFolder(ask.out), manifest) if ask.out else result


def _checked_terms(ask: Ask[AgreedTable], config: Config) -> _CheckedTerms:
    """Ask how many people stand behind each term, and settle the reference levels.

    A term, reference level or outcome that rests on a few people stops a served fit, before any derivative is sent.
    """
    design = ask.subject.design
    min_cell_size = min_cell_size_at_sites(config)
    totals = ask.total(TERMS, Request())
    incomplete, outcomes, counts, crosstab = np.split(totals, [1, 3, len(totals) - crosstab_length(design)])
    differing, occurs, in_reference = read_term_counts(counts, len(design.terms), len(ask.subject.sites), min_cell_size)

    references = dict(design.references)
    is_reference = np.zeros(len(design.terms), bool)
    for column, people in zip(design.references, in_reference, strict=True):
        if people:
            continue
        if column in column_names(config.model.reference):
            raise InputError(f"model.reference: no row that is used has {column}={references[column]}")
        others = [place for place, term in enumerate(design.terms) if term.column == column and occurs[place]]
        if others:
            is_reference[others[0]] = True
            references[column] = design.terms[others[0]].name.removeprefix(f"{column}=")

    names = [term.name for term in design.terms]
    names += [f"the reference {column}={level}" for column, level in design.references.items()]
    refusal = rare_terms_refusal(names, np.append(differing, in_reference), min_cell_size)
    refusal = refusal or rare_outcome_refusal(outcomes, min_cell_size)
    if design.is_crosstab and not refusal:
        refusal = crosstab_refusal(design.columns[0].name, crosstab, min_cell_size)
    if refusal:
        ask.refuse(InputError(refusal))
    return _CheckedTerms(round(incomplete[0]), references, is_reference)


def _notes(design: Design, fitted: newton.Fit, references: dict[str, str]) -> list[str]:
    """Return what a reader of the coefficients must know."""
    notes = list(fitted.notes)
    for column, level in references.items():
        if level != (usual := design.references[column]):
            notes.append(f"No row that is used has {column}={usual}, so the reference is {column}={level}.")
    if design.family.reports_dispersion and (note := newton.overdispersion_note(fitted)):
        notes.append(note)
    return notes


def _row_counts(table: AgreedTable, totals: Totals, incomplete: int, config: Config) -> dict[str, Any]:
    """Return the summary's entries that account for every row that was read."""
    data = table.data
    exact = {"rows": totals.rows, "people": totals.people, "events": totals.events, "incomplete": incomplete}
    counts = {name: round(count) for name, count in exact.items()}
    is_rounded = False
    if config.is_served:
        counts, is_rounded = stored_counts(counts, data.rounding, config.privacy.smallest_cell)
    left_out = {data.encoding.lack_of_label: data.unlabelled, "missing value": counts["incomplete"]}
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


def _model(design: Design, coefficients: np.ndarray, config: Config) -> TrainedModel:
    """Return the built-in linear model with these coefficients. Of two classes, the first has the logit 0."""
    encoding = design.encoding
    weights = np.zeros((sum(column.width for column in design.columns) + 1, encoding.outputs), np.float32)
    weights[[term.feature for term in design.terms], -1] = coefficients
    network = build_network(config, encoding)
    layer = {"kernel": weights[:-1], "bias": weights[-1]}
    return TrainedModel(network, with_values(network.start, {"Dense_0": layer}, config.method.name), encoding, config)


def _curves(table: AgreedTable, model: TrainedModel, coefficients: list[dict[str, Any]]) -> dict[str, Any]:
    """Return what the report draws of the fit itself."""
    curves = fitted_shapes(model)
    kinds = {term.name: term.kind for term in table.design.terms}
    curves["coefficients"] = [row | {"kind": kinds[row["term"]]} for row in coefficients]
    if table.data.life_tables:
        curves["kaplan_meier"] = {"all": kaplan_meier(table.data.life_tables)}
    return curves


def _by_device(validation: Validation) -> list[dict[str, Any]]:
    """Return the rows of `by_device.csv`, which all have the same columns."""
    sites = {site: without(row, *ROW_COUNTS, "values_filled_in") for site, row in validation.sites.items()}
    blank = dict.fromkeys(name for row in sites.values() for name in row)
    return [{"device": site} | blank | row for site, row in sites.items()]


def _written(result: Result, folder: RunFolder, manifest: dict[str, Any]) -> Result:
    """Write the run folder, and return the result that knows it."""
    with locked(folder.path):
        identity.refuse_changes(folder, manifest)
        write_json(folder.manifest, manifest)
        write_atomically(folder.config, to_toml(result.config))
        write_model(folder.model, result.model.variables, result.model._encoding)
        write_csv(folder.coefficients, result.coefficients)
        write_csv(folder.metrics, result.metrics)
        if result.by_device:
            write_csv(folder.by_device, result.by_device)
        write_json(folder.curves, {"format_version": FORMAT_VERSION, **result._curves})
        write_json(folder.summary, result.summary)
        write_run_report(folder)
    return replace(result, _folder=folder.path)


REGRESSION = Analysis(studies.REGRESSION.name, (DERIVATIVES, TERMS, LEVERAGE, SCORE), _run)
