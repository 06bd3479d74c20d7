"""FedNova (Wang et al., NeurIPS 2020)."""

import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Work
from fedjax_ssp.core.trees import PyTree


def fednova(fedavg: Method, fill_round: bool) -> Method:
    """Return FedNova: FedAvg with each update normalised by its number of steps.

    A round's update is `sum(p_i * t_i) * sum(p_i * delta_i / t_i)`. `t_i` is the paper's `|a_i|_1`: the device's steps,
    each counted as often as momentum repeats it.
    """

    def send(work: Work, memory: PyTree) -> PyTree:
        return trees.scale(1 / work.effective_steps, work.delta), work.effective_steps, jnp.ones(())

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        (direction, steps, finite_share), arrived = total
        mean_steps = steps / jnp.maximum(finite_share, 1e-30)
        return fedavg.apply(params, state, (trees.scale(mean_steps, direction), arrived))

    return fedavg._replace(pace=fedavg.pace._replace(fill_round=fill_round), send=send, apply=apply)
