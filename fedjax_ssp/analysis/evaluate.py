"""`evaluate`: a finished model's scores on new rows, at each site and pooled."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedjax_ssp.analysis import folders
from fedjax_ssp.analysis.ask import Analysis, Ask
from fedjax_ssp.analysis.flows import validation_flow
from fedjax_ssp.analysis.site_scores import CALIBRATION, SCORE
from fedjax_ssp.analysis.validation import validate
from fedjax_ssp.config import Config
from fedjax_ssp.disclosure import studies
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.report.formatting import score_notes
from fedjax_ssp.report.writing import write_page
from fedjax_ssp.storage.flow import write_flow
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, locked, write_csv, write_json, writing

_SITES_IN_REPR = 3
_TABLES = ("decision_curve", "subgroups", "flow")  # each is a CSV file and a figure
_log = logging.getLogger(__name__)


class Evaluation(dict[str, Any]):
    """The scores that `evaluate` returns. It is a plain dict, except that its `repr` leaves out most of many sites."""

    def __repr__(self) -> str:
        sites = self.get("sites", {})
        if len(sites) <= _SITES_IN_REPR:
            return super().__repr__()
        shortened = dict(self, sites=dict(list(sites.items())[:1]))
        if "at_real_sites" in self:
            shortened["at_real_sites"] = self["at_real_sites"][:_SITES_IN_REPR]
        return f"<{shortened} and {len(sites) - 1:,} more sites>"


def _run(ask: Ask[TrainedModel], config: Config) -> Evaluation:
    """Ask each site for the model's scores, and pool them."""
    validation = validate(ask, ask.subject, config)
    _refuse_overwriting(ask.out, validation.tables)
    scores = Evaluation(validation.scores)
    if validation.sites:
        scores["sites"] = validation.sites
    scores.update(ask.about_sites())
    encoding, curves = ask.subject._encoding, validation.curves
    if encoding.tabular.columns or encoding.text.column:
        curves["flow"] = validation_flow(scores, config)
    return conclude(scores, ask.subject, curves, ask.out, validation.tables)


def _refuse_overwriting(out: Path | None, tables: Mapping[str, Any]) -> None:
    """Refuse to replace a file of the user's. Those of an earlier evaluation are replaced."""
    if out and not (out / folders.VALIDATION).exists():
        for name in tables:
            if (out / f"{name}.csv").exists():
                raise InputError(f"{out}: holds {name}.csv already; choose another --out")


def conclude(
    scores: Evaluation, model: TrainedModel, curves: dict[str, Any], out: Path | None, tables: Mapping[str, Any] = {}
) -> Evaluation:
    """Say what a reader must know about the scores, and write them to `out` with their page."""
    from fedjax_ssp.report.statistics_pages import validation_page  # Matplotlib is slow to import

    if not model.is_finished:
        scores["unfinished_run"] = True
    for note in score_notes(scores):
        _log.warning("%s", note)
    if out:
        with locked(out):
            _remove_earlier_tables(out)
            for name, rows in tables.items():
                write_csv(out / f"{name}.csv", rows)
            write_flow(out, curves.get("flow"))
            write_json(RunFolder(out).curves, {"format_version": FORMAT_VERSION, **curves})
            write_json(out / folders.VALIDATION, {"format_version": FORMAT_VERSION, **scores})
            write_page(out, validation_page(scores, curves))
    return scores


def _remove_earlier_tables(out: Path) -> None:
    """Remove what an earlier evaluation wrote, and this one may not replace."""
    if (out / folders.VALIDATION).exists():
        with writing(out):
            for name in _TABLES:
                (out / f"{name}.csv").unlink(missing_ok=True)
                (out / "figures" / f"{name}.svg").unlink(missing_ok=True)


EVALUATE = Analysis(studies.EVALUATE.name, (SCORE, CALIBRATION), _run)
