"""FedCompass (Li et al., ICLR 2024), with the constants of its authors' code. Its scheduler is in `schedule/`."""

from typing import Any

import jax.numpy as jnp

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.transforms.momentum import adding_updates


def fedcompass(config: MethodConfig) -> Method:
    """Devices get as many steps as make a group of them arrive together.

    Then `w += server_learning_rate * sum(p_i * delta_i / sqrt(1 + staleness))`.
    """

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return trees.scale(receipt.share / jnp.sqrt(1 + receipt.staleness), delta), memory

    method = Method(Pace(step_range=config.step_range), receive=receive)
    return adding_updates(method, config.server_learning_rate, config.server_momentum)


def defaults(config: MethodConfig) -> dict[str, Any]:
    return {"method.server_learning_rate": 0.9}
