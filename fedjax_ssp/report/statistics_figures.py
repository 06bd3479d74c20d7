"""The figures of a table's description, of a regression, and of a model's validation."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from fedjax_ssp.report.figures import RED, WIDTH, Rows, short, styled
from fedjax_ssp.report.formatting import interval_texts

MAX_LEVELS = 6
_LEVEL_COLOURS = ("#2166ac", "#f0c808", "#35a77c", "#8e6bbf", "#92c5de", "#b35806")
_ACROSS = 3  # panels in a row
_CELL = WIDTH / _ACROSS  # in inches, as are the next three
_ABOVE, _RIGHT = 0.3, 0.25  # a panel's margins
_TEXT_WIDTH = 2.6  # of a long title or legend
_MAX_SHAPES = 45
_Z = 1.96


class Panel(NamedTuple):
    """One column at each site."""

    title: str
    sites: list[str]
    is_flagged: list[bool]
    shares: Mapping[str, Sequence[float]] | None  # of each level
    # The mean and the quantiles at 10, 25, 75 and 90%; with levels, whether the site has any value.
    spreads: Sequence[Sequence[float]]


def _grid(count: int, height: float, left: float, below: float) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` axes. Each has the given height and margins, in inches, and room for a title.

    Matplotlib's own layout would take three times as long as drawing so many panels does.
    """
    down, row_height = math.ceil(count / _ACROSS), _ABOVE + height + below
    figure = Figure(figsize=(WIDTH, row_height * down), layout="none")  # type: ignore[arg-type]
    grid = []
    for row, column in itertools.islice(np.ndindex(down, _ACROSS), count):
        corner = column * _CELL + left, (down - 1 - row) * row_height + below
        size = _CELL - left - _RIGHT, height
        grid.append(figure.add_axes(tuple(np.divide([corner, size], figure.get_size_inches()).flat)))
    return figure, grid


def _inches(names: Sequence[str]) -> float:
    """Return the width of the widest name, as a flagged site's label."""
    font = FontProperties(size=8, weight="bold")
    with warnings.catch_warnings(action="ignore"):  # of glyphs that only the browser's fonts have
        return max(text_to_path.get_text_width_height_descent(name, font, False)[0] for name in names) / 72


@styled
def columns(panels: Sequence[Panel]) -> Figure:
    """Draw a panel for each column, with a row for each site."""
    sites = [*map(short, panels[0].sites)]
    margin = min(_inches(sites) + 0.15, _CELL - 1)
    legend_rows = math.ceil(max(len(panel.shares or ()) for panel in panels) / 2)
    figure, grid = _grid(len(panels), 0.4 + 0.2 * len(sites), margin, max(0.4, 0.15 + 0.15 * legend_rows))
    # Beside long names the axes are narrow, so a title and a legend start to their left.
    start = min(0, 1 - _TEXT_WIDTH / (_CELL - margin - _RIGHT))
    for axes, panel in zip(grid, panels, strict=True):
        places, spreads = np.arange(len(panel.sites)), np.array(panel.spreads).T
        colours = [RED if is_flagged else _LEVEL_COLOURS[0] for is_flagged in panel.is_flagged]
        if panel.shares is None:
            axes.hlines(places, spreads[1], spreads[4], colours, lw=1)
            axes.hlines(places, spreads[2], spreads[3], colours, lw=6, alpha=0.45)
            axes.scatter(spreads[0], places, 16, colours, zorder=3)
            axes.locator_params(axis="x", nbins=1 if margin > _CELL / 2 else 4)
        else:
            axes.barh(places, spreads[0], color="#e4e4e4")
            left, bars = np.zeros(len(places)), []
            for shares, colour in zip(panel.shares.values(), _LEVEL_COLOURS, strict=False):
                bars.append(axes.barh(places, shares, left=left, color=colour))
                left = left + shares
            axes.set(xlim=(0, 1), xticks=[])
            look: dict[str, Any] = {"ncols": 2, "fontsize": 7, "handlelength": 1, "columnspacing": 1, "borderpad": 0}
            if bars:
                levels = [short(level)[:18] for level in panel.shares]
                axes.legend(bars, levels, loc="upper left", bbox_to_anchor=(start, 0), **look)
        axes.set_yticks(places, sites, fontsize=8)
        for text, is_flagged in zip(axes.get_yticklabels(), panel.is_flagged, strict=True):
            text.set(color=RED if is_flagged else "black", fontweight="bold" if is_flagged else "normal")
        axes.set_title(short(panel.title), x=start, y=1)
        axes.set(ylim=(len(places) - 0.4, -0.6))
    return figure


