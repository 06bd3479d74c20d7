"""The rules for what Cox's model discloses about the times of events."""

from collections.abc import Callable

import numpy as np

from fedjax_ssp.data.survival import life_table, times_and_events
from fedjax_ssp.disclosure.cells import People, group_starts, person_numbers, rounded

_FLOAT32 = 1 + 2e-7  # in float32, a time of 0.3 is a little more than 0.3


def has_few_events(y: np.ndarray, people: People) -> bool:
    """Return whether 1 to K - 1 people have had the event. A sum of so few times would come close to the times."""
    return people.are_few(times_and_events(y)[1])


def released_hazards(
    y: np.ndarray, people: People, exact: Callable[[np.ndarray], np.ndarray], per_event: float, at: np.ndarray
) -> np.ndarray:
    """Return a site's cumulative hazard at the times `at`. It is NaN where fewer than K people are still followed.

    It is `exact` at round times between which nobody, or K people or more, have had the event, and linear between
    them. Those times depend on the rows alone, so no choice of `at`, in this study or another, shows any more.
    With fewer than K such people in all, their rounded number times `per_event` is spread evenly over the follow-up.
    """
    times, has_event = times_and_events(y)
    end = _end_of_follow_up(times, people)
    if end is None:
        return np.full(len(at), np.nan)
    if people.min_cell_size == 1:
        return np.where(at <= end * _FLOAT32, exact(at * _FLOAT32), np.nan)
    table = life_table(y, end)
    grid = table.step * np.arange(1, len(table.events) + 1)
    reach = np.minimum(grid * _FLOAT32, end)
    events = np.flatnonzero(has_event & (times <= end))
    events = events[np.argsort(times[events], kind="stable")]
    with_event = people.take(events)
    if people.is_small(count := with_event.total(len(events))):
        knots, hazards = grid[-1:], np.array([rounded(count, people.min_cell_size) * per_event])
    else:
        so_far = np.searchsorted(times[events], reach, "right")
        is_knot = np.isin(so_far, [*group_starts(so_far.tolist(), len(events), with_event), len(events)])
        knots, hazards = grid[is_knot], exact(reach[is_knot])
    interpolated = np.interp(at, np.append(0, knots), np.append(0, hazards))
    return np.where(at <= grid[-1] * _FLOAT32, interpolated, np.nan)


def _end_of_follow_up(times: np.ndarray, people: People) -> float | None:
    """Return the latest time at which K people are still followed, or None if there are fewer people."""
    if people.total(len(times)) < people.min_cell_size:
        return None
    if people.ids is not None:
        persons = person_numbers(people.ids)
        latest = np.full(persons.max() + 1, -1.0)
        np.maximum.at(latest, persons, times)
        times = latest
    return float(np.partition(times, -people.min_cell_size)[-people.min_cell_size])
