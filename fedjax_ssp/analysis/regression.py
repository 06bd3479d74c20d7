"""`method.name = "newton"`: from an exact fit to a model, its coefficients and its run folder."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import newton
from fedjax_ssp.analysis.design import Design
from fedjax_ssp.analysis.sums import LEVERAGE, TERMS, Add, Totals, crosstab_length
from fedjax_ssp.analysis.validation import Validation
from fedjax_ssp.config import Config, flatten, to_toml
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.data.tables.columns import TOO_RARE
from fedjax_ssp.disclosure.regression import (
    LEVERAGE_REFUSAL,
    crosstab_refusal,
    rare_terms_refusal,
    read_term_counts,
    stored_counts,
)
from fedjax_ssp.disclosure.rehearsal import noted, smallest_cell_at_sites
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs.text import column_names
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.shapes import fitted_shapes
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.run.state import Result
from fedjax_ssp.setup.manifest import is_fixed
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, write_atomically, write_csv, write_json
from fedjax_ssp.storage.saved_model import lone_manifest, write_model

_ACCOUNTING = ("rows_read", "rows_left_out", "values_filled_in")
_log = logging.getLogger(__name__)


class Regression:
    def __init__(self, config: Config, data: FederatedData, names: list[str], digest: str, out: Path | None) -> None:
        self._config, self._data, self._names = config, data, names
        self._at_real_sites: list[str] | None = None
        for name, reason in data.encoding.left_out.items():
            if reason == TOO_RARE:
                raise InputError(
                    f"the column {name} would have no term, since {reason}. If it has categories, list them in "
                    "data.levels. Otherwise put it in data.ignore_columns."
                )
        for name in filter(data.encoding.left_out.get, column_names(config.data.features)):
            raise InputError(f"data.features: {name} would have no term, since {data.encoding.left_out[name]}")
        self.design, self._folder = Design.of(data.encoding, config), out and RunFolder(out)
        keys = {key: value for key, value in flatten(config).items() if is_fixed(key)}
        self._manifest = lone_manifest(data.encoding, names, keys=keys, contents={"data.source": digest})
        if self._folder:
            identity.refuse_changes(self._folder, self._manifest)

    def rehearse(self, findings: list[str]) -> None:
        """Make a fit on local files say where real sites would differ. `findings` are those known so far."""
        self._at_real_sites = findings

    def run(self, add: Add, validate: Callable[[TrainedModel], Validation], more: Mapping[str, Any]) -> Result:
        """Fit, check and write the regression. `more` goes into the summary."""
        config, design, data = self._config, self.design, self._data
        incomplete, references, is_reference = self._checked_terms(add)
        fitted = newton.fit(design, ridge := config.model.ridge or 0.0, add, is_reference)
        is_checked = config.is_served or self._at_real_sites is not None
        if is_checked and add(LEVERAGE, coefficients=fitted.coefficients, inverse=fitted.inverse)[0] > 0.5:
            self._refuse_at_sites(RunError(LEVERAGE_REFUSAL))
        for column in (column for column in references if references[column] != design.references[column]):
            fitted.notes.append(
                f"No row that is used has {column}={design.references[column]}, so the reference is "
                f"{column}={references[column]}."
            )
        for note in fitted.notes:
            _log.warning("%s", note)
        model, totals = self._model(fitted.coefficients), fitted.totals
        scores, sites, curves = validate(model) if data.test_examples else Validation({"examples": 0}, {}, {})
        scores = {name: score for name, score in scores.items() if name not in ("rows_read", "rows_left_out")}
        test_examples = scores.pop("examples")
        unit = 2 * data.encoding.target_deviation**2 if design.family == "linear" else 1  # type: ignore[operator]
        metrics = [{"exchange": at + 1, "train_loss": loss * unit} for at, loss in enumerate(fitted.losses)]
        summary = {
            "method": "newton",
            "family": design.family,
            "stopped_by": "converged",
            "exchanges": len(metrics),
            "train_loss": metrics[-1]["train_loss"],
            "devices": len(self._names),
            **self._rows(totals, incomplete),
            "positive_class": data.encoding.positive_class,
            "standard_errors": "robust" if fitted.is_robust else "model",
            "ridge": ridge,
            "references": references,
            "notes": fitted.notes,
            "test_examples": test_examples,
            **scores,
            **noted(self._at_real_sites or []),
            **more,
            "format_version": FORMAT_VERSION,
        }
        rows = newton.coefficient_rows(design, fitted, ridge)
        kinds = {term.name: term.kind for term in design.terms}
        curves = curves | fitted_shapes(model) | {"coefficients": [row | {"kind": kinds[row["term"]]} for row in rows]}
        curves |= {"kaplan_meier": {"all": kaplan_meier(data.life_tables)}} if data.life_tables else {}
        sites = {site: {name: own[name] for name in own if name not in _ACCOUNTING} for site, own in sites.items()}
        columns = dict.fromkeys(name for own in sites.values() for name in own)
        by_device = [{"device": site} | columns | own for site, own in sites.items()]
        result = Result(model, metrics, summary, config, by_device, rows, curves)
        return self._written(result, self._folder) if self._folder else result

    def _checked_terms(self, add: Add) -> tuple[int, dict[str, str], np.ndarray]:
        """Return the rows that lack a value, each column's reference level, and the terms that stand in for one.

        A term or a reference that rests on a few people stops a served fit, before any derivative is asked for.
        """
        design, smallest_cell = self.design, smallest_cell_at_sites(self._config)
        totals = add(TERMS)
        totals, crosstab = np.split(totals, [len(totals) - crosstab_length(design)])
        counts = read_term_counts(totals[1:], len(design.terms), len(self._names), smallest_cell)
        differing, occurs, in_reference = counts
        references, is_reference = dict(design.references), np.zeros(len(design.terms), bool)
        for column in np.array([*references])[in_reference == 0].tolist():
            others = [place for place, term in enumerate(design.terms) if term.column == column and occurs[place]]
            if column in column_names(self._config.model.reference):
                raise InputError(f"model.reference: no row that is used has {column}={references[column]}")
            if others:
                is_reference[others[0]] = True
                references[column] = design.terms[others[0]].name.removeprefix(f"{column}=")
        names = [term.name for term in design.terms]
        names += [f"the reference {column}={level}" for column, level in design.references.items()]
        refusal = rare_terms_refusal(names, np.append(differing, in_reference), smallest_cell)
        if design.is_crosstab and not refusal:
            refusal = crosstab_refusal((design.encoding.columns or [])[0], crosstab, smallest_cell)
        if refusal:
            self._refuse_at_sites(InputError(refusal))
        return round(totals[0]), references, is_reference

    def _refuse_at_sites(self, refusal: Exception) -> None:
        if self._config.is_served:
            raise refusal
        if self._at_real_sites is not None:
            self._at_real_sites.append(f"The coordinator would refuse. {refusal}")

    def _rows(self, totals: Totals, incomplete: int) -> dict[str, Any]:
        """Account for every row that was read."""
        data = self._data
        exact = {"rows": totals.rows, "people": totals.people, "events": totals.events, "incomplete": incomplete}
        counts = {name: round(count) for name, count in exact.items()}
        is_rounded = False
        if self._config.is_served:
            counts, is_rounded = stored_counts(counts, data.rounding, self._config.privacy.smallest_cell)
        left_out = {data.encoding.lack_of_label: data.unlabelled, "missing value": counts["incomplete"]}
        return {
            "rows_read": counts["rows"] + data.test_examples + sum(left_out.values()),
            "rows_left_out": {reason: count for reason, count in left_out.items() if count},
            "counts_rounded": is_rounded,
            "examples": counts["rows"],
            "incomplete_rows": counts["incomplete"],
            "unlabelled_rows": data.unlabelled,
            "people": counts["people"],
            "events": None if self.design.family == "linear" else counts["events"],
        }

    def _model(self, coefficients: np.ndarray) -> TrainedModel:
        """The built-in linear one. Of two classes, the first has the logit 0."""
        encoding = self._data.encoding
        weights = np.zeros((sum(column.width for column in encoding.table or ()) + 1, encoding.outputs), np.float32)
        weights[[term.feature for term in self.design.terms], -1] = coefficients
        network = build_network(self._config, encoding)
        variables = with_values(network.start, {"Dense_0": {"kernel": weights[:-1], "bias": weights[-1]}}, "newton")
        return TrainedModel(network, variables, encoding, self._config)

    def _written(self, result: Result, folder: RunFolder) -> Result:
        with locked(folder.path):
            identity.refuse_changes(folder, self._manifest)
            write_json(folder.manifest, self._manifest)
            write_atomically(folder.config, to_toml(self._config))
            write_model(folder.model, result.model.variables, self._data.encoding)
            tables = {
                folder.coefficients: result.coefficients,
                folder.metrics: result.metrics,
                folder.by_device: result.by_device,
            }
            for path in filter(tables.get, tables):
                write_csv(path, tables[path])
            write_json(folder.curves, {"format_version": FORMAT_VERSION, **result._curves})
            write_json(folder.summary, result.summary)
            write_run_report(folder)
        return replace(result, _folder=folder.path)
