"""Brings the training examples to the accelerators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_ssp.core.read_ahead import Draw, ReadAhead
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.simulate.layout import Layout
from fedjax_ssp.simulate.placement import Placement, round_up

Block = Sequence[Sequence[Draw]]  # for each accelerator, what one call takes


class MemoryFeed:
    """Keeps the examples on the accelerators. If they need more than `room` bytes, it copies them for each block."""

    def __init__(self, data: FederatedData, layout: Layout, placement: Placement, room: int | None) -> None:
        self._placement = placement
        self._sizes = data.sizes.tolist()
        needed = round_up(max(int(data.sizes[members].sum()) for members in layout.members))
        rows_that_fit = needed if room is None else room // (data.x[0].nbytes + data.y[0].nbytes)
        self._on_host = data if needed > rows_that_fit else None
        self._capacity = max(int(rows_that_fit), max(self._sizes)) if self._on_host else needed
        if not self._on_host:
            self._resident = self._place(data, [members.tolist() for members in layout.members])

    def fitting(self, draws: Sequence[Draw]) -> int:
        """Return how many of these, from the first on, have room for their examples on one accelerator."""
        sizes = [self._sizes[draw.job.device] for draw in draws]
        return int(np.searchsorted(np.cumsum(sizes), self._capacity, "right"))

    def for_block(self, block: Block) -> tuple[Any, dict[int, int]]:
        """Return the block's examples, and each device's offset in those of its accelerator."""
        return self._place(self._on_host, _devices(block)) if self._on_host else self._resident

    def _place(self, data: FederatedData, devices: list[list[int]]) -> tuple[Any, dict[int, int]]:
        def place(array: np.ndarray) -> Any:
            return self._placement.split(
                self._capacity, array, lambda number: array[data.rows_of(np.array(devices[number], int))]
            )

        return (place(data.x), place(data.y), None), _offsets(devices, self._sizes)


class DiskFeed:
    """Reads each block's examples from the disk, while the accelerators compute the blocks before."""

    def __init__(self, reader: ReadAhead, sizes: Sequence[int], placement: Placement) -> None:
        self._reader = reader
        self._sizes = sizes
        self._placement = placement
        self.fitting = reader.fitting

    def for_block(self, block: Block) -> tuple[Any, dict[int, int]]:
        read = {number: self._reader.read(block[number]) for number in self._placement.local_numbers}

        def place(field: int, like: np.ndarray) -> Any:
            return self._placement.split(len(like), like, lambda number: read[number][field])

        examples = tuple(place(*numbered) for numbered in enumerate(next(iter(read.values()))))
        return examples, _offsets(_devices(block), self._sizes)


def reading_ahead(task: Task, data: FederatedData, room: int | None) -> ReadAhead | None:
    """Return the reader of the examples, if they stay on the disk."""
    if not task.on_disk:
        return None
    return ReadAhead(task, data.sizes.tolist(), lambda device: data.examples_of(device)[:2], data.y, room)


def room_for_data(limit_mb: float | None, memory_limit: int | None) -> int | None:
    """Return the bytes that an accelerator has for examples, by `runtime.data_memory_mb` or else its own size."""
    if limit_mb is not None:
        return int(limit_mb * 1e6)
    return memory_limit and memory_limit // 2


def _devices(block: Block) -> list[list[int]]:
    return [[draw.job.device for draw in draws] for draws in block]


def _offsets(devices: list[list[int]], sizes: Sequence[int]) -> dict[int, int]:
    offsets = {}
    for members in devices:
        offset = 0
        for device in members:
            offsets[device] = offset
            offset += sizes[device]
    return offsets
