"""Keeps the running statistics up with the weights while some of the user's own trainers fail.

An update moves the statistics by its sender's share, but the server's step need not shrink with that share. So while a
device's updates are discarded, the others divide its share of the statistics among them.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core.method import Receipt, Transform

LOST_SHARES = "lost_shares"


def lost_shares() -> Transform:
    """Return the transform whose state has each failing device's share, and 0 for the others."""
    return Transform(LOST_SHARES, init_server=lambda model, devices: jnp.zeros(devices), key="model.trainer")


def after_arrival(lost: jax.Array, sender: Any, is_finite: Any, receipt: Receipt) -> jax.Array:
    # An extra update that lost its comparison is finite, whatever the job was.
    if_finite = jnp.where(receipt.extra > 0, lost[sender], 0.0)
    return lost.at[sender].set(jnp.where(is_finite, if_finite, receipt.population_share))


def working_share(lost: jax.Array) -> jax.Array:
    return jnp.maximum(1 - lost.sum(), 1e-6)
