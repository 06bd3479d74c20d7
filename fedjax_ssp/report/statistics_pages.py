"""The page of a validation, and the sections that a run's page shares with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.report import figures, formatting, statistics_figures, statistics_text, validation_sections
from fedjax_ssp.report.flow_section import flow_sections
from fedjax_ssp.report.page import Page, PageSection
from fedjax_ssp.report.survival_section import survival_section
from fedjax_ssp.storage.folder import RunFolder, read_json


def curve_sections(curves: Mapping[str, Any]) -> list[PageSection]:
    """Return a section for each curve that `curves.json` holds."""
    sections = []
    if "roc" in curves:
        sections.append(PageSection("ROC curve", figure=("roc", figures.roc(**curves["roc"]))))
    if "calibration" in curves:
        note = "Groups of about equal size, by predicted risk. The risks of a calibrated model lie on the diagonal."
        sections.append(
            PageSection(
                "Calibration", note, figure=("calibration", statistics_figures.calibration(**curves["calibration"]))
            )
        )
    scores = curves.get("scores", {})
    if scores:
        sections += validation_sections.site_sections(scores, curves["site_scores"])
    if "decision_curve" in curves:
        sections.append(validation_sections.decision_section(curves["decision_curve"], scores.get("threshold")))
    sections += validation_sections.subgroup_sections(scores)
    if "leave_site_out" in curves:
        sections += validation_sections.leave_site_out_sections(curves["leave_site_out"])
    if "confusion" in curves:
        sections.append(PageSection("Confusion matrix", figure=("confusion", figures.confusion(**curves["confusion"]))))
    if "shapes" in curves:
        note = "Against the column's mean, with the other columns at their means and reference levels. "
        note += "Beyond its ends, a scorecard's shape is flat, and a formula's spline goes on in a straight line."
        if any(len(series) > 2 for series in curves["shapes"]["columns"].values()):
            note += " The band is the 95% interval at each point."
        sections.append(
            PageSection("Fitted shapes", note, figure=("shapes", statistics_figures.shapes(**curves["shapes"])))
        )
    if "kaplan_meier" in curves:
        sections.append(survival_section(curves["kaplan_meier"]))
    return sections


def validation_page(scores: Mapping[str, Any], curves: Mapping[str, Any]) -> Page:
    """Return the page of `evaluate`: the scores of all the sites and of each, and the curves."""
    sites = scores.get("sites", {})
    names = [name for name in (*statistics_text.SCORE_NAMES, "perplexity") if name in scores]
    table = validation_sections.score_table("Site", ["all", *sites], [scores, *sites.values()], names)
    note = " ".join([*formatting.score_notes(scores), *scores.get("at_real_sites", ())])
    if trained := scores.get("sites_that_trained"):
        note += f" The model was trained at {', '.join(trained)}. Scores on its training rows are too optimistic."
    if scores.get("unfinished_run"):
        note += " The model is from the checkpoint of an unfinished run."
    sections = [PageSection("Scores", note, table), *flow_sections(curves.get("flow")), *curve_sections(curves)]
    return Page("Validation", sections)


def read_validation_page(folder: Path) -> Page:
    """Return the page of `evaluate`, from the files in its folder."""
    scores, curves = read_json(folder / "validation.json"), RunFolder(folder).curves
    with as_input_error(f"{folder}: its scores are damaged"):
        return validation_page(scores, read_json(curves) if curves.exists() else {})
