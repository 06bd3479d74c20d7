"""Writes a run folder's `report.html` and its figures."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedjax_ssp.config import EXACT_FIT
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.report.activity import read_activity
from fedjax_ssp.storage.folder import RunFolder, read_by_device, read_json, refuse_links, write_atomically, writing
from fedjax_ssp.storage.metrics import read_metrics

if TYPE_CHECKING:
    from fedjax_ssp.report.page import Page


def write_run_report(folder: RunFolder) -> None:
    write_page(folder.path, read_run_page(folder))


def read_run_page(folder: RunFolder) -> "Page":
    """Return the page of a finished run or regression, from the files in its folder."""
    from fedjax_ssp.report.pages import RunLogs, regression_page, run_page  # Matplotlib is slow to import

    manifest = folder.read_manifest()
    if not folder.summary.exists():
        raise InputError(f"{folder.path}: the run has not reached its stop; run its train command again")
    summary = read_json(folder.summary)
    folder.refuse_links()
    if summary.get("method") == EXACT_FIT:
        with as_input_error(f"{folder.path}: its logs are damaged"):
            return regression_page(
                folder.path.name,
                summary,
                read_json(folder.curves),
                manifest["encoding"],
                folder.config.read_text("utf-8"),
            )
    with as_input_error(f"{folder.events}: damaged, or its summary.json is"):
        activity = read_activity(folder.events, manifest, summary)
        metrics = read_finished_metrics(folder, summary)
    curves = read_json(folder.curves) if folder.curves.exists() else {}
    with as_input_error(f"{folder.path}: its logs are damaged"):
        logs = RunLogs(summary, metrics, activity, read_by_device(folder), curves)
        return run_page(folder.path.name, logs, manifest["encoding"], folder.config.read_text(encoding="utf-8"))


def read_finished_metrics(folder: RunFolder, summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of `metrics.csv`. Raise `InputError` if they end before the run's stop."""
    rows = read_metrics(folder.metrics)
    if not rows or rows[-1].get("time") != summary["time"]:
        raise InputError(f"{folder.metrics}: cut short, since it ends before the run's stop")
    return rows


def write_live_report(folder: RunFolder, logs: dict[str, Any], sites: dict[str, str]) -> None:
    """Write the page of a run that is in progress. `logs` has the fields of `RunLogs` that are not yet on the disk."""
    from fedjax_ssp.report.pages import RunLogs, live_page, run_page

    manifest = folder.read_manifest()
    run_logs = RunLogs(**logs, activity=read_activity(folder.events, manifest, logs["summary"]))
    write_page(
        folder.path,
        live_page(run_page(folder.path.name, run_logs, manifest["encoding"], folder.config.read_text("utf-8")), sites),
    )


def write_page(folder: Path, page: "Page") -> None:
    refuse_links([folder / "figures"])
    with writing(folder):
        (folder / "figures").mkdir(exist_ok=True)
    with as_input_error(f"{folder}: its logs are damaged"):
        html, drawings = page.render()
    for name, svg in drawings.items():
        write_atomically(folder / "figures" / f"{name}.svg", svg)
    write_atomically(folder / "report.html", html)
