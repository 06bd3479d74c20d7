"""Random bits for noise and samples: from the seed in a simulation, and from the operating system on real sites."""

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
    """A hash of a counter, which protects nobody. On a CPU, `jax.random` would take longer than the gradient."""
    first, second, *_ = jax.random.key_data(key)
    return mix(first, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape), second)


def secret_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    def draw() -> np.ndarray:
        return np.frombuffer(os.urandom(4 * math.prod(shape)), np.uint32).reshape(shape)

    return io_callback(draw, jax.ShapeDtypeStruct(shape, jnp.uint32))


def uniform(bits: jax.Array) -> jax.Array:
    """From 0 up to, but without, 1."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24


def normal_like(tree: PyTree, bits: Bits, key: jax.Array) -> PyTree:
    """By Box and Muller's transform."""
    leaves, structure = jax.tree.flatten(tree)
    keys = iter(jax.random.split(key, 2 * len(leaves)))

    def normal(like: jax.Array) -> jax.Array:
        radius, angle = (uniform(bits(next(keys), jnp.shape(like))) for _ in range(2))
        return jnp.sqrt(-2 * jnp.log(1 - radius)) * _sine(math.pi * (angle - 0.5))

    return jax.tree.unflatten(structure, map(normal, leaves))


def _sine(angle: jax.Array) -> jax.Array:
    """Its series, which is exact in float32 within a right angle. On a CPU, XLA's own takes ten times as long."""
    square, series = angle * angle, jnp.zeros(())
    for power in (11, 9, 7, 5, 3, 1):
        series = 1 / math.factorial(power) - series * square
    return angle * series
