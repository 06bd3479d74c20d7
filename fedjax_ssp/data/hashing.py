"""Hashes that are the same in every process, and for a row whatever the other rows are."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedjax_ssp.data.threads import in_threads

_SAMPLE = 1000
_ROWS_AT_ONCE = 2**16


def scrambled(*parts: int | np.ndarray) -> np.ndarray:
    """Hash whole numbers, with SplitMix64's finaliser."""
    state = np.ones(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state ^= state >> shift
            state *= np.uint64(factor)
    return state


def hashes_of(items: Iterable[bytes], key: bytes = b"") -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(item, digest_size=8, key=key).digest() for item in items), "<u8")


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted distinct values, each value's index among them, and their counts. Quick where they are few."""
    if values.dtype.kind == "i" and len(values) and 0 <= values.min() <= values.max() < len(values):
        counts = np.bincount(values)
        different = np.flatnonzero(counts)
        return different.astype(values.dtype), (np.cumsum(counts > 0) - 1).take(values), counts[different]
    different = np.unique(values[:: max(1, len(values) // _SAMPLE)])
    places = np.searchsorted(different, values).clip(max=len(different) - 1)
    if (is_missed := different[places] != values).any():
        different = np.union1d(different, values[is_missed])
        places = np.searchsorted(different, values)
    return different, places, np.bincount(places)


def occurrence_numbers(values: np.ndarray) -> np.ndarray:
    """Return how many equal values come before each."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), int)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def value_hashes(values: np.ndarray) -> np.ndarray:
    different, places, _ = distinct(values)
    return hashes_of(str(value).encode() for value in different.tolist())[places]


def row_hashes(x: np.ndarray, columns: Sequence[str] | None, categories: Mapping[str, list[str]]) -> np.ndarray:
    """Return a hash of each raw row of a table or, with no `columns`, of any examples."""
    if columns is None:
        return hashes_of(row.tobytes() for row in x)
    return hashes_by_columns(dict(zip(columns, x.T, strict=True)), categories)


def hashes_by_columns(columns: Mapping[str, np.ndarray], categories: Mapping[str, list[str]]) -> np.ndarray:
    """Return a hash of each row of a table whose columns are separate arrays."""
    words = {name: hashes_of(level.lower().encode() for level in (*levels, "")) for name, levels in categories.items()}
    hashes = np.zeros(len(next(iter(columns.values()))), np.uint64)

    def mix(start: int) -> None:
        state = hashes[start : start + _ROWS_AT_ONCE]
        for name in sorted(columns):
            values = columns[name][start : start + _ROWS_AT_ONCE]
            if name in words:
                state += words[name][np.where(np.isnan(values), -1, values).astype(int)]
            else:
                state += np.fmin(values + 0.0, np.inf).view(np.uint64)  # one zero, and one missing value
            state ^= state >> 31
            state *= np.uint64(0xBF58476D1CE4E5B9)

    in_threads(mix, range(0, len(hashes), _ROWS_AT_ONCE), len(hashes))
    return hashes
