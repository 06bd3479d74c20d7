"""Training on one device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree

Loss = Callable[[PyTree, Any], jax.Array]


class LocalState(NamedTuple):
    """Where local training ended."""

    params: PyTree
    opt_state: PyTree
    losses: jax.Array


def descend(
    optimizer: optax.GradientTransformation, params: PyTree, opt_state: PyTree, gradient: PyTree
) -> tuple[PyTree, PyTree]:
    """Take one step. Every leaf keeps its type."""
    updates, new_state = optimizer.update(gradient, opt_state, params)
    new_state = jax.tree.map(lambda new, old: jax.numpy.asarray(new, jax.numpy.result_type(old)), new_state, opt_state)
    return trees.add(params, updates), new_state


def local_steps(
    loss: Loss, optimizer: optax.GradientTransformation, params: PyTree, batches: PyTree, opt_state: PyTree = None
) -> LocalState:
    """Take one optimiser step on `loss(params, batch)` for each batch.

    Every leaf of `batches` has the steps on its first axis. The optimiser starts afresh unless
    `opt_state` is given, as it is for extra steps. `losses` holds the loss before each step.
    """

    def step(carry: tuple[PyTree, PyTree], batch: PyTree) -> tuple[tuple[PyTree, PyTree], jax.Array]:
        value, gradient = jax.value_and_grad(loss)(carry[0], batch)
        return descend(optimizer, *carry, gradient), value

    start = (params, optimizer.init(params) if opt_state is None else opt_state)
    (params, opt_state), losses = jax.lax.scan(step, _vary_like(start, batches), batches)
    return LocalState(params, opt_state, losses)


def _vary_like(tree: PyTree, other: PyTree) -> PyTree:
    """Under `shard_map`, the gradient of a replicated parameter would be summed over the accelerators."""

    def varying(leaf: Any) -> frozenset[str]:
        return frozenset(jax.typeof(leaf).manual_axis_type.varying)

    axes = frozenset().union(*map(varying, jax.tree.leaves((tree, other))))
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(sorted(axes - varying(leaf))), to="varying"), tree)
