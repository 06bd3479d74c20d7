"""The figures of a treatment effect: the balance that weights achieve, and the sites' own estimates."""

import numpy as np
from matplotlib.figure import Figure

from fedjax_ssp.report.figures import BLUE, RED, WIDTH, Rows, short, styled
from fedjax_ssp.report.statistics_figures import forest
from fedjax_ssp.report.statistics_text import BALANCED, MEAN_OF_SITES


@styled
def love_plot(rows: Rows) -> Figure:
    """Draw each term's absolute standardised difference, before and after weighting."""
    figure = Figure(figsize=(WIDTH, 1.2 + 0.24 * len(rows)))
    axes, places = figure.subplots(), np.arange(len(rows))
    before, after = np.abs([[row[name] for row in rows] for name in ("smd_before", "smd_after")])
    axes.hlines(places, before, after, "#c8c8c8", lw=1)
    axes.scatter(before, places, 26, "white", edgecolors=RED, zorder=3, clip_on=False, label="Before weighting")
    axes.scatter(after, places, 26, BLUE, zorder=3, clip_on=False, label="After weighting")
    axes.axvline(BALANCED, color="black", lw=0.7, ls=":")
    axes.set_yticks(places, [short(row["term"]) for row in rows])
    axes.set(xlabel="Absolute standardised difference", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlim(0, 1.08 * max(BALANCED, *before, *after))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


@styled
def site_forest(rows: Rows, ratio: str | None) -> Figure:
    """Draw one term's estimate at each site. A square's area shows its weight, and a diamond is the mean."""
    has_mean = rows[-1]["q"] is not None
    names = [row["site"] if row["q"] is None else MEAN_OF_SITES for row in rows]
    figure = forest([{**row, "term": name} for row, name in zip(rows, names, strict=True)], ratio)
    if has_mean:
        axes = figure.axes[0]
        weights = np.array([row["weight"] for row in rows[:-1]])
        axes.collections[1].set_sizes(np.append(8 + 70 * weights / weights.max(), 0))  # type: ignore[attr-defined]
        corners = np.array([rows[-1][name] for name in ("ci_low", "estimate", "ci_high", "estimate")])
        heights = len(weights) + np.array([0, 0.35, 0, -0.35])
        axes.fill(np.exp(corners.clip(-30, 30)) if ratio else corners, heights, color="black", zorder=4)
    return figure
