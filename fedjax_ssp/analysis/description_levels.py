"""Matches the levels and units in the sites' descriptions, or refuses a Table 1 that would mix them up."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.analysis.description import Descriptions
from fedjax_ssp.config import Config
from fedjax_ssp.config.formula import SITE
from fedjax_ssp.data.checks.codings import Coding, level_of, require_one_coding, shared_labels, shared_value_labels
from fedjax_ssp.data.checks.differences import written_units
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.schema.shared_labels import table_in
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.disclosure.description import Description
from fedjax_ssp.errors import Declined
from fedjax_ssp.inputs.text import column_names


def with_matching_levels(sites: Descriptions, config: Config) -> Descriptions:
    """Refuse a column whose levels or units would be mixed up. Drop a 0 that a site names only as half of a flag."""
    described = {f"site {site!r}": description for site, description in sites.items() if description}
    shared = shared_value_labels([description.value_labels for description in described.values()])
    for column in dict.fromkeys(name for answer in described.values() for name in answer.table.categories):
        _require_levels(column, described, config, column in shared)
    expressions = config.expressions
    read = expressions.variables.raw_columns(
        [*expressions.variables, *(n for c in expressions.where for n in c.columns)]
    )
    for site, column, how, _ in written_units({site: answer.table for site, answer in described.items()}):
        if column in read and column not in column_names(config.data.accept_differences):
            raise Declined(f"An expression reads the column {column}, which at {site} {how}. Record it alike.")

    def without_unused(figures: Any, table: TableSummary) -> Any:
        levels = {
            column: {level: rows for level, rows in counts.items() if rows or level in shared[column]}
            if column in shared and column not in table.categories
            else counts
            for column, counts in figures.levels.items()
        }
        return figures._replace(levels=levels)

    def matched(answer: Description) -> Description:
        groups = {name: without_unused(group, answer.table) for name, group in answer.groups.items()}
        return without_unused(answer, answer.table)._replace(groups=groups)

    return {site: answer and matched(answer) for site, answer in sites.items()}


def _require_levels(column: str, sites: Mapping[str, Description], config: Config, has_labels: bool) -> None:
    codings = {}
    for site, answer in sites.items():
        if column in answer.levels:
            levels = [level for level, rows in answer.levels[column].items() if rows]
            codings[site] = Coding(levels, answer.value_labels.get(column, {}))
        elif has_labels and column in answer.bars and column not in column_names(config.data.accept_differences):
            line = config_line("data.categories", [*config.data.categories, column])
            raise Declined(
                f"The column {column} has value labels at some sites, and at {site} too many bare numbers to be "
                f"counted unasked.\n  If it holds categories: {line}"
                f"\n  If not: {config_line('data.accept_differences', [*config.data.accept_differences, column])}"
            )
    if column != SITE:
        require_one_coding(column, codings, config.data)
    labels = shared_labels(coding.labels for coding in codings.values())
    for site, coding in codings.items():
        if labels and len({level_of(level, labels) for level in coding.levels or ()}) < len(coding.levels or ()):
            raise Declined(f"The column {column} has a level both as a code and as a word at {site}. Choose one.")


def with_lent_labels(sites: Descriptions) -> Descriptions:
    """Return the descriptions with each table's bare codes as the other sites' labels, for comparing the tables."""
    shared = shared_value_labels([answer.value_labels for answer in sites.values() if answer])
    return {
        site: answer and answer._replace(table=table_in(shared, answer.table, answer.value_labels))
        for site, answer in sites.items()
    }
