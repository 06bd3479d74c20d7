"""Reads batches from the disk inside compiled programs, for data sets that do not fit in memory.

The program holds only each example's position on the disk, and calls back to the host for each batch.
"""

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
        self.failure: str | None = None

    def read(self, positions: Any) -> np.ndarray:
        positions = np.asarray(positions)
        try:
            return self._source.read(positions.reshape(-1, positions.shape[-1])).reshape(
                *positions.shape[:-1], *self.shape
            )
        except RunError as error:
            self.failure = self.failure or str(error)
            return np.zeros((*positions.shape[:-1], *self.shape), self.dtype)


def require_fetched(source: Fetcher | None, results: Any) -> None:
    """Wait for `results`, and raise `RunError` if a read failed. Call this before they are saved, scored or sent."""
    if source:
        jax.block_until_ready(results)
        if source.failure:
            raise RunError(source.failure)


def fetched(source: Fetcher | None, x: Any, y: Any, within: Any = 0) -> tuple[Any, Any]:
    """Return the examples and labels at the positions `x`, or `x` and `y` themselves if the data is in memory.

    One position stands for `stride` examples, and `within` chooses among them.
    """
    if source is None:
        return x, y
    shape = jax.ShapeDtypeStruct((len(x), *source.shape), source.dtype)
    rows = jax.pure_callback(source.read, shape, jnp.asarray(x).at[:, -1].add(within), vmap_method="expand_dims")
    return (rows[:, :-1], rows[:, 1:]) if source.holds_labels else (rows, y)
