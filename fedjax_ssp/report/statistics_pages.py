"""The page of a validation, and the sections that a run's page shares with it."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.report import figures, formatting, statistics_figures, statistics_text
from fedjax_ssp.report.page import Page, PageSection
from fedjax_ssp.report.survival_section import survival_section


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
    if "confusion" in curves:
        sections.append(PageSection("Confusion matrix", figure=("confusion", figures.confusion(**curves["confusion"]))))
    if "shapes" in curves:
        note = "Against the column's mean, with the other columns at their means and first categories. "
        note += "Beyond its ends, a shape is flat."
        sections.append(
            PageSection("Fitted shapes", note, figure=("shapes", statistics_figures.shapes(**curves["shapes"])))
        )
    if "kaplan_meier" in curves:
        sections.append(survival_section(curves["kaplan_meier"]))
    return sections


def validation_page(scores: Mapping[str, Any], curves: Mapping[str, Any]) -> Page:
    """Return the page of `evaluate`: the scores of all the sites and of each, and the curves."""
    by_site = {"all": scores, **scores.get("sites", {})}
    names = [name for name in (*statistics_text.SCORE_NAMES, "perplexity") if name in scores]
    rows = [
        [site, formatting.number(row["examples"]), *(formatting.score_text(row, name) for name in names)]
        for site, row in by_site.items()
    ]
    note = " ".join([*formatting.score_notes(scores), *scores.get("at_real_sites", ())])
    if trained := scores.get("sites_that_trained"):
        note += f" The model was trained at {', '.join(trained)}. Scores on its training rows are too optimistic."
    if scores.get("unfinished_run"):
        note += " The model is from the checkpoint of an unfinished run."
    return Page(
        "Validation",
        [
            PageSection("Scores", note, (["Site", "Examples", *map(formatting.score_title, names)], rows)),
            *curve_sections(curves),
        ],
    )
