"""The figure of survival curves by group, with their intervals and the numbers at risk."""

import itertools
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedjax_ssp.report.figures import WIDTH, short, styled

_COLOURS = ("#2166ac", "#d95f02", "#1b9e77", "#8e6bbf", "#c2185b", "#8c6d1f", "#4d4d4d", "#17a2b8")
_MAX_BANDS = 4  # more would hide each other
_MAX_POINTS = 2000
_PLOT_HEIGHT, _LINE_HEIGHT = 3.6, 0.22  # in inches


@styled
def curves_by_group(curves: Mapping[str, Mapping[str, list[float]]], title: str, time_label: str) -> Figure:
    """Draw each group's Kaplan-Meier curve with its 95% band, above a table of the numbers at risk."""
    table_height = _LINE_HEIGHT * len(curves)
    figure = Figure(figsize=(WIDTH, _PLOT_HEIGHT + table_height + 0.9))
    axes, table = figure.subplots(2, sharex=True, height_ratios=[_PLOT_HEIGHT, table_height])
    end = max(curve["time"][-1] for curve in curves.values()) or 1
    ticks = [tick for tick in MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, end) if tick <= end]
    styles = itertools.cycle(itertools.product(("-", "--", ":"), _COLOURS))
    lines = []
    for row, (curve, (dashes, colour)) in enumerate(zip(curves.values(), styles, strict=False)):
        points = np.array([curve[name] for name in ("time", "survival", "ci_low", "ci_high")])
        drawn = np.unique(np.linspace(0, points.shape[1] - 1, _MAX_POINTS).astype(int))
        times, survival, low, high = points[:, drawn]
        lines += axes.plot(times, survival, drawstyle="steps-post", color=colour, ls=dashes, lw=1.5)
        if len(curves) <= _MAX_BANDS:
            axes.fill_between(times, low, high, step="post", color=colour, alpha=0.15, lw=0)
        for tick, place in zip(ticks, np.searchsorted(curve["time"], np.multiply(ticks, 1 - 1e-9)), strict=True):
            at_risk = f"{curve['at_risk'][place]:,.0f}" if place < len(curve["time"]) else "\N{EN DASH}"
            table.text(tick, row, at_risk, color=colour, ha="center", va="center", fontsize=9)

    names = [*map(short, curves)]
    axes.set(xlabel=short(time_label), ylabel="Share without the event", ylim=(0, 1.02), xticks=ticks)
    axes.set_xlim(-0.04 * end, 1.03 * end)
    axes.tick_params(labelbottom=True)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    if title:
        figure.legend(lines, names, title=short(title), loc="outside right upper", fontsize=9)
    table.set_title("Number at risk", loc="left", fontsize=9)
    table.set_yticks(range(len(names)), names, fontsize=9)
    table.set_ylim(len(names) - 0.5, -0.5)
    table.tick_params(length=0, labelbottom=False)
    table.spines[:].set_visible(False)
    return figure
