"""FedAsync (Xie, Koyejo and Gupta, 2019)."""

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree


def fedasync(mixing: float) -> Method:
    """No gate. On each arrival, `w = (1 - a) w + a * end`, with `a = mixing / sqrt(1 + staleness)`."""

    def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return trees.scale(mixing / jnp.sqrt(1 + receipt.staleness), message), memory

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        weighted_end, weight = total
        return trees.add(params, trees.add(weighted_end, params, -weight)), state

    # The 1 becomes `a`, and is zeroed with the rest of a refused message.
    return Method(send=lambda work, memory: (work.end, jnp.ones(())), receive=receive, apply=apply, sends="model")
