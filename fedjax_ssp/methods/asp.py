"""Asynchronous parallel training."""

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.kernels import trees
from fedjax_ssp.methods.method import Method


def asp(config: MethodConfig) -> Method:
    """No gate. On each arrival, `w += server_learning_rate * p_i * delta`."""
    return Method(apply=lambda params, state, total: (trees.add(params, total, config.server_learning_rate), state))
