"""Gradient accumulation: the mean over a batch, computed a few examples at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch


class MicroBatches(NamedTuple):
    """How a batch is split to save memory (`local.micro_batch`)."""

    size: int | None  # None for the whole batch at once
    weight: Callable[[Batch], Any]  # how much a micro-batch counts in the mean

    def mean(self, function: Callable[[Batch, Any], PyTree], batch: Batch, keys: Any = None) -> PyTree:
        """Return `function(batch, keys)`, which must be a mean over examples, as a weighted sum over micro-batches.

        Each micro-batch gets its own random keys. The last one is padded with examples that do not count.
        """
        examples = len(batch.counts)
        if self.size is None or self.size >= examples:
            return function(batch, keys)
        indices = jnp.arange(examples + -examples % self.size).reshape(-1, self.size)
        parts = jax.tree.map(lambda leaf: leaf[indices % examples], batch)
        parts = parts._replace(counts=parts.counts & (indices < examples))
        total_weight = jnp.maximum(self.weight(batch), 1)

        def accumulate(total: PyTree, numbered: tuple[jax.Array, Batch]) -> tuple[PyTree, None]:
            number, part = numbered
            means = function(part, jax.tree.map(lambda key: jax.random.fold_in(key, number), keys))
            weight = self.weight(part)
            return trees.add(total, trees.zero_unless(weight > 0, means), weight / total_weight), None

        shapes = jax.eval_shape(function, jax.tree.map(lambda leaf: leaf[0], parts), keys)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.promote_types(leaf.dtype, jnp.float32)), shapes)
        total, _ = jax.lax.scan(accumulate, zeros, (jnp.arange(len(indices)), parts))
        return jax.tree.map(lambda leaf, shape: leaf.astype(shape.dtype), total, shapes)
