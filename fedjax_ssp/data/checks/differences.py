"""Finds where one site's table differs from the others': in a unit, in its codes, or in its missing values."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.tables.schema.table_summary import ColumnPart, TableSummary, parts_by_column
from fedjax_ssp.inputs.text import column_name, column_names

_UNIT_FACTOR = 5  # means and standard deviations that both differ by more are in different units
_SHARE_APART = 0.25  # of the rows; a larger difference is pointed out
_SDS_APART = 1.5  # between two means; a larger difference is pointed out
_MIN_VALUES = 5
_MIN_ROWS = 20
_MAX_LOGGED = 5
_log = logging.getLogger(__name__)

Summaries = Mapping[str, TableSummary]  # by site
Codes = Mapping[str, Mapping[str, Collection[float]]]  # for each column of numbered codes, those of each site


class Difference(NamedTuple):
    site: str
    column: str
    how: str
    stops: bool = False  # whether it stops a run, until `data.accept_differences` has the column


class _Scale(NamedTuple):
    """A column's values at one site, without the zeros, which often stand for none or unknown."""

    mean: float
    sd: float
    rows: int


def find_differences(tables: Summaries, codes: Codes) -> list[Difference]:
    """Return every way in which a site's column stands out from the other sites'."""
    found = [difference for column, by_site in codes.items() for difference in _shifted_codes(column, by_site)]
    found += written_units(tables)
    for column, parts in parts_by_column(tables).items():
        for check in (_other_scales, _missing_values, _zeros, _other_kinds, _unshared_levels):
            found += check(column, parts)
        found += [Difference(site, column, "is absent, or not disclosed") for site in tables if site not in parts]
    return found


def blocking_differences(
    tables: Summaries, labels: Mapping[str, Collection[float]], config: DataConfig
) -> dict[str, str]:
    """Return the sites that stop a run, and why. `labels` are those of each site, if they are numbers."""
    accepted = column_names(config.accept_differences)
    advice = "Record it alike or, if the difference is real, put {} in data.accept_differences."
    return {
        site: f"its column {column} {how}. {advice.format(column)}"
        for site, column, how, stops in find_differences(tables, {column_name(config.label_column): labels})
        if stops and column not in accepted
    }


def difference_notes(tables: Summaries, config: DataConfig, written: Mapping[str, str] = {}) -> list[str]:
    """Return a sentence on each difference that the config has not accepted. `written` respells columns."""
    accepted = column_names(config.accept_differences)
    found = find_differences(tables, {})
    return [
        f"{site}: its column {written.get(column, column)} {how}."
        for site, column, how, _ in found
        if column not in accepted
    ]


def log_differences(tables: Summaries, config: DataConfig) -> None:
    """Log the first few differences that do not stop a run, since they may well be real."""
    found = difference_notes(tables, config)
    for note in found[:_MAX_LOGGED]:
        _log.info("%s", note)
    if len(found) > _MAX_LOGGED:
        _log.info("fedjax-ssp describe shows all %d differences between the sites.", len(found))


def is_in_another_unit(values: np.ndarray, mean: float, deviation: float) -> bool:
    """Return whether new values are as far from a column's mean and standard deviation as no site's may be."""
    non_zero = values[values != 0]
    if len(non_zero) < _MIN_VALUES or (non_zero == non_zero[0]).all():  # a flag is only rarer or commoner
        return False
    return _are_far_apart(_Scale(values.mean(), values.std(), len(values)), _Scale(mean, deviation, 0))


def written_units(tables: Summaries) -> Iterator[Difference]:
    """Yield the sites whose numbers end in another unit than most, in a feature or in a column behind an expression."""
    for column in dict.fromkeys(column for table in tables.values() for column in table.units or ()):
        units = {site: table.units[column] for site, table in tables.items() if table.units and column in table.units}
        usual = statistics.mode(units.values())
        for site, unit in units.items():
            if unit != usual:
                yield Difference(site, column, f"has another unit than {usual}, which other sites write", stops=True)


def _other_scales(column: str, parts: Mapping[str, ColumnPart]) -> Iterator[Difference]:
    if not (scales := _scales(parts)):
        return
    ordered = sorted(scales.values(), key=lambda scale: math.hypot(scale.mean, scale.sd))
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    usual = max(middle, key=lambda scale: scale.rows)
    for site, scale in scales.items():
        how = f"has mean {scale.mean:.3g} and standard deviation {scale.sd:.3g}"
        if _are_far_apart(scale, usual):
            yield Difference(site, column, f"{how}, far from the other sites'", stops=True)
        elif abs(scale.mean - usual.mean) > _SDS_APART * max(scale.sd, usual.sd) and scale.rows >= _MIN_ROWS:
            typical = f"at a typical site {usual.mean:.3g} and {usual.sd:.3g}"
            yield Difference(site, column, f"{how}, and {typical}. That may be another unit")


