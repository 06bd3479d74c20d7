"""The sites' descriptions for Table 1: reading them, and finding where the sites differ."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.data.checks.differences import Finding, findings
from fedjax_ssp.data.tables.summaries import is_sound
from fedjax_ssp.disclosure.tables import Description, SiteTable
from fedjax_ssp.inputs.text import number_or_nan
from fedjax_ssp.question import Holder, Question


class Described(NamedTuple):
    sites: dict[str, Description | None]  # None for one with too few people
    findings: list[Finding]


def _ask(holder: Holder, given: None) -> Description | None:
    table: SiteTable = holder.training
    return table.description()


def _read(sent: Any, context: None) -> Description | None:
    description = TypeAdapter(Description).validate_python(sent)
    table = description.table
    counts = [*description.missing, *description.unnamed.values()]
    counts += [rows for levels in description.levels.values() for rows in levels.values()]
    is_whole = table.moments and table.non_zero and len(description.missing) == len(table.columns)
    is_possible = 0 < table.rows < 2**40 and all(0 <= rows <= table.rows for rows in counts)
    has_its_levels = all(description.levels.get(name, {}).keys() == {*own} for name, own in table.categories.items())
    if not (is_whole and is_possible and has_its_levels and is_sound(table)):
        return None
    return description if not description.life_table or description.life_table.is_sound() else None


def _combine(answers: Mapping[str, Description | None], context: None) -> Described:
    described = {site: description for site, description in answers.items() if description}
    codes: dict[str, dict[str, list[float]]] = {}
    for site, description in described.items():
        for column, levels in description.levels.items():
            numbers = [number_or_nan(level) for level, rows in levels.items() if rows]
            if np.isfinite(numbers).all():
                codes.setdefault(column, {})[site] = numbers
    tables = {site: description.table for site, description in described.items()}
    return Described(dict(answers), findings(tables, codes))


DESCRIPTION = Question("describe", _ask, _combine, _read)
