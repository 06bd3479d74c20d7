"""The pages of a run and of a comparison."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedjax_ssp.config import Goal
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.report import clipping, figures, formatting
from fedjax_ssp.report.activity import Activity
from fedjax_ssp.report.columns import column_rows
from fedjax_ssp.report.flow_section import flow_sections
from fedjax_ssp.report.page import Page, PageSection
from fedjax_ssp.report.regression_page import regression_sections
from fedjax_ssp.report.statistics_pages import curve_sections

_OPENING_JOBS = 8
_MAX_DEVICE_ROWS = 1000
_MAX_UNFOLDED_ROWS = 12
_TIMELINE_NOTE = (
    "What each device (client) was doing, with the fastest on top. Sending includes receiving. "
    "A fleet of more than 40 devices is sampled evenly."
)
_LEAD_NOTE = "A device's lead is how many updates it is ahead of the slowest device."
_REPLACEMENTS_NOTE = (
    "A device that is too far ahead does extra work. Its extra update is kept only if it lowers the loss."
)
_LOSS_NOTE = "Where the loss on held-out examples rises while the training loss falls, the model overfits."

_RATE_NOTE = "The rate that method.steer gave the fleet. A device whose own jobs overshoot trains at a lower one."


class RunLogs(NamedTuple):
    summary: Mapping[str, Any]
    metrics: figures.Rows
    activity: Activity
    by_device: figures.Rows
    curves: Mapping[str, Any]


def progress_sections(summary: Mapping[str, Any], metrics: figures.Rows) -> list[PageSection]:
    """Return the plots of a run's main score and of its losses."""
    drawable = [
        name
        for name in (summary["stopped_by"], *summary.get("scores", ()), "accuracy")
        if name not in ("time", "updates")
    ]
    score = next((name for name in drawable if metrics[-1].get(name) is not None), "loss")
    if "epsilon" in summary and all(row["loss"] is None for row in metrics):
        return [PageSection("Progress", "The sites keep their scores, since those would cost privacy.")]
    kept = summary.get("kept_time")
    if summary.get("own_trainers") and all(row[score] is None for row in metrics):
        sections = [PageSection("Progress", "The trainers have given no scores.")]
    else:
        progress = figures.progress({summary["method"]: [metrics]}, score, None, kept)
        sections = [PageSection("Progress", figure=("progress", progress))]
    if any(row.get("train_loss") is not None for row in metrics):
        sections.append(PageSection("Loss", _LOSS_NOTE, figure=("loss", figures.losses(metrics, kept))))
    if any(row.get("learning_rate") for row in metrics):
        note = _RATE_NOTE + " It is shown as a multiple of each trainer's own." * bool(summary.get("own_trainers"))
        sections.append(PageSection("Learning rate", note, figure=("rate", figures.learning_rates(metrics))))
    return sections


def regression_page(
    name: str, summary: Mapping[str, Any], curves: Mapping[str, Any], encoding: Encoding, config: str
) -> Page:
    sections = [
        *regression_sections(summary, curves),
        *flow_sections(curves.get("flow")),
        *_column_sections(encoding, curves.get("written", {})),
        PageSection("Configuration", text=config, folded=True),
    ]
    return Page(f"Regression {name}", sections)


def _column_sections(encoding: Encoding, written: Mapping[str, str] = {}) -> list[PageSection]:
    columns = column_rows(encoding, written)
    columns += [(name, f"left out: {why}") for name, why in encoding.tabular.left_out.items()]
    if not columns:
        return []
    return [PageSection("How the columns were read", text="\n".join(map(": ".join, columns)))]


def run_page(name: str, logs: RunLogs, encoding: Encoding, config: str) -> Page:
    summary = logs.summary
    activity = logs.activity
    activities = {summary["method"]: activity}
    opening = _opening_seconds([activity])
    sections = [
        PageSection(table=([], formatting.summary_rows(summary))),
        *progress_sections(summary, logs.metrics),
        *_device_score_sections(logs.by_device),
        *curve_sections(logs.curves),
        PageSection("Timeline", _TIMELINE_NOTE, figure=("timeline", figures.timelines(activities, opening))),
    ]
    if opening < activity.end:
        sections.append(
            PageSection("The whole run", figure=("timeline_whole", figures.timelines(activities, activity.end)))
        )
    if activity.lead_varies():
        sections.append(PageSection("Lead", _LEAD_NOTE, figure=("lead", figures.leads(activities))))
    if activity.kept or activity.rejected:
        sections.append(
            PageSection("Replacements", _REPLACEMENTS_NOTE, figure=("replacements", figures.replacements(activity)))
        )
    sections += [
        *clipping.sections(activity),
        *flow_sections(logs.curves.get("flow")),
        *_column_sections(encoding),
        _device_counts_section("Each device", activity),
        PageSection("Configuration", text=config, folded=True),
    ]
    return Page(f"Run {name}", sections)


