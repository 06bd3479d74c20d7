"""Sites that record a column in another unit, or code the label otherwise."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.columns import TableSummary
from fedjax_ssp.text import column_name, column_names

_FACTOR, _FEWEST_VALUES = 5, 5


class _Size(NamedTuple):
    """Of a column's values at one site, without the zeros, which often stand for none or unknown."""

    mean: float
    deviation: float
    rows: int


def differences(
    tables: Mapping[str, TableSummary], labels: Mapping[str, Collection[float]], config: DataConfig
) -> dict[str, str]:
    """The sites that differ from most, and how. `labels` are those of each site, if they are numbers."""
    accepted, label = column_names(config.accept_differences), column_name(config.label_column)
    sizes: dict[str, dict[str, _Size]] = {}
    for site, table in tables.items():
        for column, moments, non_zero in zip(table.columns, table.moments or (), table.non_zero or (), strict=False):
            if column not in accepted and (size := _without_zeros(moments, non_zero)):
                sizes.setdefault(column, {})[site] = size
    found = {} if label in accepted else {site: (label, how) for site, how in _shifted(labels).items()}
    for column, of_sites in sizes.items():
        found |= {site: (column, how) for site, how in _in_other_units(of_sites).items()}
    advice = "Record it alike or, if the difference is real, put {} in data.accept_differences."
    return {site: f"its column {column} {how}. {advice.format(column)}" for site, (column, how) in found.items()}


def _without_zeros(moments: list[float], non_zero: int) -> _Size | None:
    count, mean, variance = moments
    if min(count, non_zero) < _FEWEST_VALUES:
        return None
    own_mean = mean * count / non_zero
    own_variance = (variance + mean**2) * count / non_zero - own_mean**2
    return _Size(own_mean, math.sqrt(own_variance), non_zero) if own_variance > 1e-9 * own_mean**2 else None


def _in_other_units(sizes: Mapping[str, _Size]) -> dict[str, str]:
    ordered = sorted(sizes, key=lambda site: math.hypot(*sizes[site][:2]))
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    typical = max(middle, key=lambda site: sizes[site].rows)
    usual = sizes[typical]

    def is_larger(one: _Size, other: _Size) -> bool:
        return abs(one.mean) > _FACTOR * abs(other.mean) and one.deviation > _FACTOR * other.deviation

    return {
        site: f"has mean {size.mean:.3g} and deviation {size.deviation:.3g}, far from the other sites'"
        for site, size in sizes.items()
        if is_larger(size, usual) or is_larger(usual, size)
    }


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
