"""Where a site's table differs from the others': in a unit, a code, or its missing values."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.tables.columns import TableSummary
from fedjax_ssp.inputs.text import column_name, column_names

_FACTOR, _FEWEST_VALUES = 5, 5
# Beyond these, a difference is pointed out: in shares of the rows, and in deviations.
_SHARE_APART, _DEVIATIONS_APART = 0.25, 1.5
_FEWEST_ROWS, _MAX_REMARKS = 20, 5
_log = logging.getLogger(__name__)

Tables = Mapping[str, TableSummary]
# For each column of numbered codes, those of each site.
Codes = Mapping[str, Mapping[str, Collection[float]]]


class Finding(NamedTuple):
    site: str
    column: str
    how: str
    stops: bool  # a run, until `data.accept_differences` has the column


class _Size(NamedTuple):
    """Of a column's values at one site, without the zeros, which often stand for none or unknown."""

    mean: float
    deviation: float
    rows: int


def findings(tables: Tables, codes: Codes) -> list[Finding]:
    found = [Finding(site, column, how, True) for column, own in codes.items() for site, how in _shifted(own).items()]
    places = {site: {name: at for at, name in enumerate(table.columns)} for site, table in tables.items()}
    for column in dict.fromkeys(name for table in tables.values() for name in table.columns):
        own = {site: (table, places[site][column]) for site, table in tables.items() if column in places[site]}
        found += [Finding(site, column, how, stops) for site, how, stops in _of_column(column, own)]
        found += [Finding(site, column, "is absent, or held back", False) for site in tables if site not in own]
    return found


def differences(tables: Tables, labels: Mapping[str, Collection[float]], config: DataConfig) -> dict[str, str]:
    """The sites that stop a run, and why. `labels` are those of each site, if they are numbers."""
    accepted = column_names(config.accept_differences)
    advice = "Record it alike or, if the difference is real, put {} in data.accept_differences."
    return {
        one.site: f"its column {one.column} {one.how}. {advice.format(one.column)}"
        for one in findings(tables, {column_name(config.label_column): labels})
        if one.stops and one.column not in accepted
    }


def remark_on(tables: Tables, config: DataConfig) -> None:
    """Before a run, on the differences that may well be real."""
    found = [one for one in findings(tables, {}) if one.column not in column_names(config.accept_differences)]
    for one in found[:_MAX_REMARKS]:
        _log.info("%s: its column %s %s.", one.site, one.column, one.how)
    if len(found) > _MAX_REMARKS:
        _log.info("fedjax-ssp describe shows all %d differences between the sites.", len(found))


def _of_column(name: str, own: Mapping[str, tuple[TableSummary, int]]) -> Iterator[tuple[str, str, bool]]:
    units = {site: table.units[name] for site, (table, _) in own.items() if table.units and name in table.units}
    usual = statistics.mode(units.values()) if units else ""
    yield from (
        (site, f"has another unit than {usual}, which other sites write", True)
        for site in units
        if units[site] != usual
    )

    told = {
        site: (table.moments[at], table.non_zero[at])
        for site, (table, at) in own.items()
        if table.moments and table.non_zero
    }
    sizes = {site: size for site, one in told.items() if (size := _without_zeros(*one))}
    if sizes:
        yield from _in_other_units(sizes)

    large = {site: one for site, one in own.items() if one[0].rows >= _FEWEST_ROWS}
    missing = {site: 1 - table.given[at] / table.rows for site, (table, at) in large.items()}
    yield from _stands_out(missing, "is missing in {:.0%} of its rows, and at the others typically in {:.0%}")
    if any(size.mean > 3 * size.deviation for size in sizes.values()):  # so that 0 is no likely value
        zeros = {
            site: 1 - non_zero / count
            for site, ((count, mean, _), non_zero) in told.items()
            if count and site in large and (non_zero or not mean)
        }
        yield from _stands_out(
            zeros, "is 0 in {:.0%} of its values, and at the others typically in {:.0%}. That may mean missing"
        )

    is_text = {site: name in table.categories for site, (table, at) in own.items() if table.given[at]}
    for site in (site for site in is_text if is_text[site] != statistics.mode(is_text.values())):
        yield (
            site,
            "holds text, and at most sites numbers" if is_text[site] else "holds numbers, and at most sites text",
            False,
        )
    levels = {site: {one.lower() for one in table.categories.get(name, ())} for site, (table, _) in large.items()}
    sites_with = Counter(level for one in levels.values() for level in one)
    # A column with one value at each site names the site.
    are_comparable = sum(map(bool, levels.values())) > 1 and any(len(one) > 1 for one in levels.values())
    for site, one in levels.items() if are_comparable else ():
        if 2 * len(alone := sorted(level for level in one if sites_with[level] == 1)) >= len(one) > 0:
            yield site, f"has codes that no other site names: {', '.join(level[:40] for level in alone[:6])}", False


