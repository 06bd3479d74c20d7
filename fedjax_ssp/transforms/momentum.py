"""Nesterov's momentum for a server that applies each update as it arrives.

An arrival with the share `p` is that part of a round. With `u` what it would add to `w`:
`v = (1 - (1 - momentum) p) v + u`, then `w += u + momentum * p * v`. For `p = 1` that is the usual rule.
"""

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree


def adding_updates(method: Method, rate: float, momentum: float | None) -> Method:
    """The server adds `rate` times what `method.receive` returns, with momentum if there is any."""
    if momentum is None:
        return method._replace(
            apply=lambda params, state, total: (aggregate(params, total, rate, check_finite=False), state)
        )

    def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        update, memory = method.receive(message, memory, receipt)
        return (update, receipt.share), memory

    def apply(params: PyTree, velocity: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        # A secure sum may hold several rounds' worth, which must not turn the velocity round.
        update, share = trees.scale(rate, total[0]), jnp.minimum(total[1], 1 / (1 - momentum))
        velocity = trees.add(update, velocity, 1 - (1 - momentum) * share)
        return trees.add(params, trees.add(update, velocity, momentum * share)), velocity

    return method._replace(init_server=trees.zeros, receive=receive, apply=apply)
