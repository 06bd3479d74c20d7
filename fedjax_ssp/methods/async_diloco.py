"""Asynchronous DiLoCo (Liu et al., arXiv 2401.09135)."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace


class DelayedNesterovState(NamedTuple):
    velocity: PyTree
    change: PyTree  # this and `arrivals` are sums since the last momentum step
    arrivals: Any


def async_diloco(server_learning_rate: float, server_momentum: float | None) -> Method:
    """Return asynchronous DiLoCo: delayed Nesterov momentum with dynamic local updates, at the paper's `c = 0`.

    With `N` devices, each arrival does `S += delta_i / N` and `w += server_learning_rate * delta_i / N`. Every `N`th
    arrival also does

        m = server_momentum * m + S
        w += server_learning_rate * server_momentum * m
        S = 0

    Slower devices take fewer steps, so that all jobs last about equally long.
    """
    momentum = 0.0 if server_momentum is None else server_momentum

    def init_server(params: PyTree) -> DelayedNesterovState:
        return DelayedNesterovState(trees.zeros(params), trees.zeros(params), jnp.zeros(()))

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        weight = 1 / jnp.asarray(receipt.devices, jnp.float32)
        return (trees.scale(weight, delta), jnp.ones(()), weight), memory

    def apply(params: PyTree, state: DelayedNesterovState, total: PyTree) -> tuple[PyTree, DelayedNesterovState]:
        change, arrivals, weights = total  # of one arrival, or of all those in a secure sum
        devices = jnp.round(arrivals / jnp.maximum(weights, 1e-30))
        state = DelayedNesterovState(
            state.velocity, trees.add(state.change, change), state.arrivals + jnp.round(arrivals)
        )
        is_due = (state.arrivals >= devices) & (devices > 0)
        velocity = trees.add(state.change, state.velocity, momentum)
        after_momentum_step = DelayedNesterovState(velocity, trees.zeros(change), state.arrivals - devices)
        step = trees.add(change, velocity, is_due * momentum)
        return trees.add(params, step, server_learning_rate), trees.where(is_due, after_momentum_step, state)

    return Method(Pace(steps_by_speed=True), init_server=init_server, receive=receive, apply=apply)
