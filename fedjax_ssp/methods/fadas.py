"""FADAS (Wang et al., ICML 2024). The delay rule is that of the paper's text, from which its code differs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace

_B1, _B2, _EPSILON = 0.9, 0.99, 1e-8
# Summands are only ever added, so a buffer's highest staleness is read from a count of each. More counts as the last.
_STALENESSES = 4096
DEFAULTS = {"method.server_learning_rate": 0.003}


class Moments(NamedTuple):
    first: PyTree
    second: PyTree
    highest_second: PyTree


def fadas(buffer: int, server_learning_rate: float, max_delay: int) -> Method:
    """No gate. After `buffer` arrivals, AMSGrad with no bias correction steps along their mean.

    Its rate is `server_learning_rate`, but at most `1 / s` if the buffer's highest staleness `s` is above `max_delay`.
    """

    def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        delta, counts = message
        seen = counts * (jnp.arange(_STALENESSES) == jnp.minimum(receipt.staleness, _STALENESSES - 1))
        return (trees.scale(1 / buffer, delta), seen), memory

    def apply(params: PyTree, old: Moments, total: PyTree) -> tuple[PyTree, Moments]:
        mean, seen = total
        first = trees.add(trees.scale(_B1, old.first), mean, 1 - _B1)
        second = trees.add(trees.scale(_B2, old.second), jax.tree.map(jnp.square, mean), 1 - _B2)
        highest = jax.tree.map(jnp.maximum, old.highest_second, second)
        staleness, rate = jnp.max(jnp.arange(_STALENESSES) * (seen > 0)), server_learning_rate
        step = jax.tree.map(lambda first, highest: first / (jnp.sqrt(highest) + _EPSILON), first, highest)
        limited = jnp.where(staleness > max_delay, jnp.minimum(rate, 1 / staleness), rate)
        return trees.add(params, step, limited), Moments(first, second, highest)

    return Method(
        pace=Pace(buffer=buffer),
        init_server=lambda params: Moments(*[trees.zeros(params)] * 3),
        send=lambda work, memory: (work.delta, jnp.ones(())),  # the 1 is zeroed with a refused message
        receive=receive,
        apply=apply,
    )
