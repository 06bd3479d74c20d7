"""The server's steps that are noted but not yet run, as tables for one compiled call."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.core.method import Change, Receipt

_LINES, _LARGEST_PIECE = 256, 16


class StepTables(NamedTuple):
    arrivals: Any  # for each accelerator, lines of: owner, slot, memory row, sender, number among all arrivals, Receipt
    marks: Any  # at the start and after each commit: the snapshot row to fill, and each accelerator's lines so far
    counts: Any  # of commits, and of each accelerator's lines
    changes: Any  # the `Change` of each commit
    at_work: Any  # the devices at work, if a transform weighs the arrivals


class StepQueue:
    def __init__(self, accelerators: int, spare_row: int) -> None:
        """Snapshots that no job wants go to `spare_row`, since a branch in the program would copy the model."""
        self.arrivals = 0
        self._spare_row = spare_row
        self._lines: list[list[tuple]] = [[] for _ in range(accelerators)]
        self._marks = [[spare_row] + [0] * accelerators]
        self._changes = np.zeros((_LINES, len(Change._fields)), np.float32)

    def __bool__(self) -> bool:
        return self.arrivals > 0 or len(self._marks) > 1 or self._marks[0][0] != self._spare_row

    @property
    def full(self) -> bool:
        return max(self.arrivals, len(self._marks)) == _LINES

    def receive(self, owner: int, slot: int, memory_row: int, sender: int, receipt: Receipt, for_all: bool) -> None:
        for lines in self._lines if for_all else [self._lines[owner]]:
            lines.append((owner, slot, memory_row, sender, self.arrivals, *receipt))
        self.arrivals += 1

    def commit(self, change: Change) -> None:
        self._changes[len(self._marks)] = change
        self._marks.append([self._spare_row, *map(len, self._lines)])

    def publish(self, row: int) -> None:
        self._marks[-1][0] = row

    def tables(self, at_work: np.ndarray | None) -> StepTables:
        floats = len(Receipt._fields)
        marks = np.zeros((_LINES, len(self._marks[0])), np.int32)
        marks[: len(self._marks)] = self._marks
        counts = np.array([len(self._marks) - 1, *map(len, self._lines)], np.int32)
        return StepTables(as_tables(self._lines, (_LINES, 5 + floats), floats), marks, counts, self._changes, at_work)

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray | None, int]]:
        """The same steps in a few fixed sizes: some arrivals, the `Change` of a commit if any, and a snapshot row."""
        lines, floats = self._lines[0], len(Receipt._fields)
        table = as_tables([lines], (len(lines), 5 + floats), floats)[0]
        if self._marks[0][0] != self._spare_row:
            yield table[:0], None, self._marks[0][0]
        start = 0
        for mark, (row, end, *_) in enumerate([*self._marks[1:], [self._spare_row, len(lines)]], 1):
            commits = mark < len(self._marks)
            while start < end or commits:
                piece = table[start : start + min(_LARGEST_PIECE, (1 << (end - start).bit_length()) // 2)]
                piece[:, 4], start = np.arange(len(piece)), start + len(piece)
                if start == end and commits:
                    yield piece, self._changes[mark], row
                    break
                yield piece, None, self._spare_row


def as_tables(lines: Sequence[Sequence[Sequence[float]]], shape: tuple[int, int], floats: int) -> np.ndarray:
    """One int32 array is one transfer. The last `floats` columns hold the bits of float32 values."""
    tables = np.zeros((len(lines), *shape), np.int32)
    for table, own in zip(tables, lines, strict=True):
        if own:
            values = np.array(own, float)
            table[: len(own), :-floats] = values[:, :-floats]
            table[: len(own), -floats:] = values[:, -floats:].astype(np.float32).view(np.int32)
    return tables
