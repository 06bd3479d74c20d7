"""FedBuff (Nguyen et al., AISTATS 2022)."""

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.methods.asp import asp
from fedjax_ssp.schedule.pace import Pace


def fedbuff(buffer: int, server_learning_rate: float) -> Method:
    """Return FedBuff, which applies asynchronous updates a buffer at a time.

    No device waits. After `buffer` arrivals, `w += server_learning_rate * sum(delta_i / sqrt(1 + staleness_i)) /
    buffer`.
    """

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return trees.scale(1 / (buffer * jnp.sqrt(1 + receipt.staleness)), delta), memory

    return asp(server_learning_rate)._replace(pace=Pace(buffer=buffer), receive=receive)
