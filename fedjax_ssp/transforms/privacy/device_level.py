"""DP-FedAvg: each update is clipped, and each round or buffer gets noise (after McMahan et al., ICLR 2018).

With its weights divided by the largest, a sum is `sum of w_i * clip(delta_i) + N(0, (noise * clip)^2)`, where each
`w_i` is public and at most 1.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt, Transform
from fedjax_ssp.core.randomness import Bits, normal_like
from fedjax_ssp.core.seams import Aggregator
from fedjax_ssp.core.trees import PyTree

_NOISE = 2**31 - 2  # a stream of the seed that no device uses


class Noisy(NamedTuple):
    inner: PyTree
    largest_share: jax.Array
    sums: jax.Array  # so far


def device_privacy(
    model: PyTree, clip: float, room: Callable[[], float], noise: Any, bits: Bits, seed: Any, methods: Sequence[str]
) -> Transform:
    """`noise` is the noise multiplier, and `room` gives the length that rounding may add to a weighted update.

    `methods` are those that a refusal suggests.
    """
    under = "privacy.level = device forbids that"
    return Transform(
        "device-level privacy",
        lambda method: _noisy(method, model, clip, room(), noise, bits, seed),
        needs=("groups", "accounts"),
        rules_out={
            "influence": f"{under}. It works with {', '.join(methods)}, and privacy.clip does the clipping",
            "statistics": f"{under}. Use GroupNorm or LayerNorm",
        },
        key="privacy.level",
    )


def _noisy(method: Method, model: PyTree, clip: float, room: float, noise: Any, bits: Bits, seed: Any) -> Method:
    inner, key = method.aggregator, jax.random.fold_in(jax.random.key(seed), _NOISE)

    def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        update = trees.parts_like(message, model)[0][0]
        length = jnp.sqrt(trees.dot(update, update))
        limit = clip - room / (receipt.share if method.pace.buffer is None else 1 / method.pace.buffer)
        factor = limit / jnp.maximum(length, limit)
        clipped = trees.zero_unless(jnp.isfinite(length) & (limit > 0), trees.scale(factor, update))
        # The rest of a message is a 1 for "not refused", which would show through the noise.
        with_update = trees.parts_like(jax.tree.map(jnp.ones_like, message), model)[1]
        return method.receive(with_update([clipped]), memory, receipt)

    def add(state: Noisy, summand: PyTree, sender: jax.Array, share: jax.Array) -> Noisy:
        return Noisy(
            inner.add(state.inner, summand, sender, share), jnp.maximum(state.largest_share, share), state.sums
        )

    def finish(state: Noisy) -> tuple[PyTree, Noisy]:
        total, emptied = inner.finish(state.inner)
        (update, *_), with_update = trees.parts_like(total, model)
        weight = state.largest_share if method.pace.buffer is None else 1 / method.pace.buffer
        noisy = trees.add(update, normal_like(update, bits, jax.random.fold_in(key, state.sums)), noise * clip * weight)
        return with_update([noisy]), Noisy(emptied, jnp.zeros(()), state.sums + 1)

    def init(zeros: PyTree, devices: int) -> Noisy:
        return Noisy(inner.init(zeros, devices), jnp.zeros(()), jnp.zeros((), jnp.int32))

    # The noise must not show whether an update was refused.
    return method._replace(receive=receive, aggregator=Aggregator(init, add, finish), weighs_refused=True)
