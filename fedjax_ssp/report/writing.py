"""Writes a run folder's `report.html` and its figures."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedjax_ssp.errors import InputError
from fedjax_ssp.report.activity import read_activity
from fedjax_ssp.storage.folder import RunFolder, read_json, write_atomically
from fedjax_ssp.storage.journal import read_metrics

if TYPE_CHECKING:
    from fedjax_ssp.report.pages import Page


def write_run_report(folder: RunFolder) -> None:
    from fedjax_ssp.report.pages import run_page  # Matplotlib is slow to import

    manifest = folder.read_manifest()
    if not folder.summary.exists():
        raise InputError(f"{folder.path}: the run has not reached its stop; run its train command again")
    summary = read_json(folder.summary)
    try:
        activity = read_activity(folder.events, manifest, summary)
        metrics, config = read_metrics(folder.metrics), folder.config.read_text(encoding="utf-8")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder.path}: its logs are damaged: {error}") from error
    write_page(folder.path, run_page(folder.path.name, summary, metrics, activity, config))


def write_page(folder: Path, page: "Page") -> None:
    (folder / "figures").mkdir(exist_ok=True)
    for name, svg in page.figures.items():
        write_atomically(folder / "figures" / f"{name}.svg", svg)
    write_atomically(folder / "report.html", page.html)
