"""Translates a site's own column names, codes and units to those of a study."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from fedjax_ssp.data.tables.missing import MissingCodes, codes_for
from fedjax_ssp.data.tables.spelling import tidied
from fedjax_ssp.errors import InputError, suggest

# Every saved model has a `Translation`, but only a table needs pandas, which is slow to import.
if TYPE_CHECKING:
    from pandas.api.extensions import ExtensionArray

    from fedjax_ssp.data.tables.formats import Table


@dataclass(frozen=True)
class Translation:
    """A site's mapping. `codes` and `units` are keyed by the study's names. The fields' names are stored."""

    names: dict[str, str] = field(default_factory=dict)  # from the site's name to the study's
    codes: dict[str, dict[str, str]] = field(default_factory=dict)
    units: dict[str, Sequence[float]] = field(default_factory=dict)  # a factor, and then what is added

    def __bool__(self) -> bool:
        return bool(self.names or self.codes or self.units)

    def in_study(self, name: str) -> str:
        return self.names.get(name, name)

    def at_site(self, names: Iterable[str]) -> list[str]:
        site_names = {study_name: site_name for site_name, study_name in self.names.items()}
        return [site_names.get(name, name) for name in names]


def require_mapped_columns(translation: Translation, table: "Table") -> None:
    """Refuse a mapping of a column that the table lacks. A misspelt name would otherwise go unnoticed."""
    for name in (*translation.names, *translation.at_site([*translation.codes, *translation.units])):
        if name not in table.columns:
            advice = suggest(name, table.columns)
            raise InputError(f"policy.toml: maps the column {name}, which {table.path} lacks.{advice}")


def translated(translation: Translation, table: "Table", missing: MissingCodes | None) -> "Table":
    """Return a site's table with the study's column names, codes and units."""
    from fedjax_ssp.data.tables.formats.table import refuse_repeated

    if not translation:
        return table
    names = {site_name: translation.in_study(site_name) for site_name in table.columns}
    refuse_repeated(list(names.values()), f"{table.path}, as policy.toml renames it")
    cells = table.cells.set_axis(list(names.values()), axis=1)
    unchanged = {}
    for site_name, name in names.items():
        if name not in translation.codes and name not in translation.units:
            unchanged[site_name] = name
            continue
        codes = {tidied(code).casefold(): new for code, new in translation.codes.get(name, {}).items()}
        table = _as_the_policy_names_it(table, site_name, codes, name in translation.units)
        cells[name] = _translated_cells(table, site_name, codes, translation.units.get(name), codes_for(missing, name))
    return replace(
        table,
        cells=cells,
        cut_short={translation.in_study(name): line for name, line in (table.cut_short or {}).items()},
        unmarked=frozenset([*map(translation.in_study, table.unmarked), *translation.units]),
        levels={unchanged[name]: levels for name, levels in table.levels.items() if name in unchanged},
        coded={unchanged[name]: coded for name, coded in table.coded.items() if name in unchanged},
    )


def _translated_cells(
    table: "Table", column: str, codes: dict[str, str], unit: Sequence[float] | None, missing: Sequence[str]
) -> "ExtensionArray":
    """Return a column's cells with the study's codes, and with its other numbers in the study's unit."""
    import pandas as pd

    from fedjax_ssp.data.tables.cells import in_one_unit

    places, written = table.distinct(column)
    new = [codes.get(tidied(cell).casefold()) for cell in written.tolist()]
    if unit is not None:
        factor, *offset = unit
        values, is_number = in_one_unit(table, column, missing)
        numbers = np.empty(len(new))
        numbers[places] = values * factor + sum(offset)
        for at in np.unique(places[is_number]):
            if new[at] is None:
                new[at] = "" if np.isnan(numbers[at]) else f"{numbers[at]:.12g}"
    texts = [old if cell is None else cell for old, cell in zip(written.tolist(), new, strict=True)]
    return pd.array(texts, written.dtype).take(places)


def _as_the_policy_names_it(table: "Table", column: str, codes: Collection[str], has_unit: bool) -> "Table":
    """Write each value of a labelled column as the policy names it. A quantity's other values are their codes."""
    if column not in table.coded:
        return table
    stored, labels = table.coded[column]
    is_quantity = has_unit or not stored.isin([*labels, ""]).all()
    shown = {
        code: label
        for code, label in labels.items()
        if tidied(label).casefold() in codes or not (is_quantity or code.casefold() in codes)
    }
    return replace(table, cells=table.cells.assign(**{column: stored.replace(shown).array}))
