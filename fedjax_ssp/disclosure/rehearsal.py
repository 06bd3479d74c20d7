"""A rehearsal is a run on local files that name their sites. It reports what those sites would refuse if real."""

import logging
from collections.abc import Container, Mapping, Sequence

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.copies import COPIES
from fedjax_ssp.data.dataset import MAX_SITES, Dataset
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.consent import MIN_CELL_SIZE, Consent
from fedjax_ssp.data.tables.schema.public import listed_in
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.data.tables.spelling import is_among
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.exclusions import remaining_rows
from fedjax_ssp.disclosure.groups import followed_in, has_small_count
from fedjax_ssp.disclosure.protocols import must_all_round
from fedjax_ssp.disclosure.regression import rare_levels, unnamed_level_refusal
from fedjax_ssp.disclosure.site_file import rare_label_refusal, unnameable_labels
from fedjax_ssp.disclosure.survival import log_rank_concern
from fedjax_ssp.disclosure.tables import SiteTable

_MAX_LOGGED = 10
_log = logging.getLogger(__name__)


def sites_in(data: Dataset) -> dict[str, OwnRows]:
    """Return the rows of each site that a table names, or nothing if its devices could not be real sites."""
    names = data.device_names() or []
    if not data.is_table or len(names) > MAX_SITES:
        return {}
    return {name: OwnRows(data, np.flatnonzero(data.train.device == name)) for name in names}


def min_cell_size_at_sites(config: Config) -> int:
    """Return the minimum cell size that real sites would apply. A config cannot lower it."""
    return max(MIN_CELL_SIZE, config.privacy.smallest_cell)


def refusals_to_start(sites: Mapping[str, OwnRows], config: Config, encoding: Encoding | None) -> list[str]:
    """Return why sites would refuse to disclose anything about their tables. For `describe`, `encoding` is None."""
    if not sites or config.privacy.level == "example":  # under DP-SGD, no refusal depends on the rows
        return []
    refusals = []
    for column in next(iter(sites.values())).data.tabular.unread_ids:
        outcome = "refuse the fit" if config.is_exact_fit else f"take {column} for its people"
        refusals.append(f"A site would {outcome}, until it joins with --group-column {column} or --group-column none.")
    min_cell_size = min_cell_size_at_sites(config)
    listed = listed_in(config) if encoding else {}
    names_each_label = encoding and encoding.classes and not config.data.positive
    for site, rows in sites.items():
        people = People(rows.ids, min_cell_size)
        if (encoding or config.data.where) and people.total(len(rows.rows)) < min_cell_size:
            refusals.append(f"Site {site!r} would refuse: it has fewer than {min_cell_size} people.")
        elif names_each_label and unnameable_labels(rows.data.train.y[rows.rows], people, config, Consent()):
            refusals.append(f"Site {site!r} would refuse: {rare_label_refusal(config)}")
        for column in _possible_ids(rows, listed):
            refusals.append(
                f"Site {site!r} would refuse: the column {column} has so many values that they could be people's "
                f"ids. It would need --allow-column {column}."
            )
    return refusals


def _possible_ids(rows: OwnRows, listed: Container[str]) -> list[str]:
    """Return the columns of categories that a site would take for ids, if no column is known to identify people."""
    data = rows.data
    if rows.ids is not None and data.group_column != COPIES:
        return []
    return [
        column
        for place, column in enumerate(data.tabular.names or ())
        if column in data.tabular.categories
        and column not in listed
        and Consent().could_be_ids(column, data.train.x[rows.rows, place])
    ]


def findings_on_levels(tables: Mapping[str, SiteTable], config: Config) -> list[str]:
    """Return what rare levels would mean for a regression."""
    findings = []
    for column in next(iter(tables.values())).data.tabular.categories:
        named = [level for table in tables.values() for level in table.named_levels(column)]
        if any(not is_among(level, named) for table in tables.values() for level in table.rare_levels(column)):
            findings.append(f"The fit would stop. {unnamed_level_refusal(column)}")
    for site, table in tables.items():
        if rare := rare_levels(table):
            findings.append(
                f"Site {site!r} would need its officer's approval, or --allow-small-cells, since few of its people "
                f"have {'; '.join(rare[:_MAX_LOGGED])}."
            )
    return findings


def findings_on_log_rank(tables: Mapping[str, SiteTable], config: Config) -> list[str]:
    """Return which sites would not send their log-rank sums automatically."""
    return [
        f"Site {site!r} would need its officer's approval, or --allow-small-cells, since few people are behind its "
        "log-rank sums."
        for site, table in tables.items()
        if log_rank_concern(followed_in(table), min_cell_size_at_sites(config))
    ]


def sites_that_round(descriptions: Sequence[Mapping[str, SiteTable]], min_cell_size: int) -> set[str]:
    """Return the sites that would round all of a protocol's counts, as far as its descriptions show."""
    rounding = set()
    for site in {site for tables in descriptions for site in tables}:
        own = [tables[site] for tables in descriptions if site in tables]
        row_counts = [remaining_rows(table.data, len(table.rows)) for table in own]
        if must_all_round(row_counts, map(has_small_count, own), min_cell_size):
            rounding.add(site)
    return rounding


def log_findings(findings: list[str]) -> None:
    """Warn of what would be different at real sites."""
    for finding in findings[:_MAX_LOGGED]:
        _log.warning("At real sites: %s", finding)
    if len(findings) > _MAX_LOGGED:
        _log.warning("At real sites: %d more such findings are in the summary.", len(findings) - _MAX_LOGGED)
