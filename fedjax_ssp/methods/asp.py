"""Asynchronous parallel training."""

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core.method import Method
from fedjax_ssp.transforms.momentum import adding_updates


def asp(config: MethodConfig) -> Method:
    """No gate. On each arrival, `w += server_learning_rate * p_i * delta`."""
    return adding_updates(Method(), config.server_learning_rate, config.server_momentum)
