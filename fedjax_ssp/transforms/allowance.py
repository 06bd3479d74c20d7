"""A limit on how much extra work one device can contribute (`method.allowance`)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Arriving, Transform


class NormTotals(NamedTuple):
    """For each device, sums of the norms of its updates. A sum starts with a regular update."""

    last: jax.Array  # the sum that ended at the device's last regular update
    since: jax.Array  # the sum that started with that update


def extra_allowance(times: Any) -> Transform:
    """Return a transform that drops a device's extra updates once it has sent far more than the others.

    Clipping each update is not enough, since a fast device sends many. A device's *total* is the sum of the norms of
    its updates from one regular update to the next. The server drops an extra update that takes its sender's total
    above `times` the median total of the devices at work.
    """

    def weigh(totals: NormTotals, norm: jax.Array, arriving: Arriving) -> tuple[jax.Array, NormTotals]:
        sender = arriving.sender
        at_work = arriving.at_work
        is_extra = arriving.extra > 0
        senders_total = totals.since[sender] + norm
        last = totals.last.at[sender].set(
            jnp.where(is_extra, totals.last[sender], jnp.maximum(totals.since[sender], norm))
        )
        since = totals.since.at[sender].set(jnp.where(is_extra, senders_total, norm))
        median = jnp.nanmedian(jnp.where(at_work >= 0, jnp.maximum(last, since)[at_work], jnp.nan))
        is_dropped = is_extra & (norm > 0) & (senders_total > times * median)
        return jnp.where(is_dropped, 0.0, 1.0), NormTotals(last, since)

    return Transform(
        "allowance",
        init_server=lambda model, devices: NormTotals(*jnp.zeros((2, devices))),
        measure=trees.norm,
        weigh=weigh,
        key="method.allowance",
    )