@styled
def missing(sites: list[str], names: list[str], shares: Sequence[Sequence[float]]) -> Figure:
    """Draw the share of missing values for each site and column, as a heat map."""
    figure = Figure(figsize=(WIDTH, 1.6 + 0.3 * len(sites)))
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    axes.set_xticks(range(len(names)), [*map(short, names)], rotation=35, ha="right", fontsize=8)
    axes.set_yticks(range(len(sites)), [*map(short, sites)])
    figure.colorbar(image, format=PercentFormatter(1))
    return figure


@styled
def kaplan_meier(curves: Mapping[str, Mapping[str, list[float]]]) -> Figure:
    """Draw each site's survival curve, and the pooled one in black."""
    figure = Figure(figsize=(WIDTH, 3.9))
    axes, lines = figure.subplots(), []
    for at, (site, curve) in enumerate(curves.items()):
        look: dict[str, Any] = (
            {"color": "black", "lw": 2} if site == "all" else {"lw": 1, "ls": "-" if at < 10 else "--"}
        )
        lines += axes.plot(curve["time"], curve["survival"], drawstyle="steps-post", **look)
    axes.set(xlabel="Time", ylabel="Share without the event", ylim=(0, 1.02))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    if len(curves) > 1:
        figure.legend(lines, [*map(short, curves)], loc="outside right upper", fontsize=8, ncols=1 + (len(lines) > 16))
    return figure


@styled
def forest(rows: Rows, ratio: str | None) -> Figure:
    """Draw a forest plot of coefficients. Given the name of a `ratio`, draw their exponentials on a log scale."""
    figure = Figure(figsize=(WIDTH, 0.9 + 0.24 * len(rows)))
    axes, places = figure.subplots(), np.arange(len(rows))
    values = np.array([[row[name] for row in rows] for name in ("estimate", "ci_low", "ci_high")])
    values = np.exp(values.clip(-30, 30)) if ratio else values
    axes.hlines(places, values[1], values[2], _LEVEL_COLOURS[0], lw=1.5)
    axes.scatter(values[0], places, 22, _LEVEL_COLOURS[0], marker="s", zorder=3)
    axes.axvline(1 if ratio else 0, color="black", lw=0.7, ls=":")
    if ratio:
        axes.set_xscale("log")
        span = values.max() / values.min()
        if span < 1e4:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span > 10 else "all"))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(places, [short(row["term"]) for row in rows])
    axes.set(xlabel=f"{ratio or 'Coefficient'}, with its 95% interval", ylim=(len(rows) - 0.4, -0.6))
    axes.secondary_yaxis("right").set_yticks(
        places, ["{} ({} to {})".format(*interval_texts(term, digits=3)) for term in values.T]
    )
    return figure


@styled
def shapes(unit: str, columns: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    """Draw each column's fitted spline, with a 95% band if it has standard errors."""
    drawn = list(columns.items())[:_MAX_SHAPES]
    is_large = len(drawn) < _ACROSS
    if is_large:
        figure = Figure(figsize=(WIDTH, 3.6))
        grid = list(figure.subplots(1, len(drawn), squeeze=False).flat)
    else:
        figure, grid = _grid(len(drawn), 1.6, left=0.9, below=0.4)
    for axes, (name, (knots, effects, *errors)) in zip(grid, drawn, strict=True):
        axes.plot(knots, effects, marker="" if errors else ".", ms=3, lw=1.2)
        if errors:
            half_width = _Z * np.array(errors[0])
            axes.fill_between(knots, effects - half_width, effects + half_width, alpha=0.15, lw=0)
        axes.axhline(0, color="black", lw=0.7, ls=":")
        if is_large:
            axes.set(xlabel=short(name))
        else:
            axes.locator_params(axis="x", nbins=4)
            axes.set_title(short(name), x=-0.15)
        axes.set(ylabel=unit)
    return figure


@styled
def calibration(predicted: list[float], observed: list[float], examples: list[float]) -> Figure:
    """Draw the observed share against the predicted risk, with Wilson's 95% intervals."""
    figure, share, count = Figure(figsize=(WIDTH, 3.6)), np.array(observed), np.array(examples)
    axes, middle = figure.subplots(), (share * count + _Z**2 / 2) / (count + _Z**2)
    half_width = _Z * np.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    top = min(1, 1.05 * max(*predicted, *(middle + half_width)))
    axes.vlines(predicted, middle - half_width, middle + half_width, lw=1, alpha=0.5)
    axes.plot(predicted, observed, marker="o", ms=4, lw=1.5, clip_on=False)
    axes.plot([0, 1], [0, 1], color="black", lw=0.7, ls=":")
    axes.set(xlabel="Predicted risk", ylabel="Observed share", xlim=(0, top), ylim=(0, top), aspect="equal", anchor="W")
    return figure
