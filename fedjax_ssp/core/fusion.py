"""Tells the compiler which cheap results to keep, and which to compute again. Neither changes a finite value."""

from collections.abc import Callable

import jax


def computed_once(x: jax.Array) -> jax.Array:
    """Return `x`, which XLA then keeps in memory, and does not compute again inside every operation that reads it.

    XLA keeps the result of a full-sized division. On a CPU, it drops an `optimization_barrier` before it fuses.
    """
    return x / (1 + 0 * jax.lax.stop_gradient(x))


def recomputed(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Return `function`, whose gradient keeps only its inputs. In a scan, all that is kept must be copied twice."""
    return jax.checkpoint(function, prevent_cse=False)
