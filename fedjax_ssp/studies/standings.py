"""A finished comparison, read back from its folder: the table, `comparison.csv` and the page."""

import csv
import io
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from fedjax_ssp.errors import blaming
from fedjax_ssp.report import formatting
from fedjax_ssp.report.writing import read_finished_metrics, write_page
from fedjax_ssp.scoring.scorer import REWEIGHTED
from fedjax_ssp.storage.folder import RunFolder, read_json, write_atomically
from fedjax_ssp.text import as_spreadsheet_text

MANIFEST = "comparison.json"
NOT_REACHED = "not reached"
_TO_TARGET = ("time_to_target", "bytes_to_target", "steps_to_target")
_FINAL = ("accuracy", "slowest_quarter_accuracy", "loss", "time", "updates", "bytes_up", "bytes_down", "utilisation")


class Outcome(NamedTuple):
    method: str
    seed: int
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]

    def figures(self, target: float | None) -> dict[str, Any]:
        """What it took to reach the target is infinite if it was not reached."""
        row = next((row for row in self.metrics if target is not None and row["accuracy"] >= target), None)
        costs = (row["time"], row["bytes_up"] + row["bytes_down"], row["steps"]) if row else (math.inf,) * 3
        return dict(zip(_TO_TARGET, costs, strict=True)) | {key: self.summary[key] for key in (*_FINAL, "stopped_by")}


@dataclass(frozen=True)
class Standings:
    path: Path
    manifest: dict[str, Any]
    outcomes: list[Outcome]

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest, outcomes = read_json(path / MANIFEST), []
        with blaming(f"{path / MANIFEST}: damaged, or a summary.json is"):
            for method in manifest["methods"]:
                for seed in manifest["seeds"]:
                    folder = RunFolder(path / method["folder"] / f"seed-{seed}")
                    summary = read_json(folder.summary)
                    outcomes.append(Outcome(method["label"], seed, read_finished_metrics(folder, summary), summary))
        return cls(path, manifest, outcomes)

    @property
    def labels(self) -> list[str]:
        return [method["label"] for method in self.manifest["methods"]]

    @property
    def target(self) -> float | None:
        if self.manifest["target"] is not None or self.outcomes[0].summary["accuracy"] is None:
            return self.manifest["target"]
        sound = [outcome for outcome in self.outcomes if outcome.summary["stopped_by"] != "diverged"] or self.outcomes
        return min(max(row["accuracy"] for row in outcome.metrics) for outcome in sound)

    def values(self, label: str, figure: str) -> list[Any]:
        target = self.target
        return [outcome.figures(target)[figure] for outcome in self.outcomes if outcome.method == label]

    def caption(self) -> str:
        seeds = f"Median and range over seeds {', '.join(map(str, self.manifest['seeds']))}."
        for failure, reason in formatting.FAILURES.items():
            if count := sum(outcome.summary["stopped_by"] == failure for outcome in self.outcomes):
                seeds += f" {count} of {len(self.outcomes)} runs were stopped by {reason}."
        if self.target is None:
            return seeds
        if self.outcomes[0].summary.get("slowest_quarter_data") == REWEIGHTED:
            seeds += f" The slowest quarter is scored on {REWEIGHTED}, and not on their own data."
        chosen = "" if self.manifest["target"] else ", the highest that every run reached"
        return f"Target: {formatting.percent(self.target)} accuracy{chosen}. {seeds}"

    def table(self) -> tuple[list[str], list[list[str]]]:
        columns: dict[str, tuple[str, Callable[[float], str]]] = {
            "Seconds to target": ("time_to_target", formatting.number),
            "MB to target": ("bytes_to_target", lambda count: formatting.number(count / 1e6)),
            "Steps to target": ("steps_to_target", lambda count: f"{count:,.0f}"),
            "Final accuracy": ("accuracy", formatting.percent),
            "Slowest quarter": ("slowest_quarter_accuracy", formatting.percent),
        }
        if self.target is None:
            columns = {"Final loss": ("loss", formatting.number)}
        rows = [
            [label, *(median_and_range(self.values(label, figure), show) for figure, show in columns.values())]
            for label in self.labels
        ]
        return ["Method", *columns], rows

    def write_csv(self) -> None:
        text, target = io.StringIO(), self.target
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["method", "seed", "target", *self.outcomes[0].figures(target)])
        for outcome in self.outcomes:
            cells = [NOT_REACHED if value == math.inf else value for value in outcome.figures(target).values()]
            cells = cells if target is not None else [None] * len(_TO_TARGET) + cells[len(_TO_TARGET) :]
            writer.writerow([as_spreadsheet_text(outcome.method), outcome.seed, target, *cells])
        write_atomically(self.path / "comparison.csv", text.getvalue())

    def write_report(self) -> None:
        from fedjax_ssp.report import pages
        from fedjax_ssp.report.activity import read_activity

        first_runs = {
            method["label"]: RunFolder(self.path / method["folder"] / f"seed-{self.manifest['seeds'][0]}")
            for method in self.manifest["methods"]
        }
        activities = {
            label: read_activity(folder.events, folder.read_manifest(), read_json(folder.summary))
            for label, folder in first_runs.items()
        }
        curves = {label: [run.metrics for run in self.outcomes if run.method == label] for label in self.labels}
        page = pages.comparison_page(self.caption(), self.table(), self.manifest, curves, self.target, activities)
        write_page(self.path, page)


def median_and_range(values: Sequence[float | None], show: Callable[[float], str]) -> str:
    """Runs that missed the target count, as infinitely late."""
    known = sorted(value for value in values if value is not None)
    if not known:
        return "-"

    def cell(value: float) -> str:
        return NOT_REACHED if value == math.inf else show(value)

    median, lacking = cell(statistics.median(known)), len(values) - len(known)
    spread = "" if known[0] == known[-1] else f" ({cell(known[0])} to {cell(known[-1])})"
    return median + spread + (f", none in {lacking}" if lacking else "")
