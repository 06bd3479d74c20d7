"""`method.name = "newton"`: from an exact fit to a model, its coefficients and its run folder."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import newton
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.likelihoods import Point, Totals
from fedjax_ssp.analysis.validation import Validation
from fedjax_ssp.config import Config, flatten, to_toml
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.shapes import fitted_shapes
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.run import Result
from fedjax_ssp.setup.manifest import is_fixed
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, write_atomically, write_csv, write_json
from fedjax_ssp.storage.saved_model import lone_manifest, write_model
from fedjax_ssp.text import column_names

ROWS_A_TERM = 3
_log = logging.getLogger(__name__)


def is_too_small(sample: Sample) -> bool:
    """For a site to tell its derivatives, which would come close to spelling out its rows."""
    return len(sample.y) < ROWS_A_TERM * sample.x.shape[1]


class Regression:
    def __init__(self, config: Config, data: FederatedData, names: list[str], digest: str, out: Path | None) -> None:
        self._config, self._data, self._names = config, data, names
        for name in filter(data.encoding.left_out.get, column_names(config.data.features)):
            raise InputError(f"data.features: {name} would have no term, since {data.encoding.left_out[name]}")
        self.design, self._folder = Design.of(data.encoding, config), out and RunFolder(out)
        keys = {key: value for key, value in flatten(config).items() if is_fixed(key)}
        self._manifest = lone_manifest(data.encoding, names, keys=keys, contents={"data.source": digest})
        if self._folder:
            identity.refuse_changes(self._folder, self._manifest)

    def run(
        self,
        derivatives: Callable[[Point], Totals],
        validate: Callable[[TrainedModel], Validation],
        more: Mapping[str, Any],
    ) -> Result:
        """`more` goes into the summary."""
        config, design, data = self._config, self.design, self._data
        fitted = newton.fit(design, ridge := config.model.ridge or 0.0, derivatives)
        for note in fitted.notes:
            _log.warning("%s", note)
        model, totals = self._model(fitted.coefficients), fitted.totals
        scores, sites, curves = validate(model) if data.test_examples else Validation({"examples": 0}, {}, {})
        scores = dict(scores)
        unit = 2 * data.encoding.target_deviation**2 if design.family == "linear" else 1  # type: ignore[operator]
        metrics = [{"exchange": at + 1, "train_loss": loss * unit} for at, loss in enumerate(fitted.losses)]
        summary = {
            "method": "newton",
            "family": design.family,
            "stopped_by": "converged",
            "exchanges": len(metrics),
            "train_loss": metrics[-1]["train_loss"],
            "devices": len(self._names),
            "examples": round(totals.rows),
            "incomplete_rows": int(data.sizes.sum()) - round(totals.rows),
            "unlabelled_rows": data.unlabelled,
            "people": round(totals.people),
            "events": None if design.family == "linear" else round(totals.events),
            "positive_class": data.encoding.positive_class,
            "standard_errors": "robust" if fitted.is_robust else "model",
            "ridge": ridge,
            "references": design.references,
            "notes": fitted.notes,
            "test_examples": scores.pop("examples"),
            **scores,
            **more,
            "format_version": FORMAT_VERSION,
        }
        rows = newton.coefficient_rows(design, fitted, ridge)
        kinds = {term.name: term.kind for term in design.terms}
        curves = curves | fitted_shapes(model) | {"coefficients": [row | {"kind": kinds[row["term"]]} for row in rows]}
        curves |= {"kaplan_meier": {"all": kaplan_meier(data.life_tables)}} if data.life_tables else {}
        columns = dict.fromkeys(name for own in sites.values() for name in own)
        by_device = [{"device": site} | columns | own for site, own in sites.items()]
        result = Result(model, metrics, summary, config, by_device, rows, curves)
        return self._written(result, self._folder) if self._folder else result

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
