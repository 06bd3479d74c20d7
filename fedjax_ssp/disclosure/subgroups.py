"""Scores by subgroup. Neither a subgroup, nor the whole less the subgroups, may be about a few people."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedjax_ssp.disclosure.scores import ScoredRows, released_scores, risk_groups
from fedjax_ssp.scoring.scored import Scored


class Subgroups(NamedTuple):
    """A site's rows by their value of `data.by`."""

    rows: Mapping[str, np.ndarray] = {}  # of each value that is disclosed
    rest: np.ndarray = np.zeros(0, int)  # of the others, which are neither named nor scored

    @property
    def withholds_some(self) -> bool:
        return bool(len(self.rest))


def disclosed_subgroups(by_value: Mapping[str, np.ndarray], rows: ScoredRows) -> Subgroups:
    """Return the subgroups that may be scored.

    The scores of the rest follow by subtraction, so the smallest subgroups join it until it could be scored itself.
    """
    if rows.people.min_cell_size == 1:
        return Subgroups(by_value)
    shown = {value: part for value, part in by_value.items() if _stands_alone(rows.take(part))}
    if not _stands_alone(rows):
        shown = {}
    is_rest = np.ones(len(rows.y), bool)
    for part in shown.values():
        is_rest[part] = False
    while shown and is_rest.any() and not _stands_alone(rows.take(np.flatnonzero(is_rest))):
        is_rest[shown.pop(min(shown, key=lambda value: len(shown[value])))] = True
    return Subgroups(shown, np.flatnonzero(is_rest))


def _stands_alone(rows: ScoredRows) -> bool:
    """Return whether rows need no protection. A value that one sum caps and another does not would follow from both."""
    return not (rows.are_too_few or rows.has_small_class or rows.outliers().any())


def released_with_subgroups(
    exact: Scored, rows: ScoredRows, subgroups: Subgroups, has_small_cell: bool
) -> Scored | None:
    """Return the part of the scores of the whole and of its subgroups that may leave.

    The risk groups of the whole are those of the subgroups and of the rest. Groups that were cut in two ways could
    differ by one person.
    """
    whole = released_scores(exact, rows, has_small_cell)
    if whole is None:
        return None
    released = []
    for value, scored in exact.subgroups:
        part = released_scores(scored, rows.take(subgroups.rows[value]), whole.is_rounded)
        assert part is not None
        released.append((value, part))
    whole = whole._replace(subgroups=tuple(released))
    if not len(whole.groups):
        return whole
    groups = [part.groups for _, part in released]
    if subgroups.withholds_some:
        rest, people = exact.groups[subgroups.rest], rows.people.take(subgroups.rest)
        groups.append(risk_groups(rest[:, 0], rest[:, 1] == 1, people, people.min_cell_size))
    return whole._replace(groups=np.concatenate(groups))


def findings_on_subgroups(sites: Mapping[str, Subgroups]) -> list[str]:
    """Return which sites of a local run would be missing from some subgroups if they were real."""
    return [
        f"Site {site!r} would leave {len(subgroups.rest):,} rows out of the subgroups, to protect a few people."
        for site, subgroups in sites.items()
        if subgroups.withholds_some
    ]
