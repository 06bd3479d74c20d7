"""The order of a column's levels, where the config or the file declares one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.tables.cells import is_missing
from fedjax_ssp.data.tables.formats.table import Levels, Table
from fedjax_ssp.data.tables.missing import codes_for
from fedjax_ssp.data.tables.schema.column import UNSEEN, codes_in
from fedjax_ssp.data.tables.spelling import MISSING_IN_TEXT, category_names, tidied
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import column_name


def listed_levels(keys: DataConfig) -> dict[str, list[str]]:
    """Return `data.levels` by column, once it is checked."""
    listed = {column_name(name): [tidied(level) for level in levels] for name, levels in keys.levels.items()}
    for name, levels in listed.items():
        if not levels or len(set(levels)) < len(levels):
            raise InputError(f"data.levels: {name} needs a list that has each of its levels once")
        codes = [tidied(code).lower() for code in codes_for(keys.missing, name)]
        for level in levels:
            if level.lower() in (*MISSING_IN_TEXT, *codes):
                raise InputError(f"data.levels: the level {level!r} of {name} is read as a missing value")
    return listed


def with_listed_levels(
    table: Table, listed: Mapping[str, list[str]], value_labels: Mapping[str, Mapping[str, str]]
) -> Table:
    """Return the table with the config's levels in place of the file's. A code stands for its value label."""
    levels = {}
    for name, names in listed.items():
        if name in table.cells:
            labels = value_labels.get(name, {})
            spelt = [labels.get(level, level) for level in names]
            levels[name] = Levels(spelt, codes=_codes_of(spelt, table.levels.get(name)), is_listed=True)
    return replace(table, levels={**table.levels, **levels}) if levels else table


def _codes_of(names: Sequence[str], declared: Levels | None) -> list[float] | None:
    if not (declared and declared.codes):
        return None
    places = places_among(declared.names, names).astype(int)
    return [np.nan if place == UNSEEN else declared.codes[place] for place in places]


def places_among(levels: Sequence[str], spellings: Sequence[str]) -> np.ndarray:
    """Return each spelling's place among the levels, or `UNSEEN`. Case counts only where the levels differ by it."""
    names = category_names([levels])
    return codes_in([names[level] for level in levels], [*map(tidied, spellings)], np.arange(len(spellings)))


def refuse_unlisted(table: Table, name: str, levels: Sequence[str], missing: Sequence[str]) -> None:
    """Refuse a cell that is neither missing nor one of the levels in `data.levels`."""
    places, cells = table.distinct(name)
    is_blank = cells.str.lower().isin(MISSING_IN_TEXT).to_numpy(bool) | is_missing(cells, missing)
    is_allowed = is_blank | (places_among(levels, cells.tolist()) != UNSEEN)
    rule = f"must be one of its levels in data.levels ({', '.join(levels[:12])})"
    table.require(is_allowed[places], name, rule, ". Add it there, or put it in data.missing.")
