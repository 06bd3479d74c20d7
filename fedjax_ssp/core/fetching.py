"""Examples that stay on the disk. A program holds their places, and asks the host for each batch."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.errors import RunError


class OnDisk(Protocol):
    """`data/dataset.py` has the rules of a `Reader`."""

    @property
    def stride(self) -> int: ...

    @property
    def holds_labels(self) -> bool: ...

    def blank(self) -> np.ndarray: ...

    def read(self, places: np.ndarray) -> np.ndarray: ...


class Fetcher:
    """A read that fails gives zeros, since the other accelerators would wait for ever for one that had stopped."""

    def __init__(self, source: OnDisk) -> None:
        self._source, self.stride, self.holds_labels = source, source.stride, source.holds_labels
        blank = source.blank()
        self.shape, self.dtype = (blank.shape[1] + 1,) if source.holds_labels else blank.shape[1:], blank.dtype
        self.failure: str | None = None

    def read(self, places: Any) -> np.ndarray:
        places = np.asarray(places)
        try:
            return self._source.read(places.reshape(-1, places.shape[-1])).reshape(*places.shape[:-1], *self.shape)
        except RunError as error:
            self.failure = self.failure or str(error)
            return np.zeros((*places.shape[:-1], *self.shape), self.dtype)


def require_fetched(source: Fetcher | None, results: Any) -> None:
    """Call it before results are saved, scored or sent."""
    if source:
        jax.block_until_ready(results)
        if source.failure:
            raise RunError(source.failure)


def fetched(source: Fetcher | None, x: Any, y: Any, within: Any = 0) -> tuple[Any, Any]:
    """The examples themselves. `within` picks one of the `stride` that each place stands for."""
    if source is None:
        return x, y
    like = jax.ShapeDtypeStruct((len(x), *source.shape), source.dtype)
    rows = jax.pure_callback(source.read, like, jnp.asarray(x).at[:, -1].add(within), vmap_method="expand_dims")
    return (rows[:, :-1], rows[:, 1:]) if source.holds_labels else (rows, y)
