"""A queue of the server's steps, which the mesh executor turns into tables and runs in one compiled call."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.core.method import Change, Receipt

_TABLE_LENGTH = 256
_LARGEST_PIECE = 16


class _ArrivalAddress(NamedTuple):
    """The start of an arrival's line in a table. The fields of its `Receipt` follow."""

    owner: Any  # the accelerator that holds the upload
    slot: Any  # the upload's row there
    memory_row: Any  # the row of the sender's memory and state
    sender: Any
    number: Any  # the arrival's position in the queue, and so the row of its report


ARRIVAL_INTEGERS = len(_ArrivalAddress._fields)
_ARRIVAL_FLOATS = len(Receipt._fields)


class StepTables(NamedTuple):
    """A `StepQueue` as arrays of fixed shape."""

    arrivals: Any  # for each accelerator, one line for each arrival that it must process
    # Row 0 is for the start, and row k for the kth commit. Each has the snapshot row to which the global model is then
    # copied, and for each accelerator the number of its arrivals so far.
    marks: Any
    counts: Any  # the number of commits, and each accelerator's number of arrivals
    changes: Any  # the `Change` of each commit
    at_work: Any  # the devices at work, if a transform weighs the arrivals


class StepQueue:
    """The arrivals, commits and snapshots that the server has yet to run, in order.

    The program copies the model after every commit. A copy that no job needs goes to `spare_row`, since a branch in the
    program would itself copy the model.
    """

    def __init__(self, accelerators: int, spare_row: int) -> None:
        self.arrivals = 0
        self._spare_row = spare_row
        self._lines: list[list[tuple]] = [[] for _ in range(accelerators)]
        self._marks = [[spare_row] + [0] * accelerators]
        self._changes = np.zeros((_TABLE_LENGTH, len(Change._fields)), np.float32)

    def __bool__(self) -> bool:
        return self.arrivals > 0 or len(self._marks) > 1 or self._marks[0][0] != self._spare_row

    @property
    def full(self) -> bool:
        return max(self.arrivals, len(self._marks)) == _TABLE_LENGTH

    def receive(self, owner: int, slot: int, memory_row: int, sender: int, receipt: Receipt, for_all: bool) -> None:
        """Queue an arrival on its owner, or with `for_all` on every accelerator."""
        for lines in self._lines if for_all else [self._lines[owner]]:
            lines.append((owner, slot, memory_row, sender, self.arrivals, *receipt))
        self.arrivals += 1

    def commit(self, change: Change) -> None:
        """Queue a commit of the arrivals so far."""
        self._changes[len(self._marks)] = change
        self._marks.append([self._spare_row, *map(len, self._lines)])

    def snapshot(self, row: int) -> None:
        """Queue a copy of the global model, as of the last queued commit, into this row of the snapshots."""
        self._marks[-1][0] = row

    def tables(self, at_work: np.ndarray | None) -> StepTables:
        """Return the queue as the input of `MeshPrograms.serve`."""
        arrivals = as_tables(self._lines, (_TABLE_LENGTH, ARRIVAL_INTEGERS + _ARRIVAL_FLOATS), _ARRIVAL_FLOATS)
        marks = np.zeros((_TABLE_LENGTH, len(self._marks[0])), np.int32)
        marks[: len(self._marks)] = self._marks
        counts = np.array([len(self._marks) - 1, *map(len, self._lines)], np.int32)
        return StepTables(arrivals, marks, counts, self._changes, at_work)

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray | None, int]]:
        """Yield the queue as inputs of `LanePrograms.step`: arrivals, a commit's `Change` or None, and a snapshot row.

        The number of arrivals in a piece is 0 or a power of two, so that few programs are compiled.
        """
        lines = self._lines[0]
        table = as_tables([lines], (len(lines), ARRIVAL_INTEGERS + _ARRIVAL_FLOATS), _ARRIVAL_FLOATS)[0]
        if self._marks[0][0] != self._spare_row:
            yield table[:0], None, self._marks[0][0]
        start = 0
        for mark, (row, end, *_) in enumerate([*self._marks[1:], [self._spare_row, len(lines)]], 1):
            commits = mark < len(self._marks)
            while start < end or commits:
                piece = table[start : start + min(_LARGEST_PIECE, (1 << (end - start).bit_length()) // 2)]
                piece[:, _ArrivalAddress._fields.index("number")] = np.arange(len(piece))
                start += len(piece)
                if start == end and commits:
                    yield piece, self._changes[mark], row
                    break
                yield piece, None, self._spare_row


def as_tables(lines: Sequence[Sequence[Sequence[float]]], shape: tuple[int, int], floats: int) -> np.ndarray:
    """Return each accelerator's lines as one int32 array, which takes one transfer.

    The last `floats` columns hold the bits of float32 values.
    """
    tables = np.zeros((len(lines), *shape), np.int32)
    for table, rows in zip(tables, lines, strict=True):
        if rows:
            values = np.array(rows, float)
            table[: len(rows), :-floats] = values[:, :-floats]
            table[: len(rows), -floats:] = values[:, -floats:].astype(np.float32).view(np.int32)
    return tables
