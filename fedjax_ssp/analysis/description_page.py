"""The page of `describe`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_ssp.analysis.description import Descriptions
from fedjax_ssp.analysis.table_one import ALL, Cells, Entry
from fedjax_ssp.data.checks.differences import Difference
from fedjax_ssp.disclosure.tables import Description
from fedjax_ssp.report import statistics_figures as figures
from fedjax_ssp.report.formatting import number
from fedjax_ssp.report.page import Page, PageSection
from fedjax_ssp.report.survival_section import survival_section

_MAX_SITES = 20
_MAX_COLUMNS = 45
_MAX_LEVELS = 30
_MAX_FINDINGS = 200
_QUANTILES = (0.1, 0.25, 0.75, 0.9)
_ABOUT = "\N{ALMOST EQUAL TO} "


def description_page(
    sites: Descriptions,
    findings: Sequence[Difference],
    entries: Sequence[Entry],
    curves: Mapping[str, Any],
    min_cell_size: int,
    config: str,
) -> Page:
    """Return the page: where the sites differ, Table 1, and plots of the columns, missing values and survival."""
    shown = dict(list(sites.items())[:_MAX_SITES])
    flagged = {(finding.site, finding.column) for finding in findings}
    flagged_columns = {finding.column for finding in findings}
    drawn = sorted(entries, key=lambda entry: entry.column not in flagged_columns)[:_MAX_COLUMNS]
    differences = [f"{finding.site}: {finding.column} {finding.how}." for finding in findings[:_MAX_FINDINGS]]
    about = (
        "Means have their standard deviation (SD), and counts their share of the known values. "
        f"A figure marked {_ABOUT}is approximate. A site with a count of 1 to {min_cell_size - 1} people rounds all "
        f"its counts to a multiple of {min_cell_size}, and a site with one extreme value caps it. Means are always "
        "rounded. table1.csv has every site and level."
    )
    sections = [
        PageSection("Where the sites differ", text="\n".join(differences) or "Nothing stands out."),
        PageSection("Table 1", about, table=_table(list(shown), sites, entries)),
        PageSection(
            "Each column",
            "A numeric column shows its mean, its middle half and its middle 80%, from coarse histograms. "
            "Levels beyond the six commonest are grey. A site that differs is red.",
            figure=("columns", figures.columns([_panel(entry, shown, flagged) for entry in drawn])),
        ),
    ]
    if incomplete := [entry for entry in drawn if _share_missing(entry.cells[ALL]) > 0]:
        shares = [[_share_missing(entry.cells[site]) for entry in incomplete] for site in shown]
        figure = figures.missing(list(shown), [entry.column for entry in incomplete], shares)
        sections.append(PageSection("Missing values", figure=("missing", figure)))
    if curves:
        sections.append(survival_section({site: curves[site] for site in (*shown, ALL) if site in curves}))
    tables = [description.table for description in sites.values() if description]
    if left_out := dict.fromkeys(f"{column}: {why}" for table in tables for column, why in table.left_out.items()):
        sections.append(PageSection("Columns that are left out", text="\n".join(left_out)))
    return Page("Description", [*sections, PageSection("Configuration", text=config, folded=True)])


def _table(shown: list[str], sites: Descriptions, entries: Sequence[Entry]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of Table 1, with a column for all the sites and one for each that is `shown`."""
    names = [ALL, *(site for site in shown if site != ALL)]
    described = {site: description for site, description in sites.items() if description}
    sizes = {site: _marked(f"{answer.table.rows:,}", answer.is_rounded) for site, answer in described.items()}
    is_exact = len(described) == len(sites) and not any(answer.is_rounded for answer in described.values())
    sizes[ALL] = _marked(f"{sum(answer.table.rows for answer in described.values()):,}", not is_exact)
    rows = [["Rows", "", *(sizes.get(site, "too few") for site in names)]]
    for entry in entries:
        by_site = [entry.cells[site] for site in names]
        lines = []
        if not entry.levels:
            lines.append(["mean (SD)", *map(_mean, by_site)])
        for level in entry.levels[:_MAX_LEVELS]:
            lines.append([level, *(_level(cells, level) for cells in by_site)])
        if _share_missing(entry.cells[ALL]) > 0:
            lines.append(["missing", *map(_missing, by_site)])
        rows += [["" if number else entry.column, *line] for number, line in enumerate(lines)]
    return ["", "", *names], rows


def _missing(cells: Cells | None) -> str:
    return _marked(f"{cells.missing:,}", cells.is_rounded) if cells else "-"


def _marked(text: str, is_approximate: bool) -> str:
    return _ABOUT + text if is_approximate else text


def _level(cells: Cells | None, level: str) -> str:
    if cells is None:
        return "-"
    known = sum(cells.levels.values())
    share = f" ({cells.levels[level] / known:.0%})" if known else ""
    return _marked(f"{cells.levels[level]:,}{share}", cells.is_rounded)


def _mean(cells: Cells | None) -> str:
    if cells is None or cells.mean is None:
        return "-"
    return _marked(f"{number(cells.mean)} ({number(cells.sd)})", cells.is_approximate)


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
        return figures.Panel(entry.column, list(sites), is_flagged, None, spreads)
    totals = (entry.cells[ALL] or by_site[0]).levels
    commonest = sorted(entry.levels, key=lambda level: -totals[level])[: figures.MAX_LEVELS]
    shares = {
        level: [cells.levels.get(level, 0) / max(sum(cells.levels.values()), 1) for cells in by_site]
        for level in entry.levels
        if level in commonest
    }
    has_values = [[1.0 if cells.given else 0.0] for cells in by_site]
    return figures.Panel(entry.column, list(sites), is_flagged, shares, has_values)


def _quantiles(description: Description | None, column: str) -> list[float]:
    """Return a column's `_QUANTILES` at one site, interpolated from its histogram."""
    histogram = description and (description.table.histograms or {}).get(column)
    edges, counts = histogram or ([], [])
    if not edges:
        return [np.nan] * len(_QUANTILES)
    return np.interp(_QUANTILES, np.cumsum(counts)[:-1] / max(sum(counts), 1), edges).tolist()
