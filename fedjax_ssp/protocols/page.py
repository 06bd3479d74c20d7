"""A protocol's one report, from the files in its folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedjax_ssp.analysis import folders
from fedjax_ssp.analysis.description_page import description_sections
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.disclosure.studies import DESCRIBE, EVALUATE, REGRESSION
from fedjax_ssp.errors import as_input_error
from fedjax_ssp.protocols.methods import methods, outcome
from fedjax_ssp.protocols.record import AnalysisRecord, Record
from fedjax_ssp.report.flow_section import flow_sections
from fedjax_ssp.report.page import Page, PageSection
from fedjax_ssp.report.regression_page import sections_of_folder
from fedjax_ssp.report.statistics_pages import read_validation_page
from fedjax_ssp.report.writing import write_page
from fedjax_ssp.storage.flow import read_flow
from fedjax_ssp.storage.folder import RunFolder, read_json

_KINDS = {DESCRIBE.name: "description", REGRESSION.name: "regression", EVALUATE.name: "validation"}


def write_protocol_report(folder: Path) -> None:
    record = Record.read(folder)
    with as_input_error(f"{folder}: its results are damaged"):
        page = _page(record, folder)
    write_page(folder, page)


def _page(record: Record, folder: Path) -> Page:
    finished = [analysis for analysis in record.analyses if analysis.is_finished]
    summaries = {analysis.name: _summary(analysis, folder / analysis.name) for analysis in finished}
    named = {str(site) for summary in summaries.values() for site in summary.get("sites", ())} - {ALL}
    sites = natural_order(record.sites or named)
    heading = record.heading
    about_methods = methods(record, sites, summaries)
    sections = [
        PageSection(note=heading.purpose, table=([], _facts(record, sites))),
        PageSection("Methods", about_methods[0]),
        PageSection(note=about_methods[1]),
        PageSection("Analyses", table=_contents(record, summaries)),
    ]
    # The first analysis's flow is the study's. Another analysis shows its own only if that differs.
    flows = {analysis.name: read_flow(folder / analysis.name) for analysis in finished}
    first = next(iter(flows), None)
    if first and (chart := flow_sections(flows[first])):
        sections += [chart[0]._replace(note=f"These are the rows of {first}. {chart[0].note}"), *chart[1:]]
    for number, analysis in enumerate(record.analyses, 1):
        note = "" if analysis.is_finished else "This analysis is not finished."
        sections.append(PageSection(f"{number}. {analysis.name}", note, is_chapter=True))
        if analysis.is_finished:
            own = _sections(analysis, folder / analysis.name)
            sections += _as_chapter(own, number, has_own_flow=flows[analysis.name] != flows[str(first)])
    return Page(heading.title, sections)


def _facts(record: Record, sites: list[str]) -> list[list[str]]:
    outcomes = dict.fromkeys(filter(None, (outcome(analysis.config) for analysis in record.analyses)))
    facts = {
        "Investigator": record.heading.investigator,
        "Outcomes" if len(outcomes) > 1 else "Outcome": "; ".join(outcomes),
        "Sites": ", ".join(sites),
        "Absent sites": ", ".join(site for site in record.invited if site not in sites),
        "Approved until" if record.is_served else "A rehearsal of a plan that expires": str(record.heading.expires),
    }
    return [[name, value] for name, value in facts.items() if value]


def _contents(record: Record, summaries: Mapping[str, Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            f"{number}. {analysis.name}",
            _KINDS[analysis.kind],
            outcome(analysis.config) or "",
            "finished" if analysis.name in summaries else "not finished",
        ]
        for number, analysis in enumerate(record.analyses, 1)
    ]
    return ["Analysis", "Kind", "Outcome", "State"], rows


def _summary(analysis: AnalysisRecord, folder: Path) -> dict[str, Any]:
    """Return an analysis's summary, with the names of its sites under `sites`."""
    if analysis.kind != REGRESSION.name:
        return read_json(folder / (folders.DESCRIPTION if analysis.kind == DESCRIBE.name else folders.VALIDATION))
    run = RunFolder(folder)
    sites = run.read_manifest()["devices"]
    return read_json(run.summary) | {"sites": sites if len(sites) > 1 else []}


def _sections(analysis: AnalysisRecord, folder: Path) -> list[PageSection]:
    if analysis.kind == REGRESSION.name:
        return [*sections_of_folder(RunFolder(folder)), *flow_sections(read_flow(folder))]
    if analysis.kind == EVALUATE.name:
        return list(read_validation_page(folder).sections)
    return description_sections(folder)


def _as_chapter(sections: list[PageSection], number: int, has_own_flow: bool) -> Iterator[PageSection]:
    """Yield an analysis's sections, with names for its figures that no other analysis has."""
    for section in sections:
        is_flow = section.title.startswith("Flow of rows")
        if is_flow and not has_own_flow:
            continue
        figure = section.figure and (f"{number}-{section.figure[0]}", section.figure[1])
        yield section._replace(figure=figure, folded=section.folded or is_flow)
