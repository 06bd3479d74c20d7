"""Random bits for noise and samples: from the seed in a simulation, and from the operating system on real sites."""

import math
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from fedjax_ssp.kernels.sampling import mix
from fedjax_ssp.kernels.trees import PyTree

# (key, shape) -> uint32 values
Bits = Callable[[jax.Array, tuple[int, ...]], jax.Array]


def seeded_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A hash of a counter, which protects nobody. On a CPU, `jax.random` would take longer than the gradient."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    return mix(first, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape), second)


def secret_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    def draw() -> np.ndarray:
        return np.frombuffer(os.urandom(4 * math.prod(shape)), np.uint32).reshape(shape)

    return io_callback(draw, jax.ShapeDtypeStruct(shape, jnp.uint32))


def uniform(bits: jax.Array) -> jax.Array:
    """From 0 up to, but without, 1."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24


def normal_like(tree: PyTree, bits: Bits, key: jax.Array) -> PyTree:
    def normal(like: jax.Array, key: jax.Array) -> jax.Array:
        odd = jax.lax.bitcast_convert_type(bits(key, jnp.shape(like)), jnp.int32) >> 7 | 1
        return math.sqrt(2) * jax.lax.erf_inv(odd.astype(jnp.float32) / 2**24)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(normal, leaves, jax.random.split(key, len(leaves))))
