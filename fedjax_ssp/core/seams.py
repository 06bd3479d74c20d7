"""Where a feature plugs into any method: a channel, an aggregator, a gradient. All are pure functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.trees import PyTree

# (loss, params, batch, key) -> ((value, aux), gradient), where `loss(params, batch)` returns `value, aux`
Gradient = Callable[[Callable[..., Any], PyTree, Any, jax.Array], tuple[Any, PyTree]]


class Channel(NamedTuple):
    """How a message travels. The bytes of the wire's arrays are what is sent, and what is charged.

    Each device's link has a state of its own, on the sender's side. It moves on when the device's
    update arrives, so a job that is lost or refused leaves it as it was.
    """

    # (zeros like a message) -> state
    init: Callable[[PyTree], PyTree]
    # (message, state, key) -> (wire, state)
    encode: Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]
    # (wire, zeros like a message) -> message
    decode: Callable[[PyTree, PyTree], PyTree]


class Aggregator(NamedTuple):
    """How the server combines the updates of a round or a buffer, or a single one."""

    # (zeros like an update, the number of devices) -> state
    init: Callable[[PyTree, int], PyTree]
    # (state, update, sender, weight) -> state. `update` is what `Method.receive` made of one message,
    # and `weight` is its sender's share of the data, or 0 if it was refused.
    add: Callable[[PyTree, PyTree, jax.Array, jax.Array], PyTree]
    # state -> (the total for `Method.apply`, the state in which the next round begins)
    finish: Callable[[PyTree], tuple[PyTree, PyTree]]


SUM = Aggregator(
    init=lambda zeros, devices: zeros,
    add=lambda total, update, sender, weight: aggregate(total, update, 1.0, check_finite=False),
    finish=lambda total: (total, jax.tree.map(jax.numpy.zeros_like, total)),
)
