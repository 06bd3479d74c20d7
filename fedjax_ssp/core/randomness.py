"""Random numbers for DP-SGD and secure aggregation: seeded in a simulation, and secret on real sites."""

import math
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from fedjax_ssp.core.sampling import mix
from fedjax_ssp.core.trees import PyTree

# (key, shape) -> uint32 values
Bits = Callable[[jax.Array, tuple[int, ...]], jax.Array]


def seeded_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return reproducible bits, by hashing a counter. They are predictable, so they give no privacy.

    On a CPU, `jax.random` would take longer than the gradient.
    """
    first, second, *_ = jax.random.key_data(key)
    return mix(first, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape), second)


def secret_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return bits from the operating system's secure generator. The key is ignored."""

    def draw() -> np.ndarray:
        return np.frombuffer(os.urandom(4 * math.prod(shape)), np.uint32).reshape(shape)

    return io_callback(draw, jax.ShapeDtypeStruct(shape, jnp.uint32))


def uniform(bits: jax.Array) -> jax.Array:
    """Turn random bits into floats in [0, 1)."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24


def normal_like(tree: PyTree, bits: Bits, key: jax.Array) -> PyTree:
    """Return standard normal noise with the shapes of `tree`, by the Box-Muller transform."""
    leaves, structure = jax.tree.flatten(tree)
    keys = iter(jax.random.split(key, 2 * len(leaves)))

    def normal(like: jax.Array) -> jax.Array:
        radius, angle = (uniform(bits(next(keys), jnp.shape(like))) for _ in range(2))
        return jnp.sqrt(-2 * jnp.log(1 - radius)) * _sine(math.pi * (angle - 0.5))

    return jax.tree.unflatten(structure, map(normal, leaves))


def _sine(angle: jax.Array) -> jax.Array:
    """Return the sine by its Taylor series, which is exact in float32 for angles up to pi / 2.

    On a CPU, XLA's own sine takes ten times as long.
    """
    square = angle * angle
    series = jnp.zeros(())
    for power in (11, 9, 7, 5, 3, 1):
        series = 1 / math.factorial(power) - series * square
    return angle * series
