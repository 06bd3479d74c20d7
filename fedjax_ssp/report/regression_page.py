"""The sections of a regression's page."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.errors import as_input_error
from fedjax_ssp.models.families import FAMILIES
from fedjax_ssp.report import effect_figures, statistics_figures, statistics_text
from fedjax_ssp.report.figures import Rows
from fedjax_ssp.report.page import PageSection
from fedjax_ssp.report.statistics_pages import curve_sections
from fedjax_ssp.storage.folder import RunFolder, read_json

_MAX_DRAWN_TERMS, _MAX_UNFOLDED_TERMS = 80, 40
_MAX_SITE_FORESTS = 12
# What the first words of a test's name mean.
_TEST_NOTES = {
    "joint": "A joint test asks whether all of a term's coefficients are 0.",
    "non-linearity": "A test of non-linearity asks whether a straight line would do in place of a spline.",
    "proportional hazards": "A small p for proportional hazards means that an effect grows or fades with time.",
    "heterogeneity": "The test of heterogeneity is Cochran's Q, which asks whether the sites differ beyond chance.",
}


def sections_of_folder(folder: RunFolder) -> list[PageSection]:
    """Return the sections of the regression in a run folder."""
    summary, curves = read_json(folder.summary), read_json(folder.curves)
    with as_input_error(f"{folder.path}: its logs are damaged"):
        return regression_sections(summary, curves)


def regression_sections(summary: Mapping[str, Any], curves: Mapping[str, Any]) -> list[PageSection]:
    """Return a regression's summary, notes, forest plot, tables and curves."""
    rows, tables, family = curves["coefficients"], curves.get("tables", {}), summary["family"]
    sections = [PageSection("Summary", table=([], statistics_text.regression_rows(summary)))]
    if formulas := statistics_text.formula_rows(summary):
        sections.append(PageSection("Model", text="\n".join(map(": ".join, formulas))))
    if notes := [*summary["notes"], *curves.get("column_notes", ())]:
        sections.append(PageSection("To note", text="\n".join(notes)))
    if findings := summary.get("at_real_sites"):
        sections.append(PageSection("At real sites", text="\n".join(findings)))
    table = statistics_text.coefficient_table(rows, family)
    return [
        *sections,
        *_forest(rows, summary),
        PageSection("All terms", table=table, folded=len(rows) > _MAX_UNFOLDED_TERMS),
        *_tests(tables.get("tests")),
        *_weighting(tables),
        *_site_estimates(tables.get("site_estimates", ()), family),
        *_baseline(tables.get("baseline_hazard")),
        *curve_sections(curves),
    ]


def _forest(rows: Rows, summary: Mapping[str, Any]) -> list[PageSection]:
    """Return the forest plot. One piece of a spline means nothing by itself, so splines are not in it."""
    drawn = [row for row in rows if row["kind"] not in ("intercept", "ramp", "spline")]
    if not drawn:
        return []
    ratio = FAMILIES[summary["family"]].ratio
    note = "A numeric column's effect is for one unit of that column."
    if references := "; ".join(f"{column}={level}" for column, level in summary["references"].items()):
        note += f" Levels are compared with {references}."
    if any(row["kind"] == "product" for row in drawn):
        note += " Where a column is in an interaction, its own effect is at 0 or the reference level of the other."
    if len(drawn) > _MAX_DRAWN_TERMS:
        note += f" These are the first {_MAX_DRAWN_TERMS} terms."
    forest = statistics_figures.forest(drawn[:_MAX_DRAWN_TERMS], ratio)
    return [PageSection(f"{ratio or 'Coefficient'}s", note, figure=("forest", forest))]


def _tests(rows: Rows | None) -> list[PageSection]:
    if not rows:
        return []
    kinds = {row["test"].partition(":")[0] for row in rows}
    note = " ".join(text for kind, text in _TEST_NOTES.items() if kind in kinds)
    return [PageSection("Tests", note, statistics_text.table_of_tests(rows), folded=len(rows) > _MAX_UNFOLDED_TERMS)]


def _weighting(tables: Mapping[str, Rows]) -> list[PageSection]:
    sections = []
    if balance := tables.get("balance"):
        worst_first = sorted(balance, key=lambda row: -max(abs(row["smd_before"]), abs(row["smd_after"])))
        note = (
            "The difference between the treated and the untreated, in standard deviations before weighting. "
            f"Up to {statistics_text.BALANCED}, at the dotted line, is usually taken for balance."
        )
        if len(balance) > _MAX_DRAWN_TERMS:
            note += f" These are the {_MAX_DRAWN_TERMS} terms that differ most."
        plot = effect_figures.love_plot(worst_first[:_MAX_DRAWN_TERMS])
        sections.append(PageSection("Balance", note, figure=("balance", plot)))
        sections.append(PageSection("Balance, as a table", table=statistics_text.balance_table(balance), folded=True))
    if coefficients := tables.get("propensity"):
        table = statistics_text.coefficient_table(coefficients, "logistic")
        sections.append(PageSection("The model of the treatment", table=table, folded=True))
    return sections


def _site_estimates(rows: Rows, family: str) -> list[PageSection]:
    sections = []
    for number, (term, of_term) in enumerate(statistics_text.by_term(rows).items(), 1):
        note = "Each site's estimate is from the same model, fitted to its rows alone."
        if of_term[-1]["q"] is not None:
            note += f" The mean is DerSimonian and Laird's. {statistics_text.heterogeneity(of_term)}"
        section = PageSection(f"{term}, by site", note)
        if number <= _MAX_SITE_FORESTS and len(of_term) <= _MAX_DRAWN_TERMS:
            forest = effect_figures.site_forest(of_term, FAMILIES[family].ratio)
            sections.append(section._replace(figure=(f"sites_{number}", forest)))
        else:
            sections.append(section._replace(table=statistics_text.site_table(of_term, family), folded=True))
    return sections


def _baseline(rows: Rows | None) -> list[PageSection]:
    if not rows:
        return []
    note = (
        "The risk of the event for a person whose log hazard, as predict gives it, is 0. For a log hazard h, the risk "
        "is 1 - (1 - this risk) ^ exp(h). The baseline hazards are Breslow's."
    )
    return [PageSection("Absolute risk", note, statistics_text.baseline_table(rows))]
