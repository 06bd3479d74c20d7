"""Byzantine devices (`[faults]`), which misbehave on purpose, to test how robust a method is."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from fedjax_ssp.core import trees
from fedjax_ssp.core.messages import EXPLODED
from fedjax_ssp.core.method import Method, Sending, Transform
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError

FLIP = -4
NOISE = 10
LIES = {"alarm": EXPLODED, "calm": 0}  # what a device reports of every job under `method.steer`


def lying(kind: str, is_faulty: jax.Array) -> Transform:
    """Return a transform under which the devices marked in `is_faulty` lie about whether their jobs overshot."""

    def wrap(method: Method) -> Method:
        if not (honest := method.steering):
            return method

        def outcome(job: Any, *rest: Any) -> jax.Array:
            return jnp.where(is_faulty[job.device], LIES[kind], honest.outcome(job, *rest))

        return method._replace(steering=honest._replace(outcome=outcome))

    return Transform("faults", wrap, key="faults.kind")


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
