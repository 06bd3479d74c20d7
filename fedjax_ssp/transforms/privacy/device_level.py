"""Device-level differential privacy: DP-FedAvg (after McMahan et al., ICLR 2018)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.interfaces import Aggregator
from fedjax_ssp.core.method import Method, Receipt, Transform
from fedjax_ssp.core.randomness import Bits, normal_like
from fedjax_ssp.core.trees import PyTree

_NOISE_STREAM = 2**31 - 2  # folded into the seed; no device has this number


class NoisySumState(NamedTuple):
    inner: PyTree  # the state of the method's own aggregator
    largest_share: jax.Array
    sums: jax.Array  # the number of sums released so far


def device_privacy(
    model: PyTree, clip: float, room: Callable[[], float], noise: Any, bits: Bits, seed: Any, methods: Sequence[str]
) -> Transform:
    """Return a transform that clips each update, and adds Gaussian noise to each round or buffer.

    With the weights divided by the largest, the server releases

        sum(w_i * clip(delta_i)) + N(0, (noise * clip)^2)

    where each `w_i` is public and at most 1. `room()` returns the norm that secure aggregation's rounding may add to a
    weighted update, and the clip is lowered by as much. `methods` are the names that an error message suggests.
    """
    reason = "privacy.level = device forbids that"
    return Transform(
        "device-level privacy",
        lambda method: _with_noise(method, model, clip, room(), noise, bits, seed),
        needs=("groups", "accounts"),
        rules_out={
            "influence": f"{reason}. It works with {', '.join(methods)}, and privacy.clip does the clipping",
            "statistics": f"{reason}. Use GroupNorm or LayerNorm",
        },
        key="privacy.level",
    )


def _with_noise(method: Method, model: PyTree, clip: float, room: float, noise: Any, bits: Bits, seed: Any) -> Method:
    inner = method.aggregator
    key = jax.random.fold_in(jax.random.key(seed), _NOISE_STREAM)

    def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        update = trees.parts_like(message, model)[0]
        norm = jnp.sqrt(trees.dot(update, update))
        limit = clip - room / (receipt.share if method.pace.buffer is None else 1 / method.pace.buffer)
        factor = limit / jnp.maximum(norm, limit)
        clipped = trees.zero_unless(jnp.isfinite(norm) & (limit > 0), trees.scale(factor, update))
        # The rest of a message is a flag, 0 if the update was discarded. It would show through the noise, so set it.
        ones = jax.tree.map(jnp.ones_like, message)
        return method.receive(trees.replace_parts(ones, model, [clipped]), memory, receipt)

    def add(state: NoisySumState, summand: PyTree, sender: jax.Array, share: jax.Array) -> NoisySumState:
        return NoisySumState(
            inner.add(state.inner, summand, sender, share), jnp.maximum(state.largest_share, share), state.sums
        )

    def finish(state: NoisySumState) -> tuple[PyTree, NoisySumState]:
        total, emptied = inner.finish(state.inner)
        update = trees.parts_like(total, model)[0]
        weight = state.largest_share if method.pace.buffer is None else 1 / method.pace.buffer
        noisy = trees.add(update, normal_like(update, bits, jax.random.fold_in(key, state.sums)), noise * clip * weight)
        return trees.replace_parts(total, model, [noisy]), NoisySumState(emptied, jnp.zeros(()), state.sums + 1)

    def init(zeros: PyTree, devices: int) -> NoisySumState:
        return NoisySumState(inner.init(zeros, devices), jnp.zeros(()), jnp.zeros((), jnp.int32))

    # The noise must not show whether an update was discarded.
    return method._replace(receive=receive, aggregator=Aggregator(init, add, finish), weighs_refused=True)
