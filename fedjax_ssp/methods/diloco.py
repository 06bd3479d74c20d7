"""DiLoCo (Douillard et al., arXiv 2311.08105)."""

import optax

from fedjax_ssp.core import trees
from fedjax_ssp.core.local import descend
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace

DEFAULTS = {
    "method.server_learning_rate": 0.7,
    "method.server_momentum": 0.9,
    "local.optimizer": "adamw",
    "local.learning_rate": 1e-3,
    "local.keep_state": True,
    "local.steps": 50,
}


def diloco(server_learning_rate: float, server_momentum: float | None) -> Method:
    """Return DiLoCo: long rounds of local AdamW, with Nesterov momentum on the server.

    After each round,

        g = -sum(p_i * delta_i)
        m = server_momentum * m + g
        w -= server_learning_rate * (g + server_momentum * m)
    """
    optimizer = optax.sgd(server_learning_rate, 0.0 if server_momentum is None else server_momentum, nesterov=True)

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        return descend(optimizer, params, state, trees.scale(-1, total))

    return Method(Pace(rounds=True), init_server=lambda params: optimizer.init(trees.zeros(params)), apply=apply)
