"""A bound on one device's extra work. One on each message would not do, since a fast device sends many.

A device's *total* is the sum of its messages' sizes from one regular update to the next, as they arrive. The
server drops an extra update that takes its sender's total above `times` the median total of the devices at work.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Arriving, Transform


class Totals(NamedTuple):
    last: jax.Array  # up to each device's last regular update
    since: jax.Array


def extra_allowance(times: Any) -> Transform:
    def weigh(totals: Totals, size: jax.Array, arriving: Arriving) -> tuple[jax.Array, Totals]:
        sender, at_work, is_extra = arriving.sender, arriving.at_work, arriving.extra > 0
        own = totals.since[sender] + size
        totals = Totals(
            totals.last.at[sender].set(
                jnp.where(is_extra, totals.last[sender], jnp.maximum(totals.since[sender], size))
            ),
            totals.since.at[sender].set(jnp.where(is_extra, own, size)),
        )
        usual = jnp.nanmedian(jnp.where(at_work >= 0, jnp.maximum(*totals)[at_work], jnp.nan))
        return jnp.where(is_extra & (size > 0) & (own > times * usual), 0.0, 1.0), totals

    return Transform(
        "allowance",
        init_server=lambda model, devices: Totals(*jnp.zeros((2, devices))),
        measure=trees.length,
        weigh=weigh,
        key="method.allowance",
    )
