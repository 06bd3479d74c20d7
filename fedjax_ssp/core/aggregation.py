"""Weighted sums of the devices' updates and running statistics."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError


def aggregate(
    params: PyTree, updates: PyTree, weights: ArrayLike, axis_name: str | None = None, *, check_finite: bool = True
) -> PyTree:
    """Return `params + sum(weights[i] * updates[i])`. An update that contains NaN or infinity counts as zero.

    Args:
        params: The global model.
        updates: A pytree like `params`, with the devices on the first axis of every leaf. With a scalar weight, it is a
            single update and has no such axis.
        weights: One weight for each update. They are not normalised, so pass each device's share of the data for
            FedAvg.
        axis_name: The name of a `pmap`, `vmap` or `shard_map` axis to sum over as well.
        check_finite: Pass False to skip the check for NaN and infinity, if the updates were checked before.

    Example:
        >>> fs.aggregate(jnp.zeros(2), jnp.eye(2), jnp.array([0.25, 0.75])).tolist()
        [0.25, 0.75]
    """
    weights = jnp.asarray(weights)
    if weights.ndim > 1:
        raise InputError(f"aggregate: weights must be a number or a vector, but has shape {weights.shape}")
    trees.require_shapes("aggregate: with these weights, an update", updates, params, leading=weights.shape)

    def finite_or_zero(update: PyTree) -> PyTree:
        return trees.zero_unless(trees.all_finite(update), update) if check_finite else update

    if weights.ndim == 0 and axis_name is None:
        return trees.add(params, finite_or_zero(updates), weights)
    scale_each = jax.vmap(lambda weight, update: trees.scale(weight, finite_or_zero(update)))
    if weights.ndim == 0:
        weights, updates = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (weights, updates))
    total = jax.tree.map(lambda leaf: leaf.sum(axis=0), scale_each(weights, updates))
    return trees.add(params, total if axis_name is None else jax.lax.psum(total, axis_name))


def merge_statistics(old: PyTree, weighted_sum: PyTree, mass: jax.Array) -> PyTree:
    """Return the new running statistics, `(1 - mass) * old + weighted_sum`.

    `mass` is the sum of the shares in `weighted_sum`. If it is above 1, the result is `weighted_sum / mass`.
    """
    change = trees.add(weighted_sum, old, -mass)
    return trees.add(old, change, 1 / jnp.maximum(mass, 1))
