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
from fedjax_ssp.report.page import Page, Section
from fedjax_ssp.report.statistics_pages import survival_section

_MAX_SITES, _MAX_COLUMNS, _MAX_LEVELS, _MAX_FINDINGS = 20, 45, 30, 200
_ABOUT = "\N{ALMOST EQUAL TO} "


def description_page(
    sites: Descriptions,
    findings: Sequence[Difference],
    entries: Sequence[Entry],
    curves: Mapping[str, Any],
    smallest_cell: int,
    config: str,
) -> Page:
    """Return the page: where the sites differ, Table 1, and plots of the columns, missing values and survival."""
    shown = dict(list(sites.items())[:_MAX_SITES])
    flagged = {(one.site, one.column) for one in findings}
    drawn = sorted(entries, key=lambda entry: entry.column not in {one.column for one in findings})[:_MAX_COLUMNS]
    about = (
        "Means have their standard deviation (SD), and counts their share of the known values. "
        f"A figure marked {_ABOUT}is approximate. A site with a count of 1 to {smallest_cell - 1} people rounds all "
        f"its counts to a multiple of {smallest_cell}, and a site with one extreme value caps it. Means are always "
        "rounded. table1.csv has every site and level."
    )
    sections = [
        Section(
            "Where the sites differ",
            text="\n".join(f"{one.site}: {one.column} {one.how}." for one in findings[:_MAX_FINDINGS])
            or "Nothing stands out.",
        ),
        Section("Table 1", about, table=_table(shown, sites, entries)),
        Section(
            "Each column",
            "Quantities have their mean, their middle half and their middle 80%, from coarse histograms. "
            "Beyond the six commonest, levels are grey. A site that differs is red.",
            figure=("columns", figures.columns([_panel(entry, shown, flagged) for entry in drawn])),
        ),
    ]
    if gaps := [entry for entry in drawn if _share_missing(entry.cells[ALL]) > 0]:
        shares = [[_share_missing(entry.cells[site]) for entry in gaps] for site in shown]
        sections.append(
            Section(
                "Missing values",
                figure=("missing", figures.missing(list(shown), [entry.column for entry in gaps], shares)),
            )
        )
    if curves:
        sections.append(survival_section({site: curves[site] for site in (*shown, ALL) if site in curves}))
    if held := {f"{name}: {why}": None for one in sites.values() if one for name, why in one.table.left_out.items()}:
        sections.append(Section("Columns that are held back", text="\n".join(held)))
    return Page("Description", [*sections, Section("Configuration", text=config, folded=True)])


def _table(
    shown: Mapping[str, Any], sites: Mapping[str, Description | None], entries: Sequence[Entry]
) -> tuple[list[str], list[list[str]]]:
    names = [ALL, *(site for site in shown if site != ALL)]
    described = [description for description in sites.values() if description]
    sizes = {site: _marked(f"{one.table.rows:,}", one.is_rounded) if one else "too few" for site, one in sites.items()}
    is_exact = len(described) == len(sites) and not any(description.is_rounded for description in described)
    sizes[ALL] = _marked(f"{sum(description.table.rows for description in described):,}", not is_exact)
    rows = [["Rows", "", *(sizes[site] for site in names)]]
    for entry in entries:
        cells, own = [entry.cells[site] for site in names], []
        if not entry.levels:
            own.append(["mean (SD)", *map(_mean, cells)])
        for level in entry.levels[:_MAX_LEVELS]:
            own.append([level, *(_level(one, level) for one in cells)])
        if _share_missing(entry.cells[ALL]) > 0:
            own.append(["missing", *(_marked(f"{one.missing:,}", one.is_rounded) if one else "-" for one in cells)])
        rows += [["" if at else entry.column, *row] for at, row in enumerate(own)]
    return ["", "", *names], rows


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


def _panel(entry: Entry, sites: Mapping[str, Description | None], flagged: set[tuple[str, str]]) -> figures.Panel:
    marked = [(site, entry.column) in flagged for site in sites]
    cells = [entry.cells[site] or Cells(0, 0, {}) for site in sites]
    if entry.levels:
        totals = (entry.cells[ALL] or cells[0]).levels
        commonest = sorted(entry.levels, key=lambda level: -totals[level])[: figures.MAX_LEVELS]
        shares = {
            level: [one.levels.get(level, 0) / max(sum(one.levels.values()), 1) for one in cells]
            for level in entry.levels
            if level in commonest
        }
        return figures.Panel(entry.column, list(sites), marked, shares, [[1.0 * bool(one.given)] for one in cells])

    def spread(told: Description | None, own: Cells) -> list[float]:
        edges, counts = (told and (told.table.histograms or {}).get(entry.column)) or ([], [])
        quantiles = (
            np.interp([0.1, 0.25, 0.75, 0.9], np.cumsum(counts)[:-1] / max(sum(counts), 1), edges)
            if edges
            else [np.nan] * 4
        )
        return [np.nan if own.mean is None else own.mean, *quantiles]

    return figures.Panel(entry.column, list(sites), marked, None, [*map(spread, sites.values(), cells)])
