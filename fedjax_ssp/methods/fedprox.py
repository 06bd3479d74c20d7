"""FedProx (Li et al., MLSys 2020)."""

import jax

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.trees import PyTree


def fedprox(rounds: Method, proximal: float) -> Method:
    """As `fedavg`, with `proximal / 2 * |w - latest|^2` added to the local loss."""

    def penalty(params: PyTree, latest: PyTree) -> jax.Array:
        distance = trees.subtract(params, latest)
        return proximal / 2 * trees.dot(distance, distance)

    return rounds._replace(penalty=penalty)
