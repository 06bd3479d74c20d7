"""Nesterov's momentum for a server that applies each update as it arrives.

An arrival with the share `p` is that part of a round. With `u` what it would add to `w`:
`v = (1 - (1 - momentum) p) v + u`, then `w += u + momentum * p * v`. For `p = 1` that is the usual rule.
"""

from typing import Any

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt, Transform
from fedjax_ssp.core.trees import PyTree


def momentum(server_momentum: Any) -> Transform | None:
    """For a method whose server keeps no state, and only adds to the model."""

    def wrap(method: Method) -> Method:
        def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
            update, memory = method.receive(message, memory, receipt)
            return (update, receipt.share), memory

        def apply(params: PyTree, velocity: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
            update, _ = method.apply(trees.zeros(params), None, total[0])
            # A sum may hold several rounds' worth, which must not turn the velocity round.
            share = jnp.minimum(total[1], 1 / (1 - server_momentum))
            velocity = trees.add(update, velocity, 1 - (1 - server_momentum) * share)
            return trees.add(params, trees.add(update, velocity, server_momentum * share)), velocity

        return method._replace(init_server=trees.zeros, receive=receive, apply=apply)

    return None if server_momentum is None else Transform("momentum", wrap, key="method.server_momentum")
