"""The part of a run's page about clipping (`method.clip`)."""

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from fedjax_ssp.report import figures, formatting
from fedjax_ssp.report.activity import Activity, Name
from fedjax_ssp.report.page import PageSection

HEADINGS = "Clipped", "Mean norm cut off"
_NOTE = "A device whose updates lose much of their norm is faulty, has unusual data, or is far faster than most."


def sections(activity: Activity) -> list[PageSection]:
    return [PageSection("Clipping", _NOTE, figure=("clipping", _figure(activity)))] if activity.clipped else []


def cells(activity: Activity, device: Name) -> tuple[str, str]:
    return f"{activity.clipped[device]:,}", formatting.percent(activity.mean_share_clipped(device))


@figures.styled
def _figure(activity: Activity) -> Figure:
    figure, axes, names = figures.device_bar_chart(activity)
    colours = [figures.RED if name in activity.faulty else figures.BLUE for name in names]
    axes.bar(range(len(names)), [activity.mean_share_clipped(name) for name in names], color=colours)
    axes.set(ylabel="Mean share of the norm cut off", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if activity.faulty:
        figure.legend(handles=[Patch(color=figures.RED, label="faulty")], loc="outside right upper")
    return figure
