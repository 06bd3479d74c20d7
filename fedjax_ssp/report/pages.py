"""The pages of a run and of a comparison. Each is one file that loads nothing."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from fedjax_ssp.report import figures, formatting
from fedjax_ssp.report.activity import Activity

_OPENING_JOBS = 8
_MAX_DEVICE_ROWS = 1000
_TIMELINE_NOTE = "The fastest device is on top; of more than 40, an even sample is shown. Sending includes receiving."

Table = tuple[Sequence[str], Sequence[Sequence[Any]]]


class Page(NamedTuple):
    html: str
    figures: dict[str, str]


class Section(NamedTuple):
    title: str = ""
    note: str = ""
    table: Table | None = None
    figure: tuple[str, str] | None = None  # a file name, and SVG
    text: str = ""
    folded: bool = False


def run_page(name: str, summary: Mapping[str, Any], metrics: figures.Rows, activity: Activity, config: str) -> Page:
    method = summary["method"]
    alone, opening = {method: activity}, _opening([activity])
    sections = [
        Section(table=([], formatting.summary_rows(summary))),
        Section("Progress", figure=("progress", figures.progress({method: [metrics]}, None))),
        Section("Timeline", _TIMELINE_NOTE, figure=("timeline", figures.timelines(alone, opening))),
    ]
    if opening < activity.end:
        sections.append(Section("The whole run", figure=("timeline_whole", figures.timelines(alone, activity.end))))
    sections.append(Section("Lead", figure=("lead", figures.leads(alone))))
    if activity.kept or activity.rejected:
        sections.append(Section("Replacements", figure=("replacements", figures.replacements(activity))))
    sections += [_devices("Each device", activity), Section("Configuration", text=config, folded=True)]
    return _render(f"Run {name}", sections)


def comparison_page(
    caption: str,
    table: Table,
    manifest: Mapping[str, Any],
    curves: Mapping[str, Sequence[figures.Rows]],
    target: float | None,
    activities: Mapping[str, Activity],
) -> Page:
    methods, first = manifest["methods"], f"Seed {manifest['seeds'][0]}."
    sections = [
        Section(note=caption, table=table),
        Section("Progress", "Thin lines are the other seeds.", figure=("progress", figures.progress(curves, target))),
    ]
    if tuned := [method for method in methods if method["tuned"]]:
        rows = [(one["label"], ", ".join(f"{key} = {value}" for key, value in one["tuned"].items())) for one in tuned]
        warnings = "\n".join(warning for method in tuned for warning in method["warnings"])
        sections.append(Section("Tuned values", table=([], rows), text=warnings))
    timelines = figures.timelines(activities, _opening(list(activities.values())))
    sections += [
        Section("Timelines", f"{first} {_TIMELINE_NOTE}", figure=("timeline", timelines)),
        Section("Lead", first, figure=("lead", figures.leads(activities))),
    ]
    for label, activity in activities.items():
        if activity.kept or activity.rejected:
            sections.append(_devices(f"Each device's replacements under {label}", activity))
    return _render("Comparison", sections)


def _opening(activities: Sequence[Activity]) -> float:
    end = max(activity.end for activity in activities)
    return min(end, _OPENING_JOBS * max(activity.slowest_job for activity in activities) or end)


def _devices(title: str, activity: Activity) -> Section:
    counts = (activity.updates, activity.kept, activity.rejected, activity.refused)
    rows = [
        (name, formatting.number(seconds), *(f"{count[name]:,}" for count in counts))
        for name, seconds in itertools.islice(activity.step_seconds.items(), _MAX_DEVICE_ROWS)
    ]
    note = f"The fastest {_MAX_DEVICE_ROWS:,} devices." if len(activity.step_seconds) > _MAX_DEVICE_ROWS else ""
    header = ["Device", "Step (s)", "Updates", "Kept", "Rejected", "Refused"]
    return Section(title, note, table=(header, rows), folded=True)


def _render(title: str, sections: Sequence[Section]) -> Page:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fedjax_ssp.report", "."), autoescape=True)
    html = templates.get_template("page.html.jinja").render(title=title, sections=sections)
    return Page(html, dict(section.figure for section in sections if section.figure))
