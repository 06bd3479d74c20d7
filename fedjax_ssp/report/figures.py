"""The Matplotlib figures of runs and comparisons."""

import functools
import io
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedjax_ssp.report.activity import STATES, Activity, Name
from fedjax_ssp.report.formatting import percent, score_title, shown

Rows = Sequence[Mapping[str, Any]]
P = ParamSpec("P")

BLUE, RED = "#2166ac", "#d6604d"
_STATE_COLOURS = (BLUE, "#35a77c", "#f0c808", "#8e6bbf", "#92c5de", "#f4b6a6", "#e4e4e4", "#8c8c8c")
_LINE_COLOURS = tuple(f"C{number}" for number in range(10))
WIDTH = 10
_TIMELINE_COLUMNS = 1800
_MAX_POINTS = 600
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedjax-ssp",
    "text.parse_math": False,  # a name such as $1$ stays as it is
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
}


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Decorate a function so that it draws in the reports' style."""

    @functools.wraps(draw)
    def in_style(*arguments: P.args, **options: P.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            return draw(*arguments, **options)

    return in_style


def as_svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def short(name: Any) -> str:
    """Return a name as one printable line of at most 32 characters."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= 32 else text[:31] + "\N{HORIZONTAL ELLIPSIS}"


@styled
def progress(runs: Mapping[str, Sequence[Rows]], score: str, target: float | None, kept: float | None = None) -> Figure:
    """Plot a score against time and against traffic. Each method's first seed is drawn boldest."""
    figure = Figure(figsize=(WIDTH, 3.9))
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    handles = []
    styles = itertools.cycle(itertools.product(("-", "--", ":"), _LINE_COLOURS))
    for seeds, (dashes, colour) in zip(runs.values(), styles, strict=False):
        for number, rows in enumerate(seeds):
            rows = _thinned(rows)
            values = [row[score] for row in rows]
            look = {"color": colour, "ls": dashes, "lw": 0.6 if number else 1.5, "alpha": 0.35 if number else 1}
            (line,) = by_time.plot([row["time"] for row in rows], values, **look)
            if rows[-1]["bytes_down"]:  # nothing travels for a site alone, or for pooled data
                by_bytes.plot([(row["bytes_up"] + row["bytes_down"]) / 1e6 for row in rows], values, **look)
            if number == 0:
                handles.append(line)
    by_time.set(xlabel="Time (s)", ylabel=score_title(score))
    by_bytes.set(xlabel="Traffic, up and down (MB)")
    if kept is not None:
        by_time.legend(handles=[_mark_kept(by_time, kept)], loc="lower right")
    for axes in (by_time, by_bytes):
        axes.grid(alpha=0.25)
        if target is not None:
            axes.axhline(target, color="black", lw=0.7, ls=":")
    if shown(score) is percent:
        by_time.yaxis.set_major_formatter(PercentFormatter(1))
    if score != "loss" and target and target > 0:  # the start would squeeze the part that tells the methods apart
        best = max(target, *(row[score] or 0 for seeds in runs.values() for rows in seeds for row in rows))
        by_time.set_ylim(0.75 * target, best + 0.02 * target)
    if len(runs) > 1:
        figure.legend(handles, [short(name) for name in runs], loc="outside right upper")
    return figure


@styled
def losses(rows: Rows, kept: float | None) -> Figure:
    """Plot the test loss and the training loss against time. `kept` is the time of the saved model."""
    figure = Figure(figsize=(WIDTH, 3.2))
    rows = _thinned(rows)
    axes = figure.subplots()
    times = [row["time"] for row in rows]
    for column, label, colour in (("loss", "held-out data", "C0"), ("train_loss", "training data", "C1")):
        values = np.array([row.get(column) for row in rows], float)
        if np.isfinite(values).any():
            axes.plot(times, values, color=colour, lw=1.5, label=label)
    if kept is not None:
        _mark_kept(axes, kept)
    axes.set(xlabel="Time (s)", ylabel="Loss")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper")
    return figure


@styled
def learning_rates(rows: Rows) -> Figure:
    """Plot the steered learning rate against time."""
    figure = Figure(figsize=(WIDTH, 2.4))
    rows = [row for row in _thinned(rows) if row["learning_rate"]]  # a warm-up starts at zero
    axes = figure.subplots()
    axes.plot([row["time"] for row in rows], [row["learning_rate"] for row in rows], lw=1.5)
    axes.set(xlabel="Time (s)", ylabel="Learning rate", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are TeX, which the report's style does not parse
    rates = [row["learning_rate"] for row in rows]
    axes.yaxis.set_minor_formatter("{x:g}" if max(rates) < 5 * min(rates) else "")
    axes.grid(alpha=0.25)
    return figure


def _thinned(rows: Rows) -> Rows:
    return [*rows[: -1 : len(rows) // _MAX_POINTS + 1], rows[-1]]


def _mark_kept(axes: Axes, time: float) -> Line2D:
    return axes.axvline(time, color="black", lw=1, ls="--", label="the model that was kept")


@styled
def timelines(activities: Mapping[str, Activity], end: float) -> Figure:
    """Plot what each device was doing up to the time `end`, one lane a device, with the fastest on top."""
    lanes = max(len(activity.lanes) for activity in activities.values())
    figure = Figure(figsize=(WIDTH, 0.5 + len(activities) * (0.7 + 0.135 * lanes)))
    panels = figure.subplots(len(activities), sharex=True, squeeze=False)[:, 0]
    # Uneven offsets keep the instants from falling in step with the rounds.
    times = (np.arange(_TIMELINE_COLUMNS) + np.arange(_TIMELINE_COLUMNS) * 0.618 % 1) * end / _TIMELINE_COLUMNS
    for axes, (title, activity) in zip(panels, activities.items(), strict=True):
        states = np.array([lane.at(times) for lane in activity.lanes.values()])
        shown = np.ma.masked_where((states < 0) | (times > activity.end), states)
        scale = {"cmap": ListedColormap(_STATE_COLOURS), "vmin": -0.5, "vmax": len(STATES) - 0.5}
        axes.imshow(shown, aspect="auto", interpolation="none", extent=(0, end, len(states), 0), **scale)
        axes.hlines(np.arange(len(states) + 1), 0, end, color="white", lw=1.2)
        axes.set_yticks(np.arange(len(states)) + 0.5, [short(name) for name in activity.lanes], fontsize=7)
        axes.tick_params(axis="y", length=0)
        axes.set(title=short(title), ylabel="Device")
    panels[-1].set_xlabel("Time (s)")
    legend = [Patch(color=colour, label=state) for state, colour in zip(STATES, _STATE_COLOURS, strict=True)]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend))
    return figure


@styled
def leads(activities: Mapping[str, Activity]) -> Figure:
    """Plot the highest lead over the slowest device against time."""
    figure = Figure(figsize=(WIDTH, 2.2 if len(activities) == 1 else 3.9))
    axes = figure.subplots()
    handles = []
    styles = itertools.cycle(itertools.product(("-", "--", ":"), _LINE_COLOURS))
    for activity, (dashes, colour) in zip(activities.values(), styles, strict=False):
        highest = activity.leads_by_round()
        times = (np.arange(len(highest)) + 0.5) * activity.end / len(highest)
        known = ~np.isnan(highest)
        handles += axes.plot(times[known], highest[known], color=colour, ls=dashes, lw=1, drawstyle="steps-mid")
    axes.set(xlabel="Time (s)", ylabel="Highest lead at an arrival")
    if len(activities) > 1:
        figure.legend(handles, [short(name) for name in activities], loc="outside right upper")
    if len(activities) > 1 and axes.get_ylim()[1] > 20:
        axes.set_yscale("symlog", linthresh=10)
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(bottom=0)
    return figure


@styled
def replacements(activity: Activity) -> Figure:
    """Plot how many of each device's extra updates the loss comparison kept and rejected."""
    figure, axes, names = device_bar_chart(activity)
    kept, rejected = ([counts[name] for name in names] for counts in (activity.kept, activity.rejected))
    axes.bar(range(len(names)), kept, color=_STATE_COLOURS[1], label="kept")
    axes.bar(range(len(names)), rejected, bottom=kept, color=RED, label="rejected")
    axes.set(ylabel="Extra updates")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper")
    return figure


def device_bar_chart(activity: Activity) -> tuple[Figure, Axes, list[Name]]:
    """Return an empty chart with a tick for each device in the timeline, and those devices' names."""
    names = list(activity.lanes)
    labels = [short(name) for name in names]
    longest = max(map(len, labels))
    upright = longest > 3 and longest * len(labels) > 90  # too many letters for one line
    figure = Figure(figsize=(WIDTH, 2.8 + 0.075 * longest if upright else 2.8))
    axes = figure.subplots()
    axes.set_xticks(range(len(names)), labels, rotation=90 if upright else 0)
    axes.set(xlabel="Device, the fastest first")
    return figure, axes, names


@styled
def roc(positive: Any, auc: float, false_positive_rate: list[float], true_positive_rate: list[float]) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.6))
    axes = figure.subplots()
    axes.plot(false_positive_rate, true_positive_rate, lw=1.5, clip_on=False)
    axes.plot([0, 1], [0, 1], color="black", lw=0.7, ls=":")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", xlim=(0, 1), ylim=(0, 1), aspect="equal")
    axes.set(title=f"Positive class: {short(positive)}. AUC {auc:.3f}", anchor="W")
    return figure


@styled
def confusion(classes: list[Any], counts: list[list[int]]) -> Figure:
    """Plot a confusion matrix, shaded by the share of each true class, so that a rare class shows."""
    matrix = np.array(counts)
    names = [short(name) for name in classes]
    few = len(classes) <= 20
    figure = Figure(figsize=(WIDTH, min(WIDTH, 1.8 + 0.3 * len(names))))
    axes = figure.subplots()
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    size = 9 if few else 5
    is_long = max(map(len, names)) > 3
    axes.set_xticks(range(len(names)), names, rotation=90 if is_long else 0, fontsize=size)
    axes.set_yticks(range(len(names)), names, fontsize=size)
    axes.set(xlabel="Predicted", ylabel="True", anchor="W")
    if few:
        for row, column in np.argwhere(matrix):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, f"{matrix[row, column]:,}", ha="center", va="center", color=colour, fontsize=8)
    return figure
