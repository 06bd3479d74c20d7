"""The figures of a validation: the decision curve, and scores with their intervals by site or by subgroup."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from fedjax_ssp.report.figures import BLUE, RED, WIDTH, Rows, short, styled
from fedjax_ssp.report.formatting import score_title

_IDEAL = {"calibration_slope": 1, "oe_ratio": 1, "calibration_intercept": 0}


@styled
def decision_curve(rows: Rows, threshold: float | None) -> Figure:
    """Draw the net benefit up to a little beyond the highest threshold at which the model has any."""
    figure = Figure(figsize=(WIDTH, 3.6))
    axes = figure.subplots()
    names = ("threshold", "net_benefit", "treat_all")
    thresholds, benefits, of_all = np.array([[row[name] for row in rows] for name in names])
    axes.plot(thresholds, benefits, color=BLUE, lw=1.8, label="Treat by the model", zorder=3)
    axes.plot(thresholds, of_all, color=RED, lw=1.2, ls="--", label="Treat all")
    axes.axhline(0, color="black", lw=0.8, label="Treat none")
    if threshold is not None:
        axes.axvline(threshold, color="grey", lw=0.8, ls=":", label="Chosen threshold")
    top = max(benefits.max(), of_all.max(), 0.01)
    last = max(thresholds[np.maximum(benefits, of_all) > 0].max(initial=0), threshold or 0)
    axes.set(
        xlim=(0, min(1, last + 0.1)), ylim=(-0.25 * top, 1.1 * top), xlabel="Threshold of risk", ylabel="Net benefit"
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside right upper")
    return figure


@styled
def score_forest(labels: Sequence[str], rows: Rows, names: Sequence[str], summary: int | None) -> Figure:
    """Draw a panel for each score, with a line for each row. The row at the place `summary` stands out."""
    figure = Figure(figsize=(WIDTH, 0.9 + 0.26 * len(rows)))
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        values = np.array([[row.get(name + end) for end in ("", "_low", "_high")] for row in rows], float)
        if name == "oe_ratio":
            values[~(values > 0)] = np.nan
        for place, (value, low, high) in enumerate(values):
            colour, marker = ("black", "D") if place == summary else (BLUE, "s")
            axes.plot([low, high], [place, place], color=colour, lw=1.5)
            axes.plot(value, place, color=colour, marker=marker, ms=5)
        if name in _IDEAL:
            axes.axvline(_IDEAL[name], color="black", lw=0.7, ls=":")
        if name == "oe_ratio":
            span = np.nanmax([*values.flat, 1]) / np.nanmin([*values.flat, 1])
            if span > 3:
                axes.set_xscale("log")
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 200 else (1,)))
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=score_title(name), ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="y", alpha=0.25)
    panels[0].set_yticks(range(len(rows)), [*map(short, labels)])
    return figure
