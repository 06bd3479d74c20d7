"""A device's private step, `(sum of clip(g) + N(0, (noise * clip)^2)) / batch_size`, over a Poisson sample.

After Abadi et al. (CCS 2016). The private comparison is the same mechanism, on differences of losses.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.privacy.clipped_gradients import ClippedGradients
from fedjax_ssp.privacy.randomness import Bits, normal_like, uniform

_MAX_CHUNK, _MAX_NUMBERS = 128, 2**24


class PrivateExamples(NamedTuple):
    """The only way from a device's examples to anything that leaves it."""

    take: Callable[[jax.Array], Any]  # rows -> examples
    size: Any
    batch_size: int
    noise: Any
    bits: Bits

    def gradient(
        self, loss: Callable[[PyTree, Any, jax.Array], jax.Array], params: PyTree, clip: float, key: jax.Array
    ) -> PyTree:
        """`loss(params, examples, key)` is given one example at a time."""

        def each(rows: jax.Array, key: jax.Array) -> Any:
            return _singly(self.take(rows)), jax.random.split(key, len(rows))

        first = jax.tree.map(lambda leaf: leaf[0], each(jnp.zeros(1, jnp.int32), key))
        gradients = ClippedGradients(lambda params, one: loss(params, *one), params, first)
        most = max(1, _MAX_NUMBERS // gradients.numbers_an_example)
        mean = self._noisy_mean(
            lambda rows, counts, key: gradients.sum(each(rows, key), counts, clip), params, clip, key, most
        )
        return jax.tree.map(lambda leaf, param: leaf.astype(param.dtype), mean, params)

    def difference(
        self, loss: Callable[[PyTree, Any], jax.Array], params: PyTree, other: PyTree, clip: float, key: jax.Array
    ) -> jax.Array:
        """By how much the loss of `params` is above that of `other`."""

        def total(rows: jax.Array, counts: jax.Array, key: jax.Array) -> jax.Array:
            gaps = jax.vmap(lambda one: loss(params, one) - loss(other, one))(_singly(self.take(rows)))
            return jnp.sum(jnp.nan_to_num(gaps, nan=clip).clip(-clip, clip), where=counts)

        return self._noisy_mean(total, jnp.zeros(()), clip, key, _MAX_CHUNK)

    def _noisy_mean(self, total: Callable[..., PyTree], like: PyTree, clip: float, key: jax.Array, most: int) -> PyTree:
        """The sample is walked through in chunks, so none is ever cut short. An empty one leaves the noise."""
        chunk = min(most, _MAX_CHUNK, self.batch_size + round(1.5 * math.sqrt(self.batch_size)))
        noise_key, key = jax.random.split(key)

        def add_chunk(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
            last, so_far = carry
            sample_key, own_key = jax.random.split(jax.random.fold_in(key, last + 1))
            rows = last + jnp.cumsum(self._gaps(sample_key, chunk))
            return rows[-1], trees.add(so_far, total(rows % self.size, rows < self.size, own_key))

        _, whole = jax.lax.while_loop(
            lambda carry: carry[0] < self.size - 1, add_chunk, (jnp.int32(-1), trees.zeros(like))
        )
        return trees.scale(
            1 / self.batch_size, trees.add(whole, normal_like(like, self.bits, noise_key), self.noise * clip)
        )

    def _gaps(self, key: jax.Array, count: int) -> jax.Array:
        """If each row is drawn by itself, the gaps between the drawn ones are geometric."""
        rate = jnp.minimum(1, self.batch_size / self.size)
        skipped = jnp.floor(jnp.log1p(-uniform(self.bits(key, (count,)))) / jnp.log1p(-rate))
        return 1 + jnp.minimum(skipped, self.size).astype(jnp.int32)


def _singly(examples: Any) -> Any:
    """As batches of one."""
    return jax.tree.map(lambda leaf: leaf[:, None], examples)
