"""The sites' descriptions, sorted by the groups of `data.by`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.analysis.description import Descriptions, as_description
from fedjax_ssp.data.checks.codings import are_codes, in_order_of_codes, level_of, shared_labels
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.tables.schema.merging import merged_order
from fedjax_ssp.data.tables.spelling import category_names
from fedjax_ssp.disclosure.description import Description, Group
from fedjax_ssp.disclosure.groups import groups_in
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.errors import RunError
from fedjax_ssp.inputs.text import number_or_nan

# By site. Only local files under `privacy.smallest_cell = 1` give their rows, for exact quartiles and curves.
ExactRows = Mapping[str, SiteTable]


class Cohort(NamedTuple):
    """All the rows, or one group's."""

    sites: Descriptions
    exact: ExactRows


class Levels(NamedTuple):
    """A column's levels at all the sites, which may spell them differently."""

    labels: dict[str, str]  # in order: each level, and its spelling at the first site that has it
    of_spelling: dict[str, str]  # the level of each site's spelling


def levels_of(column: str, sites: Descriptions) -> Levels:
    answers = [description for description in sites.values() if description]
    shared = shared_labels(answer.value_labels.get(column, {}) for answer in answers)
    meant = {spelling: level_of(spelling, shared) for answer in answers for spelling in answer.levels.get(column, ())}
    categories = category_names([[meant[level] for level in answer.levels.get(column, ())] for answer in answers])
    of_spelling = {spelling: categories[level] for spelling, level in meant.items()}
    names = set(categories.values())
    orders = [[of_spelling[level] for level in _order_of(column, answer, bool(shared))] for answer in answers]
    levels = merged_order(column, orders, names) or natural_order(names)
    labels = {level: spelling for spelling, level in reversed(categories.items())}
    if not any(column in answer.table.categories for answer in answers):
        levels.sort(key=number_or_nan)
        words = next((answer.answers[column] for answer in answers if column in answer.answers), None)
        if words and levels == ["0", "1"]:
            labels = dict(zip(levels, words, strict=True))
    return Levels({level: labels[level] for level in levels}, of_spelling)


def _order_of(column: str, answer: Description, has_labels: bool) -> list[str]:
    """Return the order that a site declares or, where some site has value labels, that of its bare codes."""
    written = answer.levels.get(column, {})
    by_code = in_order_of_codes(written) if has_labels and are_codes(written) else []
    return (answer.table.orders or {}).get(column) or by_code


def group_labels(by: str, sites: Descriptions) -> dict[str, str]:
    """Return the name under which each site's spelling of a group is shown, in the order of the groups."""
    levels = levels_of(by, sites)
    spellings = {name for description in sites.values() if description for name in description.groups}
    if not spellings <= levels.of_spelling.keys():
        raise RunError(f"A site has sent a group that is no level of {by}.")
    return {
        spelling: label
        for level, label in levels.labels.items()
        for spelling in sorted(spellings)
        if levels.of_spelling[spelling] == level
    }


def groups_of(everyone: Cohort, labels: Mapping[str, str]) -> dict[str, Cohort]:
    """Return each group that some site has described."""
    exact: dict[str, dict[str, SiteTable]] = {label: {} for label in labels.values()}
    for site, table in everyone.exact.items():
        for name, places in groups_in(table).items():
            exact[labels[name]][site] = table.part(places)

    def part_of(description: Description, label: str) -> Description:
        found = [group for name, group in description.groups.items() if labels[name] == label]
        return as_description(found[0] if found else _nobody(description), description)

    return {
        label: Cohort({site: answer and part_of(answer, label) for site, answer in everyone.sites.items()}, rows)
        for label, rows in exact.items()
    }


def _nobody(whole: Description) -> Group:
    zeros = [0] * len(whole.table.columns)
    levels = {column: dict.fromkeys(counts, 0) for column, counts in whole.levels.items()}
    return Group(0, zeros, zeros, levels, {}, np.zeros((len(zeros), 3)).tolist(), [], {}, None)