def _missing_values(column: str, parts: Mapping[str, ColumnPart]) -> Iterator[Difference]:
    shares = {site: 1 - part.given / part.table.rows for site, part in _large(parts).items()}
    return _high_shares(column, shares, "is missing in {:.0%} of its rows, and at the others typically in {:.0%}")


def _zeros(column: str, parts: Mapping[str, ColumnPart]) -> Iterator[Difference]:
    if not any(scale.mean > 3 * scale.sd for scale in _scales(parts).values()):  # 0 is a likely value
        return
    shares = {}
    for site, (table, place) in _large(parts).items():
        if table.moments and table.non_zero:
            count, mean, _ = table.moments[place]
            if count and (table.non_zero[place] or not mean):
                shares[site] = 1 - table.non_zero[place] / count
    how = "is 0 in {:.0%} of its values, and at the others typically in {:.0%}. That may mean missing"
    yield from _high_shares(column, shares, how)


def _other_kinds(column: str, parts: Mapping[str, ColumnPart]) -> Iterator[Difference]:
    is_text = {site: column in part.table.categories for site, part in parts.items() if part.given}
    usual = statistics.mode(is_text.values()) if is_text else False
    how = "holds numbers, and at most sites text" if usual else "holds text, and at most sites numbers"
    return (Difference(site, column, how) for site, kind in is_text.items() if kind != usual)


def _unshared_levels(column: str, parts: Mapping[str, ColumnPart]) -> Iterator[Difference]:
    by_site = {
        site: {level.lower() for level in part.table.categories.get(column, ())} for site, part in _large(parts).items()
    }
    # A column with one value at each site names the site.
    if sum(map(bool, by_site.values())) < 2 or all(len(levels) <= 1 for levels in by_site.values()):
        return
    sites_with = Counter(level for levels in by_site.values() for level in levels)
    for site, levels in by_site.items():
        unshared = sorted(level for level in levels if sites_with[level] == 1)
        # The other sites may be unable to name the rarer of a column's two levels.
        is_second_level = len(levels) == len(sites_with) == 2 and len(unshared) == 1
        if 2 * len(unshared) >= len(levels) > 0 and not is_second_level:
            shown = ", ".join(level[:40] for level in unshared[:6])
            yield Difference(site, column, f"has codes that no other site names: {shown}")


def _shifted_codes(column: str, by_site: Mapping[str, Collection[float]]) -> list[Difference]:
    """Return the sites that write 1 and 2, say, for the others' 0 and 1. A site may lack some codes."""
    codes = {site: tuple(sorted(set(values))) for site, values in by_site.items() if len(set(values)) > 1}
    if not codes:
        return []
    sites_with = Counter(codes.values())
    usual = max(sites_with, key=lambda coding: (len(coding), sites_with[coding], -coding[0]))
    others = [coding for coding in sites_with if not set(coding) <= set(usual)]
    if len(others) != 1:
        return []
    (odd,) = others
    if [code - odd[0] for code in odd] != [code - usual[0] for code in usual]:
        return []
    how = f"has the codes {', '.join(f'{code:g}' for code in odd[:8])}, which are the other sites' shifted"
    return [Difference(site, column, how, stops=True) for site, coding in codes.items() if coding == odd]


def _large(parts: Mapping[str, ColumnPart]) -> dict[str, ColumnPart]:
    return {site: part for site, part in parts.items() if part.table.rows >= _MIN_ROWS}


def _high_shares(column: str, shares: Mapping[str, float], how: str) -> Iterator[Difference]:
    ordered = sorted(shares.values())
    usual = ordered[max(0, len(ordered) - 2) // 2] if ordered else 0
    for site, share in shares.items():
        if share > usual + _SHARE_APART:
            yield Difference(site, column, how.format(share, usual))


def _scales(parts: Mapping[str, ColumnPart]) -> dict[str, _Scale]:
    """Return the scale at each site that has disclosed one, if its non-zero values vary."""
    scales = {}
    for site, (table, place) in parts.items():
        if not (table.moments and table.non_zero):
            continue
        count, mean_of_all, variance_of_all = table.moments[place]
        non_zero = table.non_zero[place]
        if min(count, non_zero) < _MIN_VALUES:
            continue
        mean = mean_of_all * count / non_zero
        variance = (variance_of_all + mean_of_all**2) * count / non_zero - mean**2
        if variance > 1e-9 * mean**2:
            scales[site] = _Scale(mean, math.sqrt(variance), non_zero)
    return scales


def _are_far_apart(first: _Scale, second: _Scale) -> bool:
    smaller, larger = sorted((first, second), key=lambda scale: scale.sd)
    return abs(larger.mean) > _UNIT_FACTOR * abs(smaller.mean) and larger.sd > _UNIT_FACTOR * smaller.sd
