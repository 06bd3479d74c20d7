"""What may leave a site about the rows that `data.where` excludes: only their numbers, by the rule for counts."""

from itertools import accumulate

from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.flow import total_ineligible
from fedjax_ssp.disclosure.cells import rounded


def excludes_few(data: Dataset, min_cell_size: int) -> bool:
    """Return whether some step leaves out the rows of 1 to K - 1 people. All the study's counts are then rounded."""
    return any(0 < site.fewest_people < min_cell_size for site in data.excluded.values())


def remaining_rows(data: Dataset, used: int) -> tuple[int, ...]:
    """Return the number of rows that are read, and the number that remain after each step of the reader."""
    steps = [*(total_ineligible(data.excluded) or ()), data.unlabelled]
    return tuple(accumulate(reversed(steps), initial=used))[::-1]


def released_ineligible(data: Dataset, rounding: int) -> list[int] | None:
    """Return the counts of `Excluded.ineligible`. If all round to 0, they read as if no row were excluded."""
    counts = [rounded(count, rounding) for count in total_ineligible(data.excluded) or ()]
    return counts if any(counts) else None
