"""The counts behind a survival curve."""

import numpy as np

from fedjax_ssp.data.survival import LifeTable, life_table
from fedjax_ssp.disclosure.cells import People, rounded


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
    return LifeTable(rounded(table.rows, rounding), table.step, events, censored, min_cell_size)
