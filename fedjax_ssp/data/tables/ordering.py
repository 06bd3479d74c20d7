"""Puts a table's rows in one order, whatever the file's, so that sorting a sheet changes nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.hashing import distinct
from fedjax_ssp.data.threads import in_threads

_SHORT_RUN = 4  # rows that are equal so far, on average


class Unsorted(NamedTuple):
    """Examples in a file's order."""

    columns: Sequence[np.ndarray]  # of `x`
    y: np.ndarray
    device: np.ndarray | None
    group: np.ndarray | None
    labels: np.ndarray  # by which to sort in place of `y`
    by: np.ndarray | None = None
    is_test: np.ndarray | None = None


def sort_examples(part: Unsorted, names: list[str] | None) -> tuple[Examples, np.ndarray]:
    """Return the sorted examples, and the place that each had before.

    Named columns are stored column by column, since they are read that way.
    """
    columns = part.columns
    places = sorted(range(len(columns)), key=names.__getitem__ if names else int, reverse=True)
    devices = [] if part.device is None else [distinct(part.device)[1]]
    last = [key for key in (part.labels if part.labels.ndim == 1 else None, part.group) if key is not None]
    last += [key for key in (part.by, part.is_test) if key is not None]
    order = sorting_order([*devices, *(columns[at] for at in places)], last)
    shape = len(order), len(columns)
    x = np.empty(shape, order="F") if names else np.empty(shape, columns[0].dtype)
    in_threads(lambda at: np.copyto(x[:, at], columns[at].take(order, mode="clip")), places, len(order))
    others = (None if ids is None else ids[order] for ids in (part.device, part.group, part.by, part.is_test))
    return Examples(x, part.y.take(order, axis=0), *others), order


def sorting_order(numbers: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> np.ndarray:
    """Return the order that sorts by each of `numbers`, which float64 must hold, and then of `others`. NaN comes last.

    NumPy sorts plain integers twenty times sooner than anything compares rows. So while many rows are equal, each is
    packed into one: its run of equal rows, the leading bits of its next key, and its place.
    """
    rows = len(numbers[0])
    order = np.arange(rows)
    runs = np.zeros(rows, np.uint64)  # for each place in `order`, the number of its run of rows that are equal so far
    places = order.astype(np.uint64)
    place_bits = rows.bit_length()
    settled = 0
    while settled < len(numbers) and _SHORT_RUN * (int(runs[-1]) + 1) <= rows:
        bits = _rising_bits(numbers[settled].take(order))
        run_bits = int(runs[-1]).bit_length() + 1
        packed = bits >> run_bits + place_bits
        packed <<= place_bits
        packed |= places
        packed |= np.left_shift(runs, 64 - run_bits, out=runs)
        packed.sort()
        moved = np.bitwise_and(packed, 2**place_bits - 1, out=runs).view(np.int64)
        order = order.take(moved)
        bits = bits.take(moved)
        packed >>= place_bits
        is_new = packed[1:] != packed[:-1]
        np.cumsum(np.append(False, is_new), out=runs)
        if (~is_new & (bits[1:] != bits[:-1])).any():  # the leading bits were too few
            break
        settled += 1

    is_same = runs[1:] == runs[:-1]
    tied = np.flatnonzero(np.append(is_same, False) | np.append(False, is_same))
    tied_rows = order[tied]
    keys = [
        runs[tied],
        *in_threads(lambda key: key.take(tied_rows, mode="clip"), [*numbers[settled:], *others], len(tied_rows)),
    ]
    table = pa.table({str(number): key for number, key in enumerate(keys)})
    order[tied] = tied_rows[pc.sort_indices(table, [(name, "ascending") for name in table.column_names]).to_numpy()]
    return order


def _rising_bits(values: np.ndarray) -> np.ndarray:
    """Return unsigned integers that sort as the values do."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.int64)  # which makes -0 into 0
    bits ^= bits >> 63 | np.iinfo(np.int64).min
    bits[np.isnan(values)] = -1
    return bits.view(np.uint64)
