"""Byzantine devices (`[faults]`), which misbehave on purpose, to test how robust a method is."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Sending, Transform
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError

FLIP = -4
NOISE = 10


def byzantine(kind: str, is_faulty: jax.Array, classes: int) -> Transform:
    """Return a transform under which the devices marked in `is_faulty` misbehave.

    - `"flip"` multiplies the update by `FLIP`.
    - `"noise"` replaces the update by Gaussian noise with `NOISE` times its norm.
    - `"labels"` moves each label to the next class.
    """

    def next_class(x: Any, y: jax.Array, device: Any) -> tuple[Any, jax.Array]:
        is_changed = is_faulty[device] & (y >= 0)  # a label that is ignored stays so
        return x, jnp.where(is_changed, (y + 1) % classes, y).astype(y.dtype)

    def flip(update: PyTree, state: None, sending: Sending) -> tuple[PyTree, None]:
        return trees.scale(jnp.where(is_faulty[sending.device], FLIP, 1.0), update), state

    def noise(update: PyTree, state: None, sending: Sending) -> tuple[PyTree, None]:
        vector, unravel = ravel_pytree(jax.tree.map(trees.widen, update))

        def draw_noise() -> jax.Array:
            draws = jax.random.normal(sending.key, vector.shape, vector.dtype)
            return NOISE * jnp.linalg.norm(vector) / jnp.linalg.norm(draws) * draws

        return unravel(jax.lax.cond(is_faulty[sending.device], draw_noise, lambda: vector)), state

    if kind != "labels":
        return Transform("faults", on_send=flip if kind == "flip" else noise, key="faults.kind")
    if not classes:
        raise InputError("faults.kind: labels moves each label to the next class, but this data has no classes")
    return Transform("faults", on_example=next_class, key="faults.kind")
