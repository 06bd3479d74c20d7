"""FADAS: federated adaptive asynchronous optimisation (Wang et al., ICML 2024)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace

_B1, _B2, _EPSILON = 0.9, 0.99, 1e-8
# Summands can only be added, so a buffer's highest staleness is read from a histogram. Its last bin takes all the rest.
_STALENESS_BINS = 4096
DEFAULTS = {"method.server_learning_rate": 0.003}


class AMSGradState(NamedTuple):
    first: PyTree
    second: PyTree
    highest_second: PyTree


def fadas(buffer: int, server_learning_rate: float, max_delay: int) -> Method:
    """Return FADAS, in which the server takes an AMSGrad step along the mean of each buffer of updates.

    No device waits. With `d` the mean of `buffer` updates, and no bias correction,

        m = 0.9 * m + 0.1 * d
        v = 0.99 * v + 0.01 * d^2
        v_max = max(v_max, v)
        w += rate * m / (sqrt(v_max) + 1e-8)

    `rate` is `server_learning_rate`, but at most `1 / s` if the buffer's highest staleness `s` is above `max_delay`.
    That is the rule in the paper's text, from which its code differs.
    """

    def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        delta, is_accepted = message
        histogram = is_accepted * (jnp.arange(_STALENESS_BINS) == jnp.minimum(receipt.staleness, _STALENESS_BINS - 1))
        return (trees.scale(1 / buffer, delta), histogram), memory

    def apply(params: PyTree, old: AMSGradState, total: PyTree) -> tuple[PyTree, AMSGradState]:
        mean, histogram = total
        first = trees.add(trees.scale(_B1, old.first), mean, 1 - _B1)
        second = trees.add(trees.scale(_B2, old.second), jax.tree.map(jnp.square, mean), 1 - _B2)
        highest = jax.tree.map(jnp.maximum, old.highest_second, second)
        staleness = jnp.max(jnp.arange(_STALENESS_BINS) * (histogram > 0))
        rate = server_learning_rate
        step = jax.tree.map(lambda first, highest: first / (jnp.sqrt(highest) + _EPSILON), first, highest)
        limited = jnp.where(staleness > max_delay, jnp.minimum(rate, 1 / staleness), rate)
        return trees.add(params, step, limited), AMSGradState(first, second, highest)

    return Method(
        pace=Pace(buffer=buffer),
        init_server=lambda params: AMSGradState(*[trees.zeros(params)] * 3),
        send=lambda work, memory: (work.delta, jnp.ones(())),  # the 1 becomes 0 if the update is discarded
        receive=receive,
        apply=apply,
    )
