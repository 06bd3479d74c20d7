"""The pages of a run and of a comparison."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedjax_ssp.config import Goal
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.features import FEATURES
from fedjax_ssp.report import clipping, figures, formatting
from fedjax_ssp.report.activity import Activity
from fedjax_ssp.report.columns import column_rows
from fedjax_ssp.report.page import Page, Section
from fedjax_ssp.report.statistics_pages import curve_sections, regression_sections

_OPENING_JOBS = 8
_MAX_DEVICE_ROWS, _MAX_UNFOLDED_ROWS = 1000, 12
_TIMELINE_NOTE = "The fastest device is on top; of more than 40, an even sample is shown. Sending includes receiving."
_OWN_COLUMNS = {name: title for one in FEATURES for name, title in one.device_columns.items()}
_LOSS_NOTE = "Where the loss on held-out examples rises while the training loss falls, the model overfits."


class RunLogs(NamedTuple):
    summary: Mapping[str, Any]
    metrics: figures.Rows
    activity: Activity
    by_device: figures.Rows
    curves: Mapping[str, Any]


def progress_sections(summary: Mapping[str, Any], metrics: figures.Rows) -> list[Section]:
    drawable = [
        name
        for name in (summary["stopped_by"], *summary.get("scores", ()), "accuracy")
        if name not in ("time", "updates")
    ]
    score = next((name for name in drawable if metrics[-1].get(name) is not None), "loss")
    reason = next(filter(None, (one.why_no_scores(summary) for one in FEATURES)), None)
    if reason and all(row["loss"] is None for row in metrics):
        return [Section("Progress", reason)]
    kept = summary.get("kept_time")
    sections = [
        Section("Progress", figure=("progress", figures.progress({summary["method"]: [metrics]}, score, None, kept)))
    ]
    if any(row.get("train_loss") is not None for row in metrics):
        sections.append(Section("Loss", _LOSS_NOTE, figure=("loss", figures.losses(metrics, kept))))
    return sections


def regression_page(
    name: str, summary: Mapping[str, Any], curves: Mapping[str, Any], encoding: Encoding, config: str
) -> Page:
    sections = [
        *regression_sections(summary, curves),
        *_columns(encoding),
        Section("Configuration", text=config, folded=True),
    ]
    return Page(f"Regression {name}", sections)


def _columns(encoding: Encoding) -> list[Section]:
    columns = column_rows(encoding) + [(name, f"left out: {why}") for name, why in encoding.left_out.items()]
    return [Section("How the columns were read", text="\n".join(map(": ".join, columns)))] * bool(columns)


def run_page(name: str, logs: RunLogs, encoding: Encoding, config: str) -> Page:
    summary, activity = logs.summary, logs.activity
    alone, opening = {summary["method"]: activity}, _opening([activity])
    sections = [
        Section(table=([], formatting.summary_rows(summary))),
        *progress_sections(summary, logs.metrics),
        *_sites(logs.by_device),
        *curve_sections(logs.curves),
        Section("Timeline", _TIMELINE_NOTE, figure=("timeline", figures.timelines(alone, opening))),
    ]
    if opening < activity.end:
        sections.append(Section("The whole run", figure=("timeline_whole", figures.timelines(alone, activity.end))))
    if activity.lead_varies():
        sections.append(Section("Lead", figure=("lead", figures.leads(alone))))
    if activity.kept or activity.rejected:
        sections.append(Section("Replacements", figure=("replacements", figures.replacements(activity))))
    sections += [
        *clipping.sections(activity),
        *_columns(encoding),
        _devices("Each device", activity),
        Section("Configuration", text=config, folded=True),
    ]
    return Page(f"Run {name}", sections)


def live_page(page: Page, sites: Mapping[str, str]) -> Page:
    first, *rest = page.sections
    return Page(
        page.title, [first, Section("Sites", table=(["Site", "State"], list(sites.items()))), *rest], reloads=True
    )


def _sites(by_device: figures.Rows) -> list[Section]:
    if all(row["loss"] is None and _OWN_COLUMNS.keys().isdisjoint(row) for row in by_device):
        return []
    scores = [name for name in list(by_device[0])[3:] if any(row[name] is not None for row in by_device)]
    rows = [
        [row["device"], *(formatting.number(row[name]) for name in ("examples", "steps"))]
        + [formatting.shown(name)(row[name]) for name in scores]
        for row in by_device[:_MAX_DEVICE_ROWS]
    ]
    table = ["Device", "Examples", "Steps", *map(formatting.score_title, scores)], rows
    note = "The saved model on each device's own test rows, as in by_device.csv. A few rows give a rough score."
    if by_device[0]["loss"] is None and len(scores) == 1 and scores[0] in _OWN_COLUMNS:
        return [Section(_OWN_COLUMNS[scores[0]], table=table, folded=len(rows) > _MAX_UNFOLDED_ROWS)]
    return [Section("Scores on each device", note, table, folded=len(rows) > _MAX_UNFOLDED_ROWS)]


def comparison_page(
    tables: Sequence[Section],
    manifest: Mapping[str, Any],
    curves: Mapping[str, Sequence[figures.Rows]],
    goal: Goal | None,
    activities: Mapping[str, Activity],
) -> Page:
    methods, first = manifest["methods"], f"Seed {manifest['seeds'][0]}."
    progress = figures.progress(curves, *goal) if goal else figures.progress(curves, "loss", None)
    sections = [*tables, Section("Progress", "Thin lines are the other seeds.", figure=("progress", progress))]
    if tuned := [method for method in methods if method["tuned"]]:
        keys = sorted({key for one in tuned for key in one["tuned"]})
        rows = [(key, *(one["tuned"].get(key, "") for one in tuned)) for key in keys]
        warnings = "\n".join(warning for method in tuned for warning in method["warnings"])
        sections.append(Section("Tuned values", table=(["Key", *(one["label"] for one in tuned)], rows), text=warnings))
    if not activities:
        return Page("Comparison", sections)
    timelines = figures.timelines(activities, _opening(list(activities.values())))
    sections += [
        Section("Timelines", f"{first} {_TIMELINE_NOTE}", figure=("timeline", timelines)),
        Section("Lead", first, figure=("lead", figures.leads(activities))),
    ]
    for label, activity in activities.items():
        if activity.kept or activity.rejected or activity.scaled or activity.refused:
            sections.append(_devices(f"Each device under {label}", activity))
    return Page("Comparison", sections)


def _opening(activities: Sequence[Activity]) -> float:
    end = max(activity.end for activity in activities)
    return min(end, _OPENING_JOBS * max(activity.slowest_job for activity in activities) or end)


def _devices(title: str, activity: Activity) -> Section:
    counts = (activity.updates, activity.kept, activity.rejected, activity.refused)
    rows = [
        (
            f"{name} ({activity.marks[name]})" if name in activity.marks else name,
            formatting.number(seconds),
            *(f"{count[name]:,}" for count in counts),
            *clipping.cells(activity, name),
        )
        for name, seconds in itertools.islice(activity.step_seconds.items(), _MAX_DEVICE_ROWS)
    ]
    note = f"The fastest {_MAX_DEVICE_ROWS:,} devices." if len(activity.step_seconds) > _MAX_DEVICE_ROWS else ""
    header = ["Device", "Step (s)", "Updates", "Kept", "Rejected", "Refused", *clipping.HEADINGS]
    return Section(title, note, table=(header, rows), folded=True)
