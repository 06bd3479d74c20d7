"""Applies a site's translation to the cells of its table."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from fedjax_ssp.data.tables.cells import in_one_unit
from fedjax_ssp.data.tables.formats.table import TEXT, Table, refuse_repeated
from fedjax_ssp.data.tables.missing import MissingCodes, codes_for
from fedjax_ssp.data.tables.spelling import tidied
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import InputError, suggest


def require_mapped_columns(translation: Translation, table: Table) -> None:
    """A misspelt name would leave a column as it is, without a word."""
    for name in (
        name
        for name in (*translation.names, *translation.at_site([*translation.codes, *translation.units]))
        if name not in table.columns
    ):
        raise InputError(
            f"policy.toml: maps the column {name}, which {table.path} lacks.{suggest(name, table.columns)}"
        )


def translated(translation: Translation, table: Table, missing: MissingCodes | None) -> Table:
    if not translation:
        return table
    names = [*map(translation.in_study, table.columns)]
    refuse_repeated(names, f"{table.path}, as policy.toml renames it")
    cells = table.cells.set_axis(names, axis=1)
    for own, name in zip(table.columns, names, strict=True):
        if not _is_changed(translation, name):
            continue
        codes = {tidied(ours).casefold(): theirs for ours, theirs in translation.codes.get(name, {}).items()}
        table = _for_policy(table, own, codes, name in translation.units)
        places, written = table.distinct(own)
        new = [codes.get(tidied(cell).casefold()) for cell in written.tolist()]
        if name in translation.units:
            (factor, *offset), (values, is_number) = (
                translation.units[name],
                in_one_unit(table, own, codes_for(missing, name)),
            )
            numbers = np.empty(len(new))
            numbers[places] = values * factor + sum(offset)
            for at in (at for at in np.unique(places[is_number]) if new[at] is None):
                new[at] = "" if np.isnan(numbers[at]) else f"{numbers[at]:.12g}"
        texts = [cell if one is None else one for cell, one in zip(written.tolist(), new, strict=True)]
        cells[name] = pd.array(texts, TEXT).take(places)
    cut_short = {translation.in_study(name): line for name, line in (table.cut_short or {}).items()}
    unmarked = frozenset([*map(translation.in_study, table.unmarked), *translation.units])
    kept = {own: name for own, name in zip(table.columns, names, strict=True) if not _is_changed(translation, name)}
    levels = {kept[own]: declared for own, declared in table.levels.items() if own in kept}
    coded = {kept[own]: column for own, column in table.coded.items() if own in kept}
    return replace(table, cells=cells, cut_short=cut_short, unmarked=unmarked, levels=levels, coded=coded)


def _is_changed(translation: Translation, name: str) -> bool:
    return name in translation.codes or name in translation.units


def _for_policy(table: Table, own: str, codes: Collection[str], has_unit: bool) -> Table:
    """Write each value of a labelled column as the policy names it. A quantity's other values are their codes."""
    if own not in table.coded:
        return table
    stored, labels = table.coded[own]
    is_quantity = has_unit or not stored.isin([*labels, ""]).all()
    shown = {
        code: label
        for code, label in labels.items()
        if tidied(label).casefold() in codes or not (is_quantity or code.casefold() in codes)
    }
    return replace(table, cells=table.cells.assign(**{own: stored.replace(shown).array}))
