"""The report of a comparison."""

from typing import TYPE_CHECKING

from fedjax_ssp.report.writing import write_page
from fedjax_ssp.storage.folder import RunFolder, read_json
from fedjax_ssp.studies.standings import Standings
from fedjax_ssp.studies.verdict import verdict

if TYPE_CHECKING:  # Matplotlib is slow to import
    from fedjax_ssp.report.pages import Page


def write_report(standings: Standings) -> None:
    write_page(standings.path, comparison_page(standings))


def comparison_page(standings: Standings) -> "Page":
    from fedjax_ssp.report import pages
    from fedjax_ssp.report.activity import read_activity

    first_runs = {
        method["label"]: RunFolder(standings.path / method["folder"] / f"seed-{standings.manifest['seeds'][0]}")
        for method in standings.manifest["methods"]
        if method["label"] not in standings.references
    }
    activities = {
        label: read_activity(folder.events, folder.read_manifest(), read_json(folder.summary))
        for label, folder in first_runs.items()
    }
    curves = {label: [run.metrics for run in standings.outcomes if run.method == label] for label in standings.labels}
    tables = [pages.PageSection(note=standings.caption(), table=standings.table(), text="\n".join(verdict(standings)))]
    if sites := standings.site_table():
        tables.append(pages.PageSection("Each site", standings.site_caption(), sites))
    return pages.comparison_page(tables, standings.manifest, curves, standings.goal, activities)
