"""The question behind Table 1, and the search for columns in which the sites differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.analysis.ask import SiteQuestion
from fedjax_ssp.data.checks.differences import Difference, find_differences
from fedjax_ssp.data.tables.schema.table_summary import is_sound
from fedjax_ssp.data.tables.subgroups import MAX_SUBGROUPS
from fedjax_ssp.disclosure.description import Description, Group, released_description
from fedjax_ssp.disclosure.studies import describe as rules
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.inputs.text import column_name, number_or_nan

# Each site's description. A site with too few people has None.
Descriptions = Mapping[str, Description | None]


def with_agreed_numbers(sites: Descriptions) -> Descriptions:
    """Return the descriptions with a site's classes as numeric codes, if they are numbers and other sites say so.

    A site takes a label with few values for classes. Another site may have more values of the same count.
    """
    tables = [description.table for description in sites.values() if description]
    numeric = {name for table in tables for name in table.columns if name not in table.categories}

    def agreed(description: Description) -> Description:
        categories = {
            name: levels
            for name, levels in description.table.categories.items()
            if not (name in numeric and levels and np.isfinite([*map(number_or_nan, levels)]).all())
        }
        return description._replace(table=description.table._replace(categories=categories))

    return {site: description and agreed(description) for site, description in sites.items()}


def differences_between(sites: Descriptions) -> list[Difference]:
    """Return the columns in which one site differs from the others, as by a unit or a code."""
    described = {site: description for site, description in sites.items() if description}
    codes: dict[str, dict[str, list[float]]] = {}
    for site, description in described.items():
        for column, levels in description.levels.items():
            numbers = [number_or_nan(level) for level, rows in levels.items() if rows]
            if np.isfinite(numbers).all():
                codes.setdefault(column, {})[site] = numbers
    return find_differences({site: description.table for site, description in described.items()}, codes)


def as_description(group: Group, whole: Description) -> Description:
    """Return a group's figures in the form of its site's."""
    fields = group._asdict()
    table = whole.table._replace(**{name: fields.pop(name) for name in ("rows", "given", "moments")}, non_zero=None)
    return whole._replace(table=table, **fields, groups={}, log_rank=None)


def _describe(table: SiteTable, model: None) -> Description | None:
    return released_description(table)


def _read(sent: Any, model: None) -> Description:
    """Return the description that a real site has sent, after checking that a table could have it."""
    description = TypeAdapter(Description).validate_python(sent)
    groups, sums = description.groups, description.log_rank
    parts = [description, *(as_description(group, description) for group in groups.values())]
    names = [{column: set(levels) for column, levels in part.levels.items()} for part in parts]
    checks = [
        description.table.non_zero and all(map(_has_sound_figures, parts)),
        len(groups) <= MAX_SUBGROUPS and all(of_part == names[0] for of_part in names),
        not sums or (sums.is_sound() and set(sums.groups) <= groups.keys()),
        all(column_name(header) == name for name, header in description.headers.items()),
        all(0 <= rows < 2**40 for rows in description.ineligible or ()),
        all(len(words) == 2 for words in description.answers.values()),
    ]
    if not all(checks):
        raise ValueError("no table has this description")
    return description


def _has_sound_figures(description: Description) -> bool:
    table = description.table
    counts = [*description.missing, *description.unnamed.values()]
    counts += [rows for levels in description.levels.values() for rows in levels.values()]
    is_whole = table.moments and len(description.missing) == len(table.columns)
    is_possible = 0 < table.rows < 2**40 and all(0 <= rows <= table.rows for rows in counts)
    has_its_levels = all(
        description.levels.get(column, {}).keys() == set(levels) for column, levels in table.categories.items()
    )
    has_sound_times = not description.life_table or description.life_table.is_sound()
    has_sound_bars = all(bars.is_sound() for bars in description.bars.values())
    return bool(is_whole and is_possible and has_its_levels and is_sound(table) and has_sound_times and has_sound_bars)


DESCRIPTION = SiteQuestion(rules.DESCRIPTION, _describe, _read)
