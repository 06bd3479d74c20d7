"""FedBuff (Nguyen et al., AISTATS 2022)."""

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace


def fedbuff(buffer: int, server_learning_rate: float) -> Method:
    """No gate. After `buffer` arrivals, `w += server_learning_rate * sum(delta / sqrt(1 + staleness)) / buffer`."""

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return trees.scale(1 / (buffer * jnp.sqrt(1 + receipt.staleness)), delta), memory

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        return aggregate(params, total, server_learning_rate, check_finite=False), state

    return Method(pace=Pace(buffer=buffer), receive=receive, apply=apply)