def _stands_out(shares: Mapping[str, float], words: str) -> Iterator[tuple[str, str, bool]]:
    ordered = sorted(shares.values())
    usual = ordered[max(0, len(ordered) - 2) // 2] if ordered else 0
    yield from (
        (site, words.format(share, usual), False) for site, share in shares.items() if share > usual + _SHARE_APART
    )


def _without_zeros(moments: list[float], non_zero: int) -> _Size | None:
    count, mean, variance = moments
    if min(count, non_zero) < _FEWEST_VALUES:
        return None
    own_mean = mean * count / non_zero
    own_variance = (variance + mean**2) * count / non_zero - own_mean**2
    return _Size(own_mean, math.sqrt(own_variance), non_zero) if own_variance > 1e-9 * own_mean**2 else None


def is_in_another_unit(values: np.ndarray, mean: float, deviation: float) -> bool:
    """Return whether new values of a column are as far from its mean and deviation as no site's may be."""
    non_zero = values[values != 0]
    if len(non_zero) < _FEWEST_VALUES or (non_zero == non_zero[0]).all():  # a flag is only rarer or commoner
        return False
    return _are_far_apart(_Size(values.mean(), values.std(), len(values)), _Size(mean, deviation, 0))


def _are_far_apart(first: _Size, second: _Size) -> bool:
    smaller, larger = sorted((first, second), key=lambda size: size.deviation)
    return abs(larger.mean) > _FACTOR * abs(smaller.mean) and larger.deviation > _FACTOR * smaller.deviation


def _in_other_units(sizes: Mapping[str, _Size]) -> Iterator[tuple[str, str, bool]]:
    ordered = sorted(sizes, key=lambda site: math.hypot(*sizes[site][:2]))
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    typical = max(middle, key=lambda site: sizes[site].rows)
    usual = sizes[typical]

    for site, size in sizes.items():
        how = f"has mean {size.mean:.3g} and deviation {size.deviation:.3g}"
        is_apart = abs(size.mean - usual.mean) > _DEVIATIONS_APART * max(size.deviation, usual.deviation)
        if _are_far_apart(size, usual):
            yield site, f"{how}, far from the other sites'", True
        elif is_apart and size.rows >= _FEWEST_ROWS:
            yield (
                site,
                f"{how}, and at a typical site {usual.mean:.3g} and {usual.deviation:.3g}. That may be another unit",
                False,
            )


def _shifted(labels: Mapping[str, Collection[float]]) -> dict[str, str]:
    """Sites that each lack some classes are no such case."""
    codes = {site: tuple(sorted(set(own))) for site, own in labels.items() if len(set(own)) > 1}
    if not codes:
        return {}
    usual = max(Counter(codes.values()).items(), key=lambda pair: (len(pair[0]), pair[1], -pair[0][0]))[0]

    def is_shifted(own: tuple[float, ...]) -> bool:
        return own != usual and [code - own[0] for code in own] == [code - usual[0] for code in usual]

    others = {own for own in codes.values() if not set(own) <= set(usual)}
    if len(others) != 1 or not is_shifted(odd := others.pop()):
        return {}
    how = f"has the codes {', '.join(f'{code:g}' for code in odd[:8])}, which are the other sites' shifted"
    return {site: how for site, own in codes.items() if own == odd}
