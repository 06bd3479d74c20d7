"""Federated averaging (McMahan et al., AISTATS 2017), with a server optimiser (Reddi et al., ICLR 2021)."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.local import descend
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.optimizers import make_optimizer
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace


def adaptive_defaults(optimizer: str) -> dict[str, Any]:
    """Return the defaults of Reddi et al. for an adaptive server optimiser.

    At a rate of 1 and Optax's tiny epsilon, every weight would move by about 1 in each round.
    """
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


def fedavg(
    server_learning_rate: float,
    server_optimizer: str,
    server_optimizer_options: dict[str, Any],
    over_selection: float,
    deadline: float | None,
) -> Method:
    """Return FedAvg: synchronous rounds, after which the server averages the updates.

    The server optimiser takes `-sum(p_i * delta_i)` as its gradient. With the default, SGD at a rate of 1, that is
    `w += sum(p_i * delta_i)`.
    """
    optimizer = make_optimizer(
        "method.server_optimizer", server_optimizer, server_learning_rate, server_optimizer_options
    )
    # A round that drops its stragglers on purpose is rescaled to a mean over the devices that arrived.
    drops_stragglers = over_selection > 0 or deadline is not None

    def receive(delta: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        return (trees.scale(receipt.share, delta), receipt.share), memory

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        delta, arrived_share = total
        return descend(
            optimizer, params, state, trees.scale(-1 / jnp.where(drops_stragglers, arrived_share, 1.0), delta)
        )

    return Method(
        pace=Pace(rounds=True, over_selection=over_selection, deadline=deadline),
        init_server=lambda params: optimizer.init(jax.tree.map(trees.widen, params)),
        receive=receive,
        apply=apply,
    )
