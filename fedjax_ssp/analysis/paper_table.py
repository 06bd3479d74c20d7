"""Table 1 as a paper prints it: a column for each group, in the users' own spelling, with footnotes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fedjax_ssp.analysis.description import Descriptions
from fedjax_ssp.analysis.description_groups import Cohort
from fedjax_ssp.analysis.table_one import ALL, UNNAMED, Cells, Entry
from fedjax_ssp.config import Config
from fedjax_ssp.inputs.text import column_name, column_names, csv_line

ABOUT = "\N{ALMOST EQUAL TO}"
NO_FIGURE = "\N{EN DASH}"
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"  # without which Excel misreads UTF-8


class PaperTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    def as_csv(self) -> str:
        """Return the table with its footnotes below it."""
        notes = [[note, *[""] * (len(self.header) - 1)] for note in self.notes]
        return _BYTE_ORDER_MARK + "".join(map(csv_line, [self.header, *self.rows, *notes]))


def paper_table(
    entries: Sequence[Entry], sites: Descriptions, groups: Mapping[str, Cohort], config: Config
) -> PaperTable:
    """Return the figures of all the sites together, in the order of `data.features`."""
    by = column_name(config.data.by or "")
    min_cell_size = config.privacy.smallest_cell
    places = {name: place for place, name in enumerate(column_names(config.data.features))}
    grouping = next((entry for entry in entries if entry.column == by), None)
    titles = [f"{grouping.label if grouping else by}: {name}" for name in groups]
    cohorts = [sites, *(group.sites for group in groups.values())]
    has_smd = len(groups) > 1
    header = ["Characteristic", "Statistic"]
    header += [f"{title} (n {_size(cohort)})" for title, cohort in zip(["Overall", *titles], cohorts, strict=True)]
    rows = []
    for entry in sorted(entries, key=lambda entry: places.get(entry.column, len(entries))):
        if entry is grouping and groups:
            continue
        cells = [entry.cells[ALL], *(by_site[ALL] for by_site in entry.groups.values())]
        lines = [["", *line, ""] if has_smd else ["", *line] for line in lines_of(entry, cells)]
        lines[0][0] = entry.label
        if has_smd:
            lines[0][-1] = _smd(entry)
        rows += lines
    notes = _group_notes(grouping, groups, min_cell_size) if grouping else []
    return PaperTable([*header, "SMD"] if has_smd else header, rows, [*notes, *_rounding_notes(sites, min_cell_size)])


def lines_of(entry: Entry, cells: Sequence[Cells | None]) -> list[list[str]]:
    """Return a column's lines: the name of a statistic, and its text for each of the `cells`."""

    def line(title: str, text_of: Callable[[Cells], str]) -> list[str]:
        return [title, *(text_of(figures) if figures else NO_FIGURE for figures in cells)]

    whole = entry.cells[ALL]
    assert whole
    lines = []
    if not entry.levels or entry.is_quantity:
        decimals = _decimals(whole)
        lines.append(line("mean (SD)", lambda figures: _mean(figures, decimals)))
        if whole.quartiles[1] is not None:
            are_whole = not any(value and value % 1 for figures in cells if figures for value in figures.quartiles)
            lines.append(line("median [Q1, Q3]", lambda figures: _median(figures, 0 if are_whole else decimals)))
    for level, label in entry.levels.items():
        # With these words after it, no spreadsheet takes a level such as 8-12 for a date.
        lines.append(line(f"{label}, n (%)", lambda figures, level=level: _count(figures, level)))  # type: ignore[misc]
    if whole.missing:
        lines.append(line("missing, n", lambda figures: _marked(f"{figures.missing:,}", figures.is_rounded)))
    return lines


def size_of(sites: Descriptions) -> str:
    """Return the number of rows, with a mark if it is approximate."""
    rows = sum(description.table.rows for description in sites.values() if description)
    return _marked(f"{rows:,}", any(not description or description.is_rounded for description in sites.values()))


def _size(sites: Descriptions) -> str:
    size = size_of(sites)
    return size.replace(ABOUT, f"{ABOUT} ") if ABOUT in size else f"= {size}"


