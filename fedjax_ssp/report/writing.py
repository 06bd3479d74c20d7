"""Writes a run folder's `report.html` and its figures."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.report.activity import read_activity
from fedjax_ssp.storage.folder import RunFolder, read_json, refuse_links, write_atomically, writing
from fedjax_ssp.storage.journal import read_metrics

if TYPE_CHECKING:
    from fedjax_ssp.report.pages import Page


def write_run_report(folder: RunFolder) -> None:
    from fedjax_ssp.report.pages import run_page  # Matplotlib is slow to import

    manifest = folder.read_manifest()
    if not folder.summary.exists():
        raise InputError(f"{folder.path}: the run has not reached its stop; run its train command again")
    summary = read_json(folder.summary)
    folder.refuse_links()
    with blaming(f"{folder.events}: damaged, or its summary.json is"):
        activity, metrics = read_activity(folder.events, manifest, summary), read_finished_metrics(folder, summary)
    with blaming(f"{folder.path}: its logs are damaged"):
        page = run_page(folder.path.name, summary, metrics, activity, folder.config.read_text(encoding="utf-8"))
    write_page(folder.path, page)


def read_finished_metrics(folder: RunFolder, summary: dict[str, Any]) -> list[dict[str, Any]]:
    rows = read_metrics(folder.metrics)
    if not rows or rows[-1].get("time") != summary["time"]:
        raise InputError(f"{folder.metrics}: cut short, since it ends before the run's stop")
    return rows


def write_page(folder: Path, page: "Page") -> None:
    refuse_links([folder / "figures"])
    with writing(folder):
        (folder / "figures").mkdir(exist_ok=True)
    for name, svg in page.figures.items():
        write_atomically(folder / "figures" / f"{name}.svg", svg)
    write_atomically(folder / "report.html", page.html)
