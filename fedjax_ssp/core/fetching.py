"""Examples that stay on the disk. A program holds their places, and asks the host for each batch."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np


class OnDisk(Protocol):
    """`data/dataset.py` has the rules of a `Reader`."""

    @property
    def stride(self) -> int: ...

    @property
    def holds_labels(self) -> bool: ...

    def blank(self) -> np.ndarray: ...

    def read(self, places: np.ndarray) -> np.ndarray: ...


def fetched(source: OnDisk | None, x: Any, y: Any, within: Any = 0) -> tuple[Any, Any]:
    """The examples themselves. `within` picks one of the `stride` that each place stands for."""
    if source is None:
        return x, y
    blank = source.blank()
    shape = (blank.shape[1] + 1,) if source.holds_labels else blank.shape[1:]

    def read(places: Any) -> np.ndarray:
        places = np.asarray(places)
        return source.read(places.reshape(-1, places.shape[-1])).reshape(*places.shape[:-1], *shape)

    like = jax.ShapeDtypeStruct((len(x), *shape), blank.dtype)
    rows = jax.pure_callback(read, like, jnp.asarray(x).at[:, -1].add(within), vmap_method="expand_dims")
    return (rows[:, :-1], rows[:, 1:]) if source.holds_labels else (rows, y)
