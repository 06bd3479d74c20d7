"""The page of `describe`."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import folders
from fedjax_ssp.analysis.description import Descriptions
from fedjax_ssp.analysis.paper_table import PaperTable, lines_of, size_of
from fedjax_ssp.analysis.table_one import ALL, Cells, Entry
from fedjax_ssp.data.checks.differences import Difference
from fedjax_ssp.disclosure.description import Description
from fedjax_ssp.errors import as_input_error
from fedjax_ssp.inputs.text import from_spreadsheet_text
from fedjax_ssp.report import statistics_figures as figures
from fedjax_ssp.report.flow_section import flow_sections
from fedjax_ssp.report.page import Page, PageSection
from fedjax_ssp.report.survival_figure import curves_by_group
from fedjax_ssp.report.survival_section import APPROXIMATE_CURVES
from fedjax_ssp.storage.flow import read_flow
from fedjax_ssp.storage.folder import read_json

_MAX_SITES = 20
_MAX_COLUMNS = 45
_MAX_LINES = 33  # of one column in the table by site
_MAX_FINDINGS = 200
_QUANTILES = (0.1, 0.25, 0.75, 0.9)
_OF_A_POINT = ("time", "survival", "at_risk", "ci_low", "ci_high")

# By group and site. The group of all the rows is the empty text.
Curves = dict[str, dict[str, dict[str, list[float]]]]


def description_sections(folder: Path) -> list[PageSection]:
    """Return what a paper takes from a folder of `describe`: Table 1, the flow chart, and the survival curves."""
    summary = read_json(folder / folders.DESCRIPTION)
    with as_input_error(f"{folder}: its description is damaged"):
        table = PaperTable(**summary["paper_table"])
        return [
            PageSection("Table 1", table=(table.header, table.rows)),
            PageSection(note=" ".join(table.notes)),
            *_note_sections(summary),
            *flow_sections(read_flow(folder)),
            *_survival_sections(summary, _read_curves(folder)),
        ]


def _note_sections(summary: dict[str, Any]) -> list[PageSection]:
    found = summary["differences"][:_MAX_FINDINGS]
    differences = [f"{finding['site']}: {finding['column']} {finding['how']}." for finding in found]
    notes = {
        "Where the sites differ": differences or ["Nothing stands out."] * (len(summary["sites"]) > 1),
        "Columns that are left out": summary.get("columns_left_out"),
        "At real sites": summary.get("at_real_sites"),
    }
    return [PageSection(title, text="\n".join(lines)) for title, lines in notes.items() if lines]


def description_page(
    folder: Path, sites: Descriptions, findings: Sequence[Difference], entries: Sequence[Entry], config: str
) -> Page:
    """Return the page: the paper's sections, and then how the sites compare."""
    shown = dict(list(sites.items())[:_MAX_SITES])
    flagged = {(finding.site, finding.column) for finding in findings}
    flagged_columns = {finding.column for finding in findings}
    drawn = sorted(entries, key=lambda entry: entry.column not in flagged_columns)[:_MAX_COLUMNS]
    sections = description_sections(folder)
    if len(sites) > 1:
        sections.append(PageSection("Table 1 by site", table=_table_by_site(shown, entries), folded=True))
    note = (
        "A numeric column shows its mean, its middle half and its middle 80%, from coarse histograms. "
        "Levels beyond the six commonest are grey. A site that differs is red."
    )
    panels = [_panel(entry, shown, flagged) for entry in drawn]
    sections.append(PageSection("Each column", note, figure=("columns", figures.columns(panels))))
    if incomplete := [entry for entry in drawn if _share_missing(entry.cells[ALL]) > 0]:
        shares = [[_share_missing(entry.cells[site]) for entry in incomplete] for site in shown]
        figure = figures.missing(list(shown), [entry.label for entry in incomplete], shares)
        sections.append(PageSection("Missing values", figure=("missing", figure)))
    curves = {site: curve for site, curve in _read_curves(folder).get("", {}).items() if site in (*shown, ALL)}
    if len(curves) > 1:
        figure = figures.kaplan_meier(curves)
        sections.append(
            PageSection("Survival by site", "A small site has no curve.", figure=("sites_survival", figure))
        )
    return Page("Description", [*sections, PageSection("Configuration", text=config, folded=True)])