def _marked(text: str, is_approximate: bool) -> str:
    return ABOUT + text if is_approximate else text


def _decimals(whole: Cells) -> int:
    """Return the decimals that give the SD two digits, or that show a constant."""
    scale = whole.sd or abs(whole.mean or 0) / 100
    return max(0, 1 - math.floor(math.log10(scale))) if scale else 0


def _mean(cells: Cells, decimals: int) -> str:
    if cells.mean is None:
        return NO_FIGURE
    while decimals and all(value == round(value or 0, decimals - 1) for value in (cells.mean, cells.sd)):
        decimals -= 1  # a zero at the end would claim a digit that the rounding has taken
    return _marked(f"{cells.mean:z,.{decimals}f} ({cells.sd:,.{decimals}f})", cells.is_approximate)


def _median(cells: Cells, decimals: int) -> str:
    if cells.quartiles[1] is None:
        return NO_FIGURE
    q1, median, q3 = (NO_FIGURE if value is None else f"{value:z,.{decimals}f}" for value in cells.quartiles)
    return f"{median} [{q1}, {q3}]"


def _count(cells: Cells, level: str) -> str:
    percent = cells.percent(level)
    return _marked(f"{cells.levels[level]:,}" + ("" if percent is None else f" ({percent:.1f})"), cells.is_rounded)


def _smd(entry: Entry) -> str:
    if (smd := entry.smd[ALL]) is None:
        return NO_FIGURE
    groups = [cells for by_site in entry.groups.values() if (cells := by_site[ALL])]
    return _marked(f"{smd:.3f}", any(cells.is_approximate or (entry.levels and cells.is_rounded) for cells in groups))


def _group_notes(grouping: Entry, groups: Mapping[str, Cohort], min_cell_size: int) -> list[str]:
    """Return what the SMD is, and which rows are in no group."""
    notes = []
    if len(groups) > 1:
        over_pairs = ", averaged over all pairs of groups" if len(groups) > 2 else ""
        notes.append(f"SMD: absolute standardised mean difference{over_pairs}; for a category, Yang and Dalton's.")
    whole = grouping.cells[ALL]
    assert whole
    if whole.missing:
        rows = _marked(f"{whole.missing:,}", whole.is_rounded)
        notes.append(f"{rows} rows have no value of {grouping.label}, and are only in Overall.")
    parts = [answer for group in groups.values() for answer in group.sites.values() if answer]
    in_small_groups = whole.given - sum(part.table.rows for part in parts)
    # Unless some site lacks a group, that difference may be only the rounding.
    lacks_a_group = UNNAMED in whole.levels or any(part.is_rounded and not part.table.rows for part in parts)
    if lacks_a_group and in_small_groups > 0:
        notes.append(
            f"{ABOUT}{in_small_groups:,} rows are in a group with fewer than {min_cell_size} people at their site, "
            "and are only in Overall."
        )
    elif whole.is_rounded:
        notes.append(f"Any group of fewer than {min_cell_size} people at a site is only in Overall.")
    return notes


def _rounding_notes(sites: Descriptions, min_cell_size: int) -> list[str]:
    notes = ["Percentages are of the rows that have a value."]
    if min_cell_size == 1:
        return notes
    notes.append(
        "To protect individuals, means and SDs are rounded, and medians and quartiles are estimated from rounded "
        f"counts. {ABOUT} before a mean: a few values are capped or left out, or it comes from rounded counts."
    )
    if rounding := sum(description.is_rounded for description in sites.values() if description):
        who = "the table had" if len(sites) == 1 else f"{rounding} of {len(sites)} sites had"
        notes.append(
            f"{ABOUT} before a count: {who} a count of 1 to {min_cell_size - 1} people, and so "
            f"rounded all counts to multiples of {min_cell_size}. That moves a count by up to "
            f"{rounding * (min_cell_size - 1)}, so the counts below the heading may not add up. A level that so few "
            "people have at a site may not be counted there. Both matter most to the percentage and the SMD of a "
            "rare level."
        )
    if small := [site for site, description in sites.items() if not description]:
        notes.append(f"Left out for having fewer than {min_cell_size} people: {', '.join(small)}.")
    return notes
