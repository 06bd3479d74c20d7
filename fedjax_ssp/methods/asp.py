"""Asynchronous parallel training (ASP)."""

from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.method import Method


def asp(server_learning_rate: float) -> Method:
    """Return asynchronous SGD, in which no device ever waits.

    On each arrival, `w += server_learning_rate * p_i * delta_i`.
    """
    return Method(
        apply=lambda params, state, total: (aggregate(params, total, server_learning_rate, check_finite=False), state)
    )
