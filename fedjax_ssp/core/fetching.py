"""Reads examples that stay on the disk, for data sets that do not fit in memory.

The host usually reads them before a program starts (`read_ahead.py`). Where it cannot, the program holds each example's
place on the disk, and calls back to the host for each batch.
"""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.errors import RunError


class OnDisk(Protocol):
    """What this module needs of a data set's `Reader`."""

    @property
    def stride(self) -> int: ...

    @property
    def holds_labels(self) -> bool: ...

    def blank(self) -> np.ndarray: ...

    def read(self, positions: np.ndarray) -> np.ndarray: ...


class Fetcher:
    """Reads examples for a compiled program, and remembers the first failure.

    A failed read returns zeros. If it raised, the other accelerators would wait for ever for the one that stopped.
    `require_fetched` raises the failure later.
    """

    def __init__(self, source: OnDisk) -> None:
        self._source = source
        self.stride = source.stride
        self.holds_labels = source.holds_labels
        blank = source.blank()
        self.shape = (blank.shape[1] + 1,) if source.holds_labels else blank.shape[1:]
        self.dtype = blank.dtype
        self.example_bytes = math.prod(self.shape) * self.dtype.itemsize
        self.failure: str | None = None

    def read(self, positions: Any) -> np.ndarray:
        positions = np.asarray(positions)
        shape = (*positions.shape[:-1], *self.shape)
        try:
            if positions.size:
                return self._source.read(positions.reshape(-1, positions.shape[-1])).reshape(shape)
        except RunError as error:
            self.failure = self.failure or str(error)
        return np.zeros(shape, self.dtype)

    def split(self, rows: Any, y: Any) -> tuple[Any, Any]:
        """Return the inputs and the labels, from what `read` returned and the stored labels."""
        return (rows[:, :-1], rows[:, 1:]) if self.holds_labels else (rows, y)

    def fetched(self, places: Any, y: Any, within: Any) -> tuple[Any, Any]:
        """Return the inputs and labels at these places, from inside a compiled program.

        One place stands for `stride` examples, and `within` chooses among them.
        """
        shape = jax.ShapeDtypeStruct((len(places), *self.shape), self.dtype)
        places = jnp.asarray(places).at[:, -1].add(within)
        return self.split(jax.pure_callback(self.read, shape, places, vmap_method="expand_dims"), y)


def require_fetched(source: Fetcher | None, results: Any) -> None:
    """Wait for `results`, and raise `RunError` if a read failed. Call this before they are saved, scored or sent."""
    if source:
        jax.block_until_ready(results)
        if source.failure:
            raise RunError(source.failure)


def in_memory(source: Fetcher | None, x: Any, y: Any) -> tuple[Any, Any]:
    """Return stored examples as inputs and labels. If they stay on the disk, the host reads them now."""
    return (x, y) if source is None else source.split(source.read(x), y)
