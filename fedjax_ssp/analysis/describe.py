"""`describe`: Table 1, the survival curves and the log-rank test, from each site's description of its table."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from fedjax_ssp.analysis import description_survival as survival
from fedjax_ssp.analysis import folders, table_one
from fedjax_ssp.analysis.ask import Analysis, Ask
from fedjax_ssp.analysis.description import DESCRIPTION, Descriptions, differences_between, with_agreed_numbers
from fedjax_ssp.analysis.description_groups import Cohort, ExactRows, group_labels, groups_of
from fedjax_ssp.analysis.description_levels import with_lent_labels, with_matching_levels
from fedjax_ssp.analysis.paper_table import PaperTable, paper_table
from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.differences import Difference
from fedjax_ssp.data.flow import Flow, by_criterion, flow_rows, ineligible_rows
from fedjax_ssp.data.tables.schema.agreement import require_event_codes
from fedjax_ssp.disclosure import studies
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name
from fedjax_ssp.report.writing import write_page
from fedjax_ssp.storage.flow import write_flow
from fedjax_ssp.storage.folder import FORMAT_VERSION, locked, write_atomically, write_csv, write_json

NO_CURVE = "There is no survival curve, since the sites have too few people or events."
_log = logging.getLogger(__name__)


class Described(NamedTuple):
    """The result of `describe`."""

    sites: Descriptions
    findings: list[Difference]  # where the sites differ
    rows: table_one.TableOne
    for_paper: PaperTable
    survival_notes: list[str]  # the log-rank test, and which curves there are not


class LocalRows(NamedTuple):
    """What local files add to the sites' descriptions."""

    exact: ExactRows
    emptied: dict[str, Flow]  # of each site that `data.where` has left no row


class _Survival(NamedTuple):
    curves: dict[str | None, dict[str, Any]]  # by group and site; the group of all the rows is None
    log_rank: survival.LogRank
    notes: list[str]


def _run(ask: Ask[LocalRows | None], config: Config) -> Described:
    """Ask each site for its description, and make Table 1 of them."""
    sites = with_agreed_numbers(with_matching_levels(ask.each(DESCRIPTION), config))
    about_sites = ask.about_sites()
    _require_a_table(sites, config)
    min_cell_size = config.privacy.smallest_cell
    by = column_name(config.data.by or "")
    local = ask.subject or LocalRows({}, {})
    everyone = Cohort(sites, local.exact)
    labels = group_labels(by, sites)
    groups = groups_of(everyone, labels)
    if by and not groups:
        raise InputError(f"data.by: no site has {min_cell_size} people with the same value of {by}")

    entries = table_one.entries(everyone, groups, config)
    over_time = _survival(everyone, groups, labels, config)
    for_paper = paper_table(entries, sites, groups, config)
    findings = differences_between(with_lent_labels(sites))
    described = Described(sites, findings, table_one.csv_rows(entries), for_paper, over_time.notes)
    if ask.out:
        from fedjax_ssp.analysis.description_page import description_page  # Matplotlib is slow to import

        flows = _flows(sites, config) | local.emptied
        summary = _summary(described, entries, over_time, flows, config) | about_sites
        with locked(ask.out):
            write_json(ask.out / folders.DESCRIPTION, summary)
            write_flow(ask.out, flow_rows(flows))
            write_csv(ask.out / folders.TABLE_ONE, described.rows)
            write_atomically(ask.out / folders.PAPER_TABLE, for_paper.as_csv())
            _replace(ask.out / folders.CURVES, survival.curve_rows(over_time.curves))
            _replace(ask.out / folders.TESTS, [over_time.log_rank.test] if over_time.log_rank.test else [])
            keys = tomli_w.dumps(config.model_dump(exclude_unset=True, exclude_none=True))
            write_page(ask.out, description_page(ask.out, sites, described.findings, entries, keys))
    return described


def _require_a_table(sites: Descriptions, config: Config) -> None:
    if not any(sites.values()):
        people = config.privacy.smallest_cell
        raise InputError(f"privacy.smallest_cell: no site has {people} people, so nothing can be disclosed")
    if table_one.ALL in sites and len(sites) > 1:
        raise InputError(f"a site is called {table_one.ALL}, as the whole is in {folders.TABLE_ONE}. Rename it.")
    require_event_codes([description.event_codes for description in sites.values() if description], config.data)


def _flows(sites: Descriptions, config: Config) -> dict[str, Flow]:
    flows = {
        site: Flow(by_criterion(config.data.where, answer.ineligible), answer.table.rows, answer.is_rounded)
        for site, answer in sites.items()
        if answer
    }
    # A site that is too small to say how many rows it has makes the whole approximate.
    return flows | {site: Flow({}, 0, is_rounded=True) for site, answer in sites.items() if not answer}


def _survival(everyone: Cohort, groups: dict[str, Cohort], labels: dict[str, str], config: Config) -> _Survival:
    """Return the curves of all the rows and of each group, and the test between the groups."""
    result = _Survival({}, survival.LogRank(None, []), [])
    if not config.data.time_column:
        return result
    result.curves[None] = survival.curves_of(everyone)
    result.curves.update({name: survival.curves_of(group) for name, group in groups.items()})
    if groups:
        result = result._replace(log_rank=survival.log_rank(everyone.sites, labels))
        result.notes.extend(
            survival.log_rank_in_words(result.log_rank, len(everyone.sites) > 1, config.privacy.smallest_cell)
        )
    if table_one.ALL not in result.curves[None]:
        result.notes.append(NO_CURVE)
        _log.warning(NO_CURVE)
    if lacking := [name for name in groups if table_one.ALL not in result.curves[name]]:
        result.notes.append(f"Too few people or events for a curve: {', '.join(lacking)}.")
    return result


def _replace(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write the rows, or with none remove the file of an earlier result."""
    path.unlink(missing_ok=True)
    if rows:
        write_csv(path, rows)


def _summary(
    described: Described, entries: list[table_one.Entry], over_time: _Survival, flows: dict[str, Flow], config: Config
) -> dict[str, Any]:
    """Return the content of `description.json`."""
    answers = [description for description in described.sites.values() if description]
    left_out = ineligible_rows(flows, config.data.where)
    labels = {entry.column: entry.label for entry in entries}
    return {
        "format_version": FORMAT_VERSION,
        "sites": list(described.sites),
        "rows_read": sum(description.table.rows for description in answers) + sum(left_out.values()),
        "rows_left_out": left_out,  # but for those of a site that is too small to say how many it has
        "counts_rounded": any(description.is_rounded for description in answers),
        "sites_too_small": [site for site, description in described.sites.items() if not description],
        "differences": [finding._asdict() for finding in described.findings],
        "columns_left_out": list(
            dict.fromkeys(f"{column}: {why}" for answer in answers for column, why in answer.table.left_out.items())
        ),
        "smallest_cell": config.privacy.smallest_cell,
        "by": labels.get(column_name(config.data.by or "")),
        "time_column": labels.get(column_name(config.data.time_column or "")),
        "log_rank_incomplete_at": over_time.log_rank.incomplete_sites,
        "survival_notes": over_time.notes,
        "paper_table": described.for_paper._asdict(),
    }


DESCRIBE = Analysis(studies.DESCRIBE.name, (DESCRIPTION,), _run)
