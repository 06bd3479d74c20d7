"""The rule that makes the analyses of one protocol round their counts together."""

from collections.abc import Iterable, Sequence

import numpy as np


def must_all_round(row_counts: Sequence[Sequence[int]], have_small_cells: Iterable[bool], min_cell_size: int) -> bool:
    """Return whether a site must round in all the analyses, given each one's numbers of rows after each step.

    One's exact counts would undo another's rounding, and two exact counts that are close would give a small cell.
    """
    counts = np.unique([count for counts in row_counts for count in counts])
    return len(row_counts) > 1 and (bool((np.diff(counts) < min_cell_size).any()) or any(have_small_cells))
