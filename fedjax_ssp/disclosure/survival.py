"""The counts behind a survival curve, and the sums behind the log-rank test."""

from collections.abc import Mapping

import numpy as np

from fedjax_ssp.data.survival import LifeTable, LogRankSums, ended_before, life_table, log_rank_sums, times_and_events
from fedjax_ssp.disclosure.cells import People, rounded

_TINY_SITE = 10  # times K people. Below that, the log-rank sums can be searched for the order of the events.


def released_life_table(y: np.ndarray, people: People, rounding: int) -> LifeTable | None:
    """Return cumulative events and censorings at round times, each rounded to a multiple of K.

    The grid ends where K people are still followed, so it does not show the longest time. `rounding` is the study's,
    for the total.
    """
    min_cell_size = people.min_cell_size
    if people.total(len(y)) < min_cell_size:
        return None
    order = np.argsort(-np.abs(y))
    latest = np.abs(y[order])
    if people.ids is not None:  # each person's latest
        latest = latest[np.sort(np.unique(people.ids[order], return_index=True)[1])]
    table = life_table(y, float(latest[min_cell_size - 1]))
    events, censored = (rounded(counts, min_cell_size).tolist() for counts in (table.events, table.censored))
    # Each kind is rounded by itself, so this series steps at the same people as those two, and splits no group of K.
    ended = rounded(ended_before(y, table), min_cell_size).sum(axis=0).tolist()
    return LifeTable(rounded(table.rows, rounding), table.step, events, censored, min_cell_size, ended)


def log_rank_concern(groups: Mapping[str, tuple[np.ndarray, People]], min_cell_size: int) -> str | None:
    """Return why a site's log-rank sums need a person's approval, or `--allow-small-cells`. They are not rounded."""
    compared = [groups[name] for name in released_log_rank(groups, False, 1).groups]
    events = [(times_and_events(y)[1], people) for y, people in compared]
    if any(people.are_few(has_event) or people.are_few(~has_event) for has_event, people in events):
        return (
            f"In one of the groups, fewer than {min_cell_size} of your people have had the event, or have not had it. "
            "The log-rank sums could show the coordinator their number."
        )
    if 0 < sum(len(y) for y, _ in compared) < _TINY_SITE * min_cell_size:
        return (
            f"The groups have fewer than {_TINY_SITE * min_cell_size} of your people. The log-rank sums could show the "
            "coordinator the order of their events."
        )
    return None


def released_log_rank(
    groups: Mapping[str, tuple[np.ndarray, People]], has_rare_group: bool, rounding: int
) -> LogRankSums:
    """Return a site's sums over its groups of K people or more, if K people in them have had the event.

    The rule looks at the events of all those groups together. To pick sites by one group's events would bias the test.
    """
    compared = {
        name: (y, people) for name, (y, people) in groups.items() if people.total(len(y)) >= people.min_cell_size
    }
    # Where nothing is rounded there is no small cell, so a site that sends no sums has only zeros to add.
    withheld = LogRankSums([], [], [], is_complete=rounding == 1)
    if len(compared) < 2:
        return withheld
    times = [y for y, _ in compared.values()]
    ids = [people.ids for _, people in compared.values() if people.ids is not None]
    everyone = next(iter(compared.values()))[1]._replace(ids=np.concatenate(ids) if ids else None)
    has_event = times_and_events(np.concatenate(times))[1]
    if everyone.total(len(has_event)) < len(has_event):  # the test takes each row for another person
        return withheld._replace(is_complete=False)
    if everyone.count(has_event) < everyone.min_cell_size:
        return withheld._replace(is_complete=rounding == 1 and not has_event.any())
    excess, covariance = log_rank_sums(times)
    leaves_out = has_rare_group or any(len(y) for name, (y, _) in groups.items() if name not in compared)
    return LogRankSums(list(compared), excess.tolist(), covariance.tolist(), not leaves_out)
