"""Asynchronous DiLoCo: delayed Nesterov with dynamic local updates (Liu et al., arXiv 2401.09135), at `c = 0`.

Each of the `N` devices' changes is added as it arrives, as `rate * delta / N`. The momentum moves on, and is added,
only at every `N`th arrival. Slower devices take fewer steps, so that all jobs last about as long.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace


class Delayed(NamedTuple):
    velocity: PyTree
    change: PyTree  # this and the count are of the arrivals since the velocity last moved
    arrivals: Any


def async_diloco(server_learning_rate: float, server_momentum: float | None) -> Method:
    momentum = 0.0 if server_momentum is None else server_momentum

    def init_server(params: PyTree) -> Delayed:
        return Delayed(trees.zeros(params), trees.zeros(params), jnp.zeros(()))

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        part = 1 / jnp.asarray(receipt.devices, jnp.float32)
        return (trees.scale(part, delta), jnp.ones(()), part), memory

    def apply(params: PyTree, state: Delayed, total: PyTree) -> tuple[PyTree, Delayed]:
        change, arrivals, parts = total  # of one arrival, or of a group's
        devices = jnp.round(arrivals / jnp.maximum(parts, 1e-30))
        state = Delayed(state.velocity, trees.add(state.change, change), state.arrivals + jnp.round(arrivals))
        is_due = (state.arrivals >= devices) & (devices > 0)
        velocity = trees.add(state.change, state.velocity, momentum)
        moved_on = Delayed(velocity, trees.zeros(change), state.arrivals - devices)
        step = trees.add(change, velocity, is_due * momentum)
        return trees.add(params, step, server_learning_rate), trees.where(is_due, moved_on, state)

    return Method(Pace(steps_by_speed=True), init_server=init_server, receive=receive, apply=apply)
