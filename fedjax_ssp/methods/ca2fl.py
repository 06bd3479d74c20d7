"""CA2FL: cache-aided asynchronous federated learning (Wang et al., ICLR 2024)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace


class CachedUpdate(NamedTuple):
    """A device's `h_i`. A fast device can arrive twice in one buffer, and must meet the same `h_i` both times."""

    last: PyTree
    before_buffer: PyTree
    version: jax.Array


def ca2fl(buffer: int, server_learning_rate: float) -> Method:
    """Return CA2FL, which corrects each buffer of updates with the cached last update of every device.

    No device waits. After `buffer` arrivals,

        w += server_learning_rate * (sum(p_i * h_i) + sum(delta_i - h_i) / buffer)

    where `h_i` is device `i`'s last update before this buffer, and zero at first. The first sum is over all devices.
    """

    def receive(delta: PyTree, cache: CachedUpdate, receipt: Receipt) -> tuple[PyTree, CachedUpdate]:
        before = trees.where(cache.version == receipt.version, cache.before_buffer, cache.last)
        correction = trees.scale(1 / buffer, trees.subtract(delta, before))
        refresh = trees.scale(receipt.population_share, trees.subtract(delta, cache.last))
        return (correction, refresh), CachedUpdate(delta, before, receipt.version)

    def apply(params: PyTree, cached: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        correction, refresh = total
        return trees.add(params, trees.add(cached, correction), server_learning_rate), trees.add(cached, refresh)

    return Method(
        pace=Pace(buffer=buffer),
        init_server=trees.zeros,
        init_memory=lambda params: CachedUpdate(trees.zeros(params), trees.zeros(params), jnp.zeros((), jnp.int32)),
        receive=receive,
        apply=apply,
    )
