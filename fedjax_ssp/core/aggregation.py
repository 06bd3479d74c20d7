"""Combining the devices' work on the server."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError


def aggregate(
    params: PyTree, updates: PyTree, weights: ArrayLike, axis_name: str | None = None, *, check_finite: bool = True
) -> PyTree:
    """Return `params + sum(weights[i] * updates[i])`. An update with a non-finite value counts as zero.

    Args:
        params: The global model.
        updates: Like `params`, with the devices on the first axis of every leaf. With a scalar weight, one update.
        weights: Used as given: pass shares of the data for FedAvg.
        axis_name: The sum also runs over this axis of a `pmap`, `vmap` or `shard_map`.
        check_finite: False saves a pass over updates that have been checked before.

    Example:
        >>> fs.aggregate(jnp.zeros(2), jnp.eye(2), jnp.array([0.25, 0.75])).tolist()
        [0.25, 0.75]
    """
    weights = jnp.asarray(weights)
    if weights.ndim > 1:
        raise InputError(f"aggregate: weights must be a number or a vector, but has shape {weights.shape}")
    trees.require_shapes("aggregate: with these weights, an update", updates, params, leading=weights.shape)

    def sound(update: PyTree) -> PyTree:
        return trees.zero_unless(trees.all_finite(update), update) if check_finite else update

    if weights.ndim == 0 and axis_name is None:
        return trees.add(params, sound(updates), weights)
    weigh = jax.vmap(lambda weight, update: trees.scale(weight, sound(update)))
    stacked = (
        (weights, updates) if weights.ndim else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (weights, updates))
    )
    total = jax.tree.map(lambda leaf: leaf.sum(axis=0), weigh(*stacked))
    return trees.add(params, total if axis_name is None else jax.lax.psum(total, axis_name))


def merge_statistics(old: PyTree, weighted_sum: PyTree, mass: jax.Array) -> PyTree:
    """Return `(1 - mass) * old + weighted_sum`, a weighted mean even if the shares add up to more than 1."""
    change = trees.add(weighted_sum, old, -mass)
    return trees.add(old, change, 1 / jnp.maximum(mass, 1))
