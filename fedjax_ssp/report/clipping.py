"""What a run's page shows of `method.clip`."""

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from fedjax_ssp.report import figures, formatting
from fedjax_ssp.report.activity import Activity, Name
from fedjax_ssp.report.page import Section

HEADINGS = "Clipped", "Mean length cut off"
_NOTE = "A device whose updates lose much of their length is faulty, has unusual data, or is far faster than most."


def sections(activity: Activity) -> list[Section]:
    return [Section("Clipping", _NOTE, figure=("clipping", _figure(activity)))] if activity.scaled else []


def cells(activity: Activity, device: Name) -> tuple[str, str]:
    return f"{activity.scaled[device]:,}", formatting.percent(activity.share_cut_off(device))


@figures.styled
def _figure(activity: Activity) -> Figure:
    figure, axes, names = figures.bar_a_device(activity)
    colours = [figures.RED if name in activity.marks else figures.BLUE for name in names]
    axes.bar(range(len(names)), [activity.share_cut_off(name) for name in names], color=colours)
    axes.set(ylabel="Mean length cut off an update", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if words := ", ".join(sorted({*activity.marks.values()})):
        figure.legend(handles=[Patch(color=figures.RED, label=words)], loc="outside right upper")
    return figure
