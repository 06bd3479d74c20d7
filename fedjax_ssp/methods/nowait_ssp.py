"""Stale synchronous training in which a held device keeps training (after patent CN113191504B)."""

from typing import Any

import jax

from fedjax_ssp.config import MethodConfig
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.methods.drift_correction import with_drift_correction
from fedjax_ssp.methods.method import Method, Work
from fedjax_ssp.methods.server_momentum import adding_updates
from fedjax_ssp.methods.ssp import ssp


def nowait_ssp(config: MethodConfig) -> Method:
    """On each arrival, `w += e + server_learning_rate * p_i * delta`.

    `e = extra_scale * p_i * E` if adding it to the latest model lowered the loss, else zero,
    where `E` is what the device learned while the gate held it.
    """

    def extra_weight(share: jax.Array) -> Any:
        return config.extra_scale * (share if config.extra_weight == "share" else 1.0)

    def send(work: Work, memory: PyTree) -> PyTree:
        regular = trees.scale(config.server_learning_rate * work.share, work.delta)
        return regular if work.replacement is None else trees.add(regular, work.replacement)

    method = Method(
        pace=ssp(config).pace._replace(max_extra_steps=config.max_extra_steps, judge=config.judge),
        extra_weight=extra_weight,
        send=send,
        receive=lambda message, memory, receipt: (message, memory),
    )
    method = adding_updates(method, 1.0, config.server_momentum)
    return with_drift_correction(method) if config.drift_correction else method
