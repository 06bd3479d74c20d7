"""An exponential moving average of the global model (`method.average`)."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Change, Transform
from fedjax_ssp.core.trees import PyTree


def moving_average(seconds: Any) -> Transform:
    """Return a transform that evaluates and saves the model's moving average. Training does not use the average.

    When the model `w` changes at time `t`, `dt` seconds after its last change,

        span = min(seconds, t / 4)
        average += (1 - exp(-dt / span)) * (w - average)
    """

    def on_change(average: PyTree, model: PyTree, change: Change) -> PyTree:
        span = jnp.minimum(seconds, change.time / 4)  # a young run forgets its start quickly
        weight = jnp.where(span > 0, -jnp.expm1(-change.since_last / span), 1.0)
        return trees.add(average, trees.subtract(model, average), weight)

    def evaluated(average: PyTree, model: PyTree) -> PyTree:
        return jax.tree.map(lambda mean, now: mean.astype(now.dtype) if trees.is_float(now) else now, average, model)

    return Transform(
        "averaging",
        init_server=lambda model, devices: jax.tree.map(trees.widen, model),
        on_change=on_change,
        evaluated=evaluated,
        key="method.average",
    )
