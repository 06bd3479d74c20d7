"""Federated averaging (McMahan et al., AISTATS 2017), with a server optimiser (Reddi et al., ICLR 2021)."""

import jax
import jax.numpy as jnp

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.local import descend
from fedjax_ssp.kernels.optimizers import make_optimizer
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.methods.method import Method, Receipt
from fedjax_ssp.timing.pace import Pace


def share_that_counts(config: MethodConfig, arrived: jax.Array) -> jax.Array:
    """A round that drops its stragglers on purpose is a mean over the devices that made it."""
    drops_stragglers = config.over_selection > 0 or config.deadline is not None
    return jnp.where(drops_stragglers, arrived, 1.0)


def fedavg(config: MethodConfig) -> Method:
    """When a round is whole, the server optimiser takes `-sum p_i delta_i` as its gradient."""
    rate, options = config.server_learning_rate, config.server_optimizer_options
    optimizer = make_optimizer("method.server_optimizer", config.server_optimizer, rate, options)

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return (trees.scale(receipt.share, delta), receipt.share), memory

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        delta, arrived = total
        return descend(optimizer, params, state, trees.scale(-1 / share_that_counts(config, arrived), delta))

    return Method(
        pace=Pace(rounds=True, over_selection=config.over_selection, deadline=config.deadline),
        init_server=lambda params: optimizer.init(jax.tree.map(trees.widen, params)),
        receive=receive,
        apply=apply,
    )
