"""Matches the ways in which sites write a column of categories: as value labels, as bare codes, or as words."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.spelling import is_among, tidied
from fedjax_ssp.errors import Declined
from fedjax_ssp.inputs.text import column_name, column_names, number_or_nan, printable

Labels = Mapping[str, str]  # the level of each code
ValueLabels = dict[str, dict[str, str]]  # the same, by column
_MAX_SHOWN = 6


class Coding(NamedTuple):
    """How one site writes a column."""

    levels: Collection[str] | None  # those that it names; None for numbers, which it does not list
    labels: Mapping[str, str] = {}


def shared_labels(of_each: Iterable[Labels]) -> dict[str, str]:
    """Return the level of each code, without the codes on which the sites disagree."""
    levels: dict[str, dict[str, str]] = {}
    for labels in of_each:
        for code, level in labels.items():
            levels.setdefault(code, {}).setdefault(level.casefold(), level)
    return {code: next(iter(levels[code].values())) for code in in_order_of_codes(levels) if len(levels[code]) == 1}


def shared_value_labels(of_each: Collection[Mapping[str, Labels]]) -> ValueLabels:
    columns = dict.fromkeys(column for by_column in of_each for column in by_column)
    return {column: shared_labels(by_column.get(column, {}) for by_column in of_each) for column in columns}


def in_order_of_codes(codes: Iterable[str]) -> list[str]:
    return sorted(codes, key=lambda code: (np.nan_to_num(number_or_nan(code), nan=np.inf), code))


def level_of(written: str, labels: Labels) -> str:
    """Return the level that a site means by a code or a word."""
    if any(written.casefold() == level.casefold() for level in labels.values()):
        return written
    return labels.get(tidied(written), written)


def are_codes(levels: Collection[str] | None) -> bool:
    return levels is None or (bool(levels) and all(map(_is_number, levels)))


def are_words(levels: Collection[str] | None) -> bool:
    return bool(levels) and not any(map(_is_number, levels or ()))


def are_of_two_kinds(first: Collection[str], second: Collection[str]) -> bool:
    """Return whether one column has only codes, and the other only words."""
    return (are_codes(first) and are_words(second)) or (are_words(first) and are_codes(second))


def _is_number(level: str) -> bool:
    return bool(np.isfinite(number_or_nan(tidied(level))))


def require_one_coding(column: str, sites: Mapping[str, Coding], keys: DataConfig) -> None:
    """Refuse a column whose levels only a guess could match. `sites` is keyed by how messages name each."""
    if len(sites) < 2 or column in column_names(keys.accept_differences):
        return
    listed = [level for name, levels in keys.levels.items() if column_name(name) == column for level in levels]
    positive = keys.positive if column == column_name(keys.label_column) else []
    problem = next(_conflicts(column, sites, listed), None) or _unmatched(column, sites, positive)
    if problem:
        accept = config_line("data.accept_differences", [*keys.accept_differences, column])
        raise Declined(f"{problem}\n  If the levels really differ: {accept}")


def _conflicts(column: str, sites: Mapping[str, Coding], listed: Collection[str]) -> Iterator[str]:
    """Yield each code that has two labels, unless the labels themselves match the sites' levels."""
    labelled = {site: coding.labels for site, coding in sites.items() if coding.labels}
    for (first, ours), (second, theirs) in combinations(labelled.items(), 2):
        for code in in_order_of_codes(ours.keys() & theirs.keys()):
            if ours[code].casefold() == theirs[code].casefold():
                continue
            start = (
                f"The column {column} has the code {_shown([code])} for {_shown([ours[code]])} in {first}, "
                f"and for {_shown([theirs[code]])} in {second}."
            )
            is_renumbered = is_among(ours[code], theirs.values()) or is_among(theirs[code], ours.values())
            if not (is_renumbered or (is_among(ours[code], listed) and is_among(theirs[code], listed))):
                line = config_line("data.levels", {column: in_order_of_codes({*ours, *theirs})})
                yield f"{start}\n  If each code means the same at every site: {line}"
            for site, (levels, labels) in sites.items():
                if not labels and (levels is None or is_among(code, levels)):
                    yield f"{start} So its meaning in {site} is unknown.\n  {_recode(column, site, code)}"


def _unmatched(column: str, sites: Mapping[str, Coding], positive: Collection[str]) -> str | None:
    """Return why two sites have no level in common, if one has codes or value labels and the other words."""
    labels = shared_labels(coding.labels for coding in sites.values())
    named: dict[str, list[str] | None] = {}
    for site, (levels, own) in sites.items():
        if levels is None:
            named[site] = list(labels.values()) or None
        elif levels:
            named[site] = [level if own else level_of(level, labels) for level in levels]
    if all(levels and len(levels) == 1 for levels in named.values()):  # such a column names the site
        return None
    for site, words in named.items():
        if not words or not are_words(words) or sites[site].labels or are_codes(sites[site].levels):
            continue
        for other, levels in named.items():
            if positive and all(any(is_among(level, positive) for level in part or ()) for part in (words, levels)):
                continue
            is_unknown = sites[other].labels and not any(is_among(word, labels.values()) for word in words)
            if is_unknown or are_codes(levels):
                there = _shown(levels) if levels else "numbers"
                return (
                    f"The column {column} has {_shown(words)} in {site}, and {there} in {other}. No value label says "
                    f"which is which.\n  {_recode(column, site, words[0])}"
                )
    return None


def _recode(column: str, site: str, value: str) -> str:
    command = f"fedjax-ssp policy --recode {column} {_shown([value])}=THEIRS ..."
    return f"Write it alike in {site}. A real site can do that in its policy: {command}"


def _shown(levels: Iterable[str]) -> str:
    return ", ".join(printable(level[:40]) for level in [*levels][:_MAX_SHOWN])
