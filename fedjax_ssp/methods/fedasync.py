"""FedAsync (Xie, Koyejo and Gupta, 2019)."""

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree


def fedasync(mixing: float) -> Method:
    """Return FedAsync, which mixes each device's model into the global model as it arrives.

    No device waits. With `w_i` the device's model after its local steps,

        a = mixing / sqrt(1 + staleness)
        w = (1 - a) * w + a * w_i
    """

    def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return trees.scale(mixing / jnp.sqrt(1 + receipt.staleness), message), memory

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        weighted_end, weight = total
        return trees.add(params, trees.add(weighted_end, params, -weight)), state

    # `receive` scales the 1 to `a`. If the update is discarded, the 1 is zeroed with the rest of the message.
    return Method(send=lambda work, memory: (work.end, jnp.ones(())), receive=receive, apply=apply, sends="model")
