"""Federated averaging (McMahan et al., AISTATS 2017), with a server optimiser (Reddi et al., ICLR 2021)."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core import trees
from fedjax_ssp.core.local import descend
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.optimizers import make_optimizer
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace


def adaptive_defaults(optimizer: str) -> dict[str, Any]:
    """As in Reddi et al. At a rate of 1 and optax's tiny epsilon, every weight would move by 1 in each round."""
    moments = {"b2": 0.99, "eps": 1e-3}
    options = {
        "adam": moments,
        "adamw": moments,
        "yogi": moments,
        "adagrad": {"eps": 1e-6, "initial_accumulator_value": 0.0},
    }
    if optimizer not in options:
        return {}
    return {"method.server_learning_rate": 0.01, "method.server_optimizer_options": options[optimizer]}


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
