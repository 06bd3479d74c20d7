"""What a site tells for Table 1, with its small cells hidden."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.columns import TableSummary
from fedjax_ssp.data.differences import Finding, findings
from fedjax_ssp.data.small_cells import People
from fedjax_ssp.data.summaries import is_sound
from fedjax_ssp.data.survival import LifeTable, life_table
from fedjax_ssp.data.table_question import COLUMNS, OwnRows
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.text import column_name, number_or_nan

_BINS = 5
# A column with no more different numbers holds codes.
_MAX_CODES = 6


class Description(NamedTuple):
    table: TableSummary
    levels: dict[str, dict[str, int]]  # the rows that have each category or code, where those may be told
    hidden: dict[str, list[str]]  # the levels that are common, but whose counts would give a small one away
    inexact: list[str]  # the columns whose missing values, or whose others, are too few to be counted
    life_table: LifeTable | None


class Described(NamedTuple):
    sites: dict[str, Description | None]  # None for one with too few people
    findings: list[Finding]


def _ask(holder: Holder, keys: DataConfig) -> Description | None:
    own: OwnRows = holder.training
    data, people, (x, y, *_) = own.data, own.people, own.examples
    if people.count(np.ones(len(x), bool)) < people.fewest:
        return None
    table = COLUMNS.ask(Holder(own._replace(fewest=people.fewest, bins=_BINS)), None)
    levels, hidden, inexact = {}, {}, []
    for at, name in enumerate(table.columns):
        is_missing = np.isnan(values := x[:, at])
        inexact += [name] * (people.are_few(is_missing) or people.are_few(~is_missing))
        codes = np.unique(values[~is_missing])
        is_time = name == column_name(keys.time_column or "")
        is_coded = name in data.categories or (len(codes) <= _MAX_CODES and not is_time)
        if is_coded or is_time:  # whose cells would cross those of the levels, or of the life table
            table.histograms.pop(name, None)
        if is_coded:
            common = [code for code in codes.tolist() if not people.are_few(values == code)]
            told, hides_enough = _told_levels(values, common, people)
            spelled = {
                code: data.spellings[name][int(code)] if name in data.categories else f"{code:.12g}" for code in common
            }
            levels[name] = {spelled[code]: rows for code, rows in told.items()}
            if hides_enough:
                hidden[name] = [spelled[code] for code in common if code not in told]
            elif name in data.categories:  # each name stands for a smallest cell at least
                table.categories[name] = []
            if len(told) < len(codes):  # the hidden counts would follow from these
                table.moments[at], table.non_zero[at] = [0.0, 0.0, 0.0], 0
    if not keys.time_column:
        return Description(table, levels, hidden, inexact, None)
    is_known = y[:, 1] == 1
    return Description(
        table, levels, hidden, inexact, life_table(y[is_known, 0], people.take(is_known), people.rows_as_told(is_known))
    )


def _told_levels(values: np.ndarray, common: list[float], people: People) -> tuple[dict[float, int], bool]:
    """Beside a small cell, the smallest others are hidden too, until the rest leaves its size open.

    Also return whether it does. A reader knows that each of those is no small cell, and no larger than a told one.
    """
    cells = {code: int(np.sum(values == code)) for code in common}
    is_missing = np.isnan(values)
    in_small = ~np.isin(values, common) & (~is_missing | people.are_few(is_missing))
    rest, hidden, are_few = int(in_small.sum()), 0, people.are_few(in_small)
    is_open = not rest
    while cells and not is_open:
        rest, hidden = rest + cells.pop(min(cells, key=cells.__getitem__)), hidden + 1
        lowest, highest = rest - hidden * min(cells.values(), default=rest), rest - hidden * people.fewest
        is_open = not are_few or (lowest <= 1 and highest >= people.fewest - 1)
    return cells, is_open


def _read(sent: Any, context: DataConfig) -> Description | None:
    one = TypeAdapter(Description).validate_python(sent)
    counts = [rows for own in one.levels.values() for rows in own.values()]
    is_whole = one.table.moments and one.table.non_zero and 0 < one.table.rows < 2**40 and is_sound(one.table)
    fit = all(0 <= rows <= one.table.rows for rows in counts) and (not one.life_table or one.life_table.is_sound())
    return one if is_whole and fit else None


def _combine(answers: Mapping[str, Description | None], keys: DataConfig) -> Described:
    told = {site: one for site, one in answers.items() if one}
    codes: dict[str, dict[str, list[float]]] = {}
    for site, one in told.items():
        for column, levels in one.levels.items():
            numbers = [*map(number_or_nan, one.table.categories.get(column, levels))]
            if np.isfinite(numbers).all():
                codes.setdefault(column, {})[site] = numbers
    return Described(dict(answers), findings({site: one.table for site, one in told.items()}, codes))


DESCRIPTION = Question("describe", _ask, _combine, _read)
