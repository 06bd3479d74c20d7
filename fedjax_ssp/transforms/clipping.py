"""Clipping to the median: no update may be much longer than those of the other devices at work.

An update's *size* is its length without the weight that the method gives it. The server keeps each device's last size,
before clipping, and scales an update down to `clip` times their median, its own counted. Zeros are not kept.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree

_LARGEST = 1e30  # a length that overflows must not make the median NaN


def no_sizes(devices: int) -> jax.Array:
    return jnp.zeros(devices)


def size_of(change: PyTree) -> jax.Array:
    return jnp.minimum(jnp.sqrt(trees.dot(change, change)), _LARGEST)


def clip(sizes: jax.Array, size: jax.Array, sender: Any, at_work: jax.Array, times: Any) -> tuple[jax.Array, jax.Array]:
    """Return the factor for the sender's update, and the new sizes. `at_work` lists devices, padded with -1."""
    sizes = sizes.at[sender].set(jnp.where(size > 0, size, sizes[sender]))
    known = jnp.where((at_work >= 0) & (sizes[at_work] > 0), sizes[at_work], jnp.nan)
    limit = times * jnp.nanmedian(known)
    return jnp.where(size > limit, limit / size, 1.0), sizes