def live_page(page: Page, sites: Mapping[str, str]) -> Page:
    """Return a run's page with the sites' states added. The browser reloads it while the run goes on."""
    first, *rest = page.sections
    return Page(
        page.title, [first, PageSection("Sites", table=(["Site", "State"], list(sites.items()))), *rest], reloads=True
    )


def _device_score_sections(by_device: figures.Rows) -> list[PageSection]:
    """Return the table of each device's scores and privacy spent, if there are any."""
    columns = list(by_device[0])[3:] if by_device else []
    if not (scores := [name for name in columns if any(row[name] is not None for row in by_device)]):
        return []
    rows = [
        [row["device"], *(formatting.number(row[name]) for name in ("examples", "steps"))]
        + [formatting.shown(name)(row[name]) for name in scores]
        for row in by_device[:_MAX_DEVICE_ROWS]
    ]
    table = ["Device", "Examples", "Steps", *map(formatting.score_title, scores)], rows
    note = "The saved model on each device's own test rows, as in by_device.csv. A few rows give a rough score."
    if by_device[0]["loss"] is None and scores == ["epsilon"]:
        return [PageSection("Privacy spent on each device", table=table, folded=len(rows) > _MAX_UNFOLDED_ROWS)]
    return [PageSection("Scores on each device", note, table, folded=len(rows) > _MAX_UNFOLDED_ROWS)]


def comparison_page(
    tables: Sequence[PageSection],
    manifest: Mapping[str, Any],
    curves: Mapping[str, Sequence[figures.Rows]],
    goal: Goal | None,
    activities: Mapping[str, Activity],
) -> Page:
    methods = manifest["methods"]
    first = f"Seed {manifest['seeds'][0]}."
    progress = figures.progress(curves, *goal) if goal else figures.progress(curves, "loss", None)
    sections = [*tables, PageSection("Progress", "Thin lines are the other seeds.", figure=("progress", progress))]
    if tuned := [method for method in methods if method["tuned"]]:
        keys = sorted({key for method in tuned for key in method["tuned"]})
        rows = [(key, *(method["tuned"].get(key, "") for method in tuned)) for key in keys]
        warnings = "\n".join(warning for method in tuned for warning in method["warnings"])
        sections.append(
            PageSection("Tuned values", table=(["Key", *(method["label"] for method in tuned)], rows), text=warnings)
        )
    if not activities:
        return Page("Comparison", sections)
    timelines = figures.timelines(activities, _opening_seconds(list(activities.values())))
    sections += [
        PageSection("Timelines", f"{first} {_TIMELINE_NOTE}", figure=("timeline", timelines)),
        PageSection("Lead", f"{first} {_LEAD_NOTE}", figure=("lead", figures.leads(activities))),
    ]
    for label, activity in activities.items():
        if activity.kept or activity.rejected or activity.clipped or activity.refused or activity.overshot:
            sections.append(_device_counts_section(f"Each device under {label}", activity))
    return Page("Comparison", sections)


def _opening_seconds(activities: Sequence[Activity]) -> float:
    """Return how much of the start a timeline shows: enough for a few of the slowest jobs."""
    end = max(activity.end for activity in activities)
    return min(end, _OPENING_JOBS * max(activity.slowest_job for activity in activities) or end)


def _device_counts_section(title: str, activity: Activity) -> PageSection:
    counts = (activity.updates, activity.kept, activity.rejected, activity.refused, activity.overshot)
    rows = [
        (
            f"{name} (faulty)" if name in activity.faulty else name,
            formatting.number(seconds),
            *(f"{count[name]:,}" for count in counts),
            *clipping.cells(activity, name),
        )
        for name, seconds in itertools.islice(activity.step_seconds.items(), _MAX_DEVICE_ROWS)
    ]
    note = f"The fastest {_MAX_DEVICE_ROWS:,} devices." if len(activity.step_seconds) > _MAX_DEVICE_ROWS else ""
    header = ["Device", "Step (s)", "Updates", "Kept", "Rejected", "Refused", "Overshot", *clipping.HEADINGS]
    return PageSection(title, note, table=(header, rows), folded=True)
