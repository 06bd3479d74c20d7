"""Stale synchronous parallel training (Ho et al., NeurIPS 2013)."""

from fedjax_ssp.core.method import Method
from fedjax_ssp.methods.asp import asp
from fedjax_ssp.schedule.pace import Pace


def ssp(threshold: int, server_learning_rate: float) -> Method:
    """As `asp`, but a device waits while its lead is `threshold`. The paper's staleness bound is `threshold - 1`."""
    return asp(server_learning_rate)._replace(pace=Pace(threshold=threshold, default_turn=10))
