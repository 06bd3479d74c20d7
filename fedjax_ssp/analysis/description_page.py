"""The page of `describe`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_ssp.analysis.description import Described, Description
from fedjax_ssp.analysis.table_one import ALL, Cells, Count, Entry
from fedjax_ssp.report import statistics_figures as figures
from fedjax_ssp.report.formatting import number
from fedjax_ssp.report.page import Page, Section
from fedjax_ssp.report.statistics_pages import survival_section

_MAX_SITES, _MAX_COLUMNS, _MAX_LEVELS, _MAX_FINDINGS = 20, 45, 30, 200
_HIDDEN = "hidden"


def description_page(
    described: Described, entries: Sequence[Entry], curves: Mapping[str, Any], smallest_cell: int, config: str
) -> Page:
    sites, found = described
    shown = dict(list(sites.items())[:_MAX_SITES])
    flagged = {(one.site, one.column) for one in found}
    drawn = sorted(entries, key=lambda entry: entry.column not in {one.column for one in found})[:_MAX_COLUMNS]
    hiding = (
        f"Means with their deviations, and counts with their shares of the known values. "
        f"A cell of under {smallest_cell} people is "
        "hidden, and so is one from which it would follow. table1.csv has every site and level, and no figure marked "
        "\N{ALMOST EQUAL TO} or \N{GREATER-THAN OR EQUAL TO}."
    )
    sections = [
        Section(
            "Where the sites differ",
            text="\n".join(f"{one.site}: {one.column} {one.how}." for one in found[:_MAX_FINDINGS])
            or "Nothing stands out.",
        ),
        Section("Table 1", hiding, table=_table(shown, sites, entries)),
        Section(
            "Each column",
            "Quantities have their mean, their middle half and their middle 80%, from coarse histograms. "
            "Of levels, grey is hidden or rare. A site that differs is red.",
            figure=("columns", figures.columns([_panel(entry, shown, flagged) for entry in drawn])),
        ),
    ]
    if gaps := [entry for entry in drawn if entry.cells[ALL].missing.rows]:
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
    sizes = {site: Count(one.table.rows, True) if one else Count() for site, one in sites.items()}
    sizes[ALL] = Count(sum(one.rows for one in sizes.values()), all(sites.values()))
    rows = [["Rows", "", *(_count(sizes[site], None, site == ALL) for site in names)]]
    for entry in entries:
        cells, own = [(entry.cells[site], site == ALL) for site in names], []
        if not entry.is_text and not entry.levels:
            own.append(["mean (SD)", *(_moments(one) for one, _ in cells)])
        for level in entry.levels[:_MAX_LEVELS]:
            own.append(
                [level, *(_count(one.levels.get(level, Count()), one.given.rows, is_all) for one, is_all in cells)]
            )
        if entry.cells[ALL].missing.exact != 0 or not own:
            own.append(["missing", *(_missing(one, is_all) for one, is_all in cells)])
        rows += [["" if at else entry.column, *row] for at, row in enumerate(own)]
    return ["", "", *names], rows


def _count(count: Count, among: int | None, is_all: bool) -> str:
    if count.is_exact:
        return f"{count.rows:,}" + (f" ({count.rows / among:.0%})" if among else "")
    return f"\N{GREATER-THAN OR EQUAL TO} {count.rows:,}" if is_all and count.rows else _HIDDEN


def _missing(cells: Cells, is_all: bool) -> str:
    if cells.missing.is_exact:
        return f"{cells.missing.rows:,}"
    if is_all or not cells.missing.rows:
        return f"\N{ALMOST EQUAL TO} {cells.missing.rows:,}" if cells.missing.rows else _HIDDEN
    return "a few" if cells.missing.rows < cells.given.rows else "nearly all"


def _moments(cells: Cells) -> str:
    if (found := cells.mean_and_deviation) is None:
        return "-" if cells.given.exact == 0 else _HIDDEN
    return "\N{ALMOST EQUAL TO} " * cells.lacks_a_few + f"{number(found[0])} ({number(found[1])})"


def _share_missing(cells: Cells) -> float:
    return cells.missing.rows / rows if (rows := cells.missing.rows + cells.given.rows) else np.nan


def _panel(entry: Entry, sites: Mapping[str, Description | None], flagged: set[tuple[str, str]]) -> figures.Panel:
    marked = [(site, entry.column) in flagged for site in sites]
    cells = [entry.cells[site] for site in sites]
    if entry.levels or entry.is_text:
        commonest = sorted(entry.levels, key=lambda level: -entry.cells[ALL].levels[level].rows)[: figures.MAX_LEVELS]
        shares = {
            level: [one.levels.get(level, Count()).rows / max(one.given.rows, 1) for one in cells]
            for level in entry.levels
            if level in commonest
        }
        return figures.Panel(entry.column, list(sites), marked, shares, [[1.0 * bool(one.given.rows)] for one in cells])

    def spread(told: Description | None, own: Cells) -> list[float]:
        edges, counts = (told and (told.table.histograms or {}).get(entry.column)) or ([], [])
        quantiles = (
            np.interp([0.1, 0.25, 0.75, 0.9], np.cumsum(counts)[:-1] / max(sum(counts), 1), edges)
            if edges
            else [np.nan] * 4
        )
        return [own.moments[1] if own.moments else np.nan, *quantiles]

    return figures.Panel(entry.column, list(sites), marked, None, [*map(spread, sites.values(), cells)])
