"""FedCompass (Li et al., ICLR 2024), with the constants of its authors' code."""

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.methods.asp import asp
from fedjax_ssp.schedule.pace import Pace

DEFAULTS = {"method.server_learning_rate": 0.9}


def fedcompass(step_range: float, server_learning_rate: float) -> Method:
    """Return FedCompass, which gives devices the numbers of steps that make them arrive in groups.

    When a group has arrived, `w += server_learning_rate * sum(p_i * delta_i / sqrt(1 + staleness_i))`.
    `schedule/fedcompass.py` forms the groups.
    """

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return trees.scale(receipt.share / jnp.sqrt(1 + receipt.staleness), delta), memory

    return asp(server_learning_rate)._replace(pace=Pace(step_range=step_range), receive=receive)
