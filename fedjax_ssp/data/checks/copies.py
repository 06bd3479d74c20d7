"""Finds rows and files that are there more than once, and so would be both trained and tested on."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fedjax_ssp.data.checks.findings import Finding
from fedjax_ssp.data.hashing import hashes_by_columns

COPIES = "equal rows"  # in place of a group column's name
_SAMPLE = 10_000
_MIN_ORIGINALS = 20
_MAX_COPIES_EACH = 50
_MANY = 0.05  # of the rows
_FIRST_COLUMNS = 5


def may_have_copies(columns: Mapping[str, np.ndarray], categories: Mapping[str, list[str]]) -> bool:
    """Return whether many rows are equal in the first few columns. If not, `has_copies` need not be asked."""
    ordered = np.sort(hashes_by_columns(dict(itertools.islice(columns.items(), _FIRST_COLUMNS)), categories))
    return bool(np.count_nonzero(ordered[1:] == ordered[:-1]) >= _MANY * len(ordered))


def has_copies(columns: Iterable[np.ndarray], hashes: np.ndarray) -> bool:
    """Return whether many of a table's rows repeat others, in so many details that it is no chance."""
    ordered = np.sort(hashes)
    if np.count_nonzero(ordered[1:] == ordered[:-1]) < _MANY * len(ordered):
        return False
    _, firsts, rows = np.unique(hashes, return_index=True, return_counts=True)
    if len(firsts) < _MIN_ORIGINALS or np.median(rows) > _MAX_COPIES_EACH:
        return False
    some = firsts[:_SAMPLE]
    shares = (np.unique(column[some], return_counts=True)[1] / len(some) for column in columns)
    chance_of_a_match = np.prod([share @ share for share in shares])
    return bool(chance_of_a_match * len(firsts) < 0.1)


def copied_files(names: Sequence[object], hashes: Sequence[np.ndarray]) -> Iterator[Finding]:
    """Find a file whose rows are mostly in another file too. `hashes` are those of each file's rows."""
    files = np.repeat(np.arange(len(names)), [*map(len, hashes)])
    _, firsts, places = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
    earliest = files[firsts][places]
    pairs, shared = np.unique((earliest * len(names) + files)[earliest != files], return_counts=True)
    for pair, rows in zip(pairs.tolist(), shared.tolist(), strict=True):
        first, later = divmod(pair, len(names))
        if 2 * rows <= min(len(hashes[first]), len(hashes[later])):
            continue
        for copy, other in ((later, first), (first, later)):
            # Where there are few different rows, any two files have them all.
            are_distinct = all(2 * len(np.unique(hashes[at])) > len(hashes[at]) for at in (copy, other))
            share = np.isin(hashes[copy], hashes[other]).mean()
            if are_distinct and share > (1 + _share_by_chance(hashes[other])) / 2:
                yield Finding(
                    "copied file",
                    f"{names[copy]}: {share:.0%} of its rows are also in {names[other]}. Leave out the copy or, "
                    'if the rows are equal by chance, set data.group_column to "none".',
                )


def _share_by_chance(hashes: np.ndarray) -> float:
    """Return how often another person's row would be in a file: as often as one of its own rows is there again."""
    counts = np.unique(hashes, return_counts=True)[1]
    return float(counts[counts > 1].sum() / len(hashes))
