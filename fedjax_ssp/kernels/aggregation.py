"""Combining the devices' work on the server."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree


def aggregate(params: PyTree, updates: PyTree, weights: ArrayLike, axis_name: str | None = None) -> PyTree:
    """Return `params + sum(weights[i] * updates[i])`. An update with a non-finite value counts as zero.

    Every leaf of `updates` has the devices on its first axis; with a scalar weight it is one
    device's update. With `axis_name`, the sum also runs over that axis of a `pmap`, `vmap` or
    `shard_map`. The weights are used as given: pass shares of the data for FedAvg.
    """
    weights = jnp.asarray(weights)
    if weights.ndim == 0:
        updates, weights = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (updates, weights))

    def weigh(weight: jax.Array, update: PyTree) -> PyTree:
        return trees.zero_unless(trees.all_finite(update), trees.scale(weight, update))

    total = jax.tree.map(lambda leaf: leaf.sum(axis=0), jax.vmap(weigh)(jnp.asarray(weights), updates))
    return trees.add(params, total if axis_name is None else jax.lax.psum(total, axis_name))


def merge_statistics(old: PyTree, weighted_sum: PyTree, mass: jax.Array) -> PyTree:
    """Return `(1 - mass) * old + weighted_sum`, a weighted mean even if the shares add up to more than 1."""
    change = trees.add(weighted_sum, old, -mass)
    return trees.add(old, change, 1 / jnp.maximum(mass, 1))
