"""Stale synchronous parallel training (Ho et al., NeurIPS 2013)."""

from fedjax_ssp.core.method import Method
from fedjax_ssp.methods.asp import asp
from fedjax_ssp.schedule.pace import Pace


def ssp(threshold: int, server_learning_rate: float) -> Method:
    """Return SSP: asynchronous SGD in which a device waits once it leads the slowest by `threshold` updates.

    On each arrival, `w += server_learning_rate * p_i * delta_i`. The paper's staleness bound is `threshold - 1`.
    """
    return asp(server_learning_rate)._replace(pace=Pace(threshold=threshold, default_turn=10))
