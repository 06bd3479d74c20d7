"""FedProx (Li et al., MLSys 2020)."""

import jax

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.trees import PyTree


def fedprox(fedavg: Method, proximal: float) -> Method:
    """Return FedProx: FedAvg with a proximal term that keeps local training near the downloaded model.

    The local loss gains `proximal / 2 * |params - latest|^2`.
    """

    def penalty(params: PyTree, latest: PyTree) -> jax.Array:
        distance = trees.subtract(params, latest)
        return proximal / 2 * trees.dot(distance, distance)

    return fedavg._replace(penalty=penalty)
