"""Gradient accumulation: a batch's mean, from a few of its examples at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch


class MicroBatches(NamedTuple):
    size: int | None  # None for the whole batch at once
    weight: Callable[[Batch], Any]  # how much some examples count in a mean

    def mean(self, function: Callable[[Batch, Any], PyTree], batch: Batch, keys: Any = None) -> PyTree:
        """`function(batch, keys)` returns means over that batch. Each micro-batch has keys of its own."""
        size, examples = self.size, len(batch.counts)
        if size is None or size >= examples:
            return function(batch, keys)
        places = jnp.arange(examples + -examples % size).reshape(-1, size)
        parts = jax.tree.map(lambda leaf: leaf[places % examples], batch)
        parts = parts._replace(counts=parts.counts & (places < examples))
        whole = jnp.maximum(self.weight(batch), 1)

        def add(total: PyTree, numbered: tuple[jax.Array, Batch]) -> tuple[PyTree, None]:
            number, part = numbered
            means = function(part, jax.tree.map(lambda key: jax.random.fold_in(key, number), keys))
            weight = self.weight(part)
            return trees.add(total, trees.zero_unless(weight > 0, means), weight / whole), None

        like = jax.eval_shape(function, jax.tree.map(lambda leaf: leaf[0], parts), keys)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.promote_types(leaf.dtype, jnp.float32)), like)
        total, _ = jax.lax.scan(add, zeros, (jnp.arange(len(places)), parts))
        return jax.tree.map(lambda leaf, one: leaf.astype(one.dtype), total, like)
