"""Steers local steps towards the global gradient, as far as the devices' gradients truly differ.

`c_i` is a device's mean raw gradient in its last job, `v_i` its sampling variance, and
`c = sum p_i c_i`. Once every device has reported, each step adds `strength * (c - c_i)`, with
`strength = max(0, 1 - 2 sum p_i v_i / sum p_i |c_i - c|^2)`: near 0 on IID data, near 1 under skew.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt, Transform, Work
from fedjax_ssp.core.trees import PyTree


class Drift(NamedTuple):
    """One device's last report, or the weighted sum of all of them."""

    gradient: PyTree
    squared_norm: jax.Array
    variance: jax.Array
    # Summed without weights, so that they stay exact.
    reported: jax.Array
    lacks_variance: jax.Array


class Totals(NamedTuple):
    drift: Drift
    devices: jax.Array


def _no_drift(params: PyTree) -> Drift:
    return Drift(trees.zeros(params), *jnp.zeros(4))


def strength(total: Drift, devices: jax.Array) -> jax.Array:
    spread = total.squared_norm - trees.dot(total.gradient, total.gradient)
    known = (total.reported >= devices) & (total.lacks_variance == 0) & (spread > 0)
    return jnp.where(known, jnp.clip(1 - 2 * total.variance / spread, 0, 1), 0.0)


def correcting_drift(drift_correction: bool) -> Transform | None:
    """For a method whose devices have no memory and are sent nothing but the model."""
    if not drift_correction:
        return None
    return Transform(
        "drift correction",
        _corrected,
        needs=("single updates",),
        rules_out={"free jobs": "they would overwrite the gradient that method.drift_correction keeps"},
        key="method.drift_correction",
    )


def _corrected(method: Method) -> Method:
    def send(work: Work, memory: Drift) -> PyTree:
        norm, variance = trees.dot(work.gradient, work.gradient), work.gradient_variance
        report = Drift(work.gradient, norm, jnp.maximum(variance, 0), jnp.ones(()), (variance < 0).astype(float))
        return method.send(work, None), trees.subtract(report, memory)

    def receive(message: PyTree, memory: Drift, receipt: Receipt) -> tuple[PyTree, Drift]:
        update, change = message
        weighted = trees.scale(receipt.population_share, change)
        weighted = weighted._replace(reported=change.reported, lacks_variance=change.lacks_variance)
        return (method.receive(update, None, receipt)[0], Totals(weighted, receipt.devices)), trees.add(memory, change)

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        (own_state, totals), (update, change) = state, total
        params, own_state = method.apply(params, own_state, update)
        return params, (own_state, Totals(trees.add(totals.drift, change.drift), change.devices))

    return method._replace(
        init_server=lambda params: (method.init_server(params), Totals(_no_drift(params), jnp.zeros(()))),
        init_memory=_no_drift,
        broadcast=lambda state: (state[1].drift.gradient, strength(*state[1])),
        tilt=lambda shared, memory: trees.scale(shared[1], trees.subtract(shared[0], memory.gradient)),
        send=send,
        receive=receive,
        apply=apply,
        needs_gradient=True,
    )
