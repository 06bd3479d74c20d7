"""Clipping to the median: no update may be much longer than those of the other devices at work.

An update's *size* is its length without the weight that the method gives it. The server keeps each device's last size,
before clipping, and scales an update down to `clip` times their median, its own counted. Zeros are not kept.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Arriving, Transform


def clip_to_median(times: Any) -> Transform:
    def weigh(sizes: jax.Array, size: jax.Array, arriving: Arriving) -> tuple[jax.Array, jax.Array]:
        sender, at_work = arriving.sender, arriving.at_work
        sizes = sizes.at[sender].set(jnp.where(size > 0, size, sizes[sender]))
        known = jnp.where((at_work >= 0) & (sizes[at_work] > 0), sizes[at_work], jnp.nan)
        limit = times * jnp.nanmedian(known)
        return jnp.where(size > limit, limit / size, 1.0), sizes

    return Transform(
        "clipping",
        init_server=lambda model, devices: jnp.zeros(devices),
        measure=trees.length,
        weigh=weigh,
        key="method.clip",
    )
