"""The sections of a regression's page."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.models.families import FAMILIES
from fedjax_ssp.report import statistics_figures, statistics_text
from fedjax_ssp.report.page import PageSection
from fedjax_ssp.report.statistics_pages import curve_sections

_MAX_DRAWN_TERMS, _MAX_UNFOLDED_TERMS = 80, 40


def regression_sections(summary: Mapping[str, Any], curves: Mapping[str, Any]) -> list[PageSection]:
    """Return a regression's summary, notes, forest plot, table of terms and curves."""
    rows = curves["coefficients"]
    ratio = FAMILIES[summary["family"]].ratio
    sections = [PageSection(table=([], statistics_text.regression_rows(summary)))]
    if summary["notes"]:
        sections.append(PageSection("To note", text="\n".join(summary["notes"])))
    if findings := summary.get("at_real_sites"):
        sections.append(PageSection("At real sites", text="\n".join(findings)))
    if drawn := [row for row in rows if row["kind"] not in ("intercept", "ramp")]:
        note = "A numeric column's effect is for one unit of that column."
        if references := "; ".join(f"{column}={level}" for column, level in summary["references"].items()):
            note += f" Levels are compared with {references}."
        if len(drawn) > _MAX_DRAWN_TERMS:
            note += f" These are the first {_MAX_DRAWN_TERMS} terms."
        forest = statistics_figures.forest(drawn[:_MAX_DRAWN_TERMS], ratio)
        sections.append(PageSection(f"{ratio or 'Coefficient'}s", note, figure=("forest", forest)))
    table = statistics_text.coefficient_table(rows, summary["family"])
    return [
        *sections,
        PageSection("All terms", table=table, folded=len(rows) > _MAX_UNFOLDED_TERMS),
        *curve_sections(curves),
    ]