def _read_curves(folder: Path) -> Curves:
    curves: Curves = {}
    if not (folder / folders.CURVES).exists():
        return curves
    with (folder / folders.CURVES).open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            group, site = from_spreadsheet_text(row["group"]), from_spreadsheet_text(row["site"])
            curve = curves.setdefault(group, {}).setdefault(site, {})
            for name in _OF_A_POINT:
                curve.setdefault(name, []).append(float(row[name]))
    return curves


def _survival_sections(summary: dict[str, Any], curves: Curves) -> list[PageSection]:
    """Return the pooled curve of each group or, with none, that of all the rows."""
    pooled = {group: by_site[ALL] for group, by_site in curves.items() if ALL in by_site}
    everyone = pooled.pop("", None)
    notes = summary["survival_notes"]
    if not (pooled or everyone):
        return [PageSection("Survival", " ".join(notes))] if notes else []
    notes = [*notes, "Kaplan\N{EN DASH}Meier estimates, with 95% intervals for up to four groups."]
    if summary["smallest_cell"] > 1:
        notes.append(APPROXIMATE_CURVES)
    title = summary["by"] if pooled else ""
    figure = curves_by_group(pooled or {"Overall": everyone or {}}, title, summary["time_column"] or "Time")
    return [PageSection("Survival", " ".join(notes), figure=("kaplan_meier", figure))]


def _table_by_site(shown: Descriptions, entries: Sequence[Entry]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of Table 1 with a column for each site."""
    rows = [["Rows", "", *(size_of({site: answer}) if answer else "too few" for site, answer in shown.items())]]
    for entry in entries:
        lines = lines_of(entry, [entry.cells[site] for site in shown])[:_MAX_LINES]
        rows += [["" if number else entry.label, *line] for number, line in enumerate(lines)]
    return ["", "", *shown], rows


def _share_missing(cells: Cells | None) -> float:
    return cells.missing / (cells.missing + cells.given) if cells and cells.missing + cells.given else np.nan


def _panel(entry: Entry, sites: Descriptions, flagged: set[tuple[str, str]]) -> figures.Panel:
    """Return the plot of one column: the shares of its levels at each site, or else its mean and quantiles."""
    is_flagged = [(site, entry.column) in flagged for site in sites]
    by_site = [entry.cells[site] or Cells(0, 0, {}) for site in sites]
    if not entry.levels:
        spreads = [
            [np.nan if cells.mean is None else cells.mean, *_quantiles(description, entry.column)]
            for description, cells in zip(sites.values(), by_site, strict=True)
        ]
        return figures.Panel(entry.label, list(sites), is_flagged, None, spreads)
    totals = (entry.cells[ALL] or by_site[0]).levels
    commonest = sorted(entry.levels, key=lambda level: -totals[level])[: figures.MAX_LEVELS]
    shares = {
        label: [cells.levels.get(level, 0) / max(sum(cells.levels.values()), 1) for cells in by_site]
        for level, label in entry.levels.items()
        if level in commonest
    }
    has_values = [[1.0 if cells.given else 0.0] for cells in by_site]
    return figures.Panel(entry.label, list(sites), is_flagged, shares, has_values)


def _quantiles(description: Description | None, column: str) -> list[float]:
    """Return a column's `_QUANTILES` at one site, interpolated from its histogram."""
    histogram = description and (description.table.histograms or {}).get(column)
    edges, counts = histogram or ([], [])
    if not edges:
        return [np.nan] * len(_QUANTILES)
    return np.interp(_QUANTILES, np.cumsum(counts)[:-1] / max(sum(counts), 1), edges).tolist()
