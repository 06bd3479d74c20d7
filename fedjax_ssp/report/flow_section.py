"""The flow chart of a study's rows, in the manner of CONSORT, and the same counts by site."""

import itertools
import textwrap
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_ssp.data.flow import ALL, READ, SPLITS, USED
from fedjax_ssp.inputs.text import printable
from fedjax_ssp.report.figures import BLUE, WIDTH, Rows, styled
from fedjax_ssp.report.page import PageSection

_LINE_INCHES = 0.19
_LINE_CHARACTERS = 62
_MAX_STEP_CHARACTERS = 170
_MAX_SITES = 12
_MAIN, _SIDE = (0.1, 0.36), (0.44, 0.95)  # the left and right edges of the two columns of boxes
_NOTE = "Each criterion is applied to the rows that are left. It is unknown in a row that lacks a value which it needs."
_ROUNDED = " Counts marked \N{ALMOST EQUAL TO} are rounded, since a site has a group of only a few people."


def flow_sections(rows: Rows | None) -> list[PageSection]:
    """Return the chart and the table for the rows of `flow.csv`, or nothing if they show only a split."""
    by_site = {site: list(steps) for site, steps in itertools.groupby(rows or (), lambda row: row["site"])}
    whole = by_site.get(ALL, [])
    if all(row["step"] in (READ, USED, *SPLITS) for row in whole):
        return []
    note = _NOTE if any(":" in row["step"] for row in whole) else ""
    note += _ROUNDED if any(row["rounded"] for row in rows or ()) else ""
    sections = [PageSection("Flow of rows", note.strip(), figure=("flow", flow_chart(whole)))]
    if 1 < len(by_site) <= _MAX_SITES + 1:
        table = [[_title(steps[0]), *map(_own_count, steps)] for steps in zip(*by_site.values(), strict=True)]
        sections.append(PageSection("Flow of rows at each site", table=(["Step", *by_site], table), folded=True))
    return sections


@styled
def flow_chart(steps: Rows) -> Figure:
    """Draw one site's rows of `flow.csv`: what remains down the left, and what each step takes to the right."""
    first, *middle, last = steps
    # A criterion's two steps share a box.
    groups = [list(group) for _, group in itertools.groupby(middle, lambda row: row["step"].split(": ", 1)[-1])]
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    bottom = _box(axes, _MAIN, 0.3, [f"{_title(first)}: {_count(first, 'remaining')}"], is_main=True)
    for group in groups:
        lines = [line for row in group if row["excluded"] or row is group[0] for line in _side_lines(row)]
        end = _box(axes, _SIDE, bottom + 0.3, lines)
        level, centre = (bottom + 0.3 + end) / 2, sum(_MAIN) / 2
        _arrow(axes, (centre, level), (_SIDE[0], level))
        _arrow(axes, (centre, bottom), (centre, end + 0.3))
        text = f"{_title(last) if group is groups[-1] else 'Remaining'}: {_count(group[-1], 'remaining')}"
        bottom = _box(axes, _MAIN, end + 0.3, [text], is_main=True)
    axes.set(xlim=(0, 1), ylim=(bottom + 0.3, 0))
    axes.set_axis_off()
    figure.set_layout_engine("none")
    figure.set_size_inches(WIDTH, (bottom + 0.3) * _LINE_INCHES)
    return figure


def _box(axes: Axes, edges: tuple[float, float], top: float, lines: list[str], is_main: bool = False) -> float:
    """Draw a box of text, and return its lower edge. Heights are in lines."""
    left, right = edges
    bottom = top + len(lines) + 0.8
    face, edge = ("#e8f0f8", BLUE) if is_main else ("white", "#777777")
    axes.fill([left, right, right, left], [top, top, bottom, bottom], linewidth=0.9, facecolor=face, edgecolor=edge)
    for place, line in enumerate(lines):
        x, align = ((left + right) / 2, "center") if is_main else (left + 0.012, "left")
        axes.text(x, top + 0.9 + place, line, ha=align, va="center", fontsize=10)
    return bottom


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    style = {"arrowstyle": "-|>", "color": "#555555", "shrinkA": 0, "shrinkB": 0, "linewidth": 0.9}
    axes.annotate("", end, start, arrowprops=style)


def _side_lines(row: Mapping[str, Any]) -> list[str]:
    title = textwrap.shorten(_title(row), _MAX_STEP_CHARACTERS, placeholder=" \N{HORIZONTAL ELLIPSIS}")
    count = f"(n\N{NO-BREAK SPACE}{'' if row['rounded'] else '= '}{_count(row, 'excluded')})".replace(
        " ", "\N{NO-BREAK SPACE}"
    )
    return textwrap.wrap(f"{title} {count}", _LINE_CHARACTERS)


def _title(row: Mapping[str, Any]) -> str:
    step = printable(row["step"])
    return step[:1].upper() + step[1:]


def _own_count(row: Mapping[str, Any]) -> str:
    return _count(row, "remaining" if row["step"] in (READ, USED) else "excluded")


def _count(row: Mapping[str, Any], name: str) -> str:
    mark = "\N{ALMOST EQUAL TO} " if row["rounded"] else ""
    return f"{mark}{row[name]:,}"
