"""Adaptive clipping of updates to a multiple of the median norm (`method.clip`)."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Arriving, Transform


def clip_to_median(times: Any) -> Transform:
    """Return a transform that scales each update by `min(1, times * median / norm)`.

    `norm` is that of the update before the method weights it. The server keeps each device's last non-zero norm, from
    before clipping. `median` is over those of the devices at work, including the sender.
    """

    def weigh(norms: jax.Array, norm: jax.Array, arriving: Arriving) -> tuple[jax.Array, jax.Array]:
        sender = arriving.sender
        at_work = arriving.at_work
        norms = norms.at[sender].set(jnp.where(norm > 0, norm, norms[sender]))
        known = jnp.where((at_work >= 0) & (norms[at_work] > 0), norms[at_work], jnp.nan)
        limit = times * jnp.nanmedian(known)
        return jnp.where(norm > limit, limit / norm, 1.0), norms

    return Transform(
        "clipping",
        init_server=lambda model, devices: jnp.zeros(devices),
        measure=trees.norm,
        weigh=weigh,
        key="method.clip",
    )
