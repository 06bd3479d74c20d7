"""FedProx (Li et al., MLSys 2020)."""

import jax

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.methods.fedavg import fedavg


def fedprox(config: MethodConfig) -> Method:
    """As `fedavg`, with `proximal / 2 * |w - latest|^2` added to the local loss."""

    def penalty(params: PyTree, latest: PyTree) -> jax.Array:
        distance = trees.subtract(params, latest)
        return config.proximal / 2 * trees.dot(distance, distance)

    return fedavg(config)._replace(penalty=penalty)
