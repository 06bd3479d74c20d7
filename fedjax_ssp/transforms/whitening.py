"""Whitening (`method.whiten`): larger steps along the inputs that a layer seldom sees.

It is applied after orthogonalisation. The changes `X` of a weight matrix are made of the layer's inputs. So `C`, a
moving sum of `X X^T` over the changes at norm 1, stands in for the inputs' covariance, which K-FAC (Martens and Grosse,
2015) would have the devices send. With `c` the largest eigenvalue of `C` and `b` the boost,

    step = b * (I + (b - 1) * C / c)^-1 @ step

So the commonest direction keeps its step, and no direction gets more than `b` times as much.
"""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from threadpoolctl import threadpool_limits

MAX_INPUTS = 1024  # the cost grows with their cube, so a layer with more is left as it is
_DECAY = 0.95
_POWER_ITERATIONS = 4


def on_one_thread() -> AbstractContextManager:
    """Return a context in which BLAS uses one thread.

    On a CPU, JAX factorises with SciPy's LAPACK, whose idle threads would spin on the cores that the jobs need.
    """
    import scipy.linalg  # noqa: F401  # only a library that is loaded can be limited

    return threadpool_limits(1, "blas")


def updated_covariance(covariance: jax.Array, unit_change: jax.Array) -> jax.Array:
    return _DECAY * covariance + unit_change @ unit_change.T


def whitened(step: jax.Array, covariance: jax.Array, boost: Any) -> jax.Array:
    """Return the step multiplied by the damped inverse of the covariance."""
    relative = covariance / jnp.maximum(_largest_eigenvalue(covariance), 1e-30)
    damped = jnp.eye(len(covariance), dtype=step.dtype) + (boost - 1) * relative
    return boost * cho_solve(cho_factor(damped, lower=True), step)


def _largest_eigenvalue(covariance: jax.Array) -> jax.Array:
    """Estimate the largest eigenvalue by power iteration."""
    # The longest column holds much of the top eigenvector, whatever its signs.
    vector = covariance[:, jnp.diag(covariance).argmax()]
    for _ in range(_POWER_ITERATIONS):
        vector = covariance @ (vector / jnp.maximum(jnp.linalg.norm(vector), 1e-30))
    return jnp.linalg.norm(vector)
