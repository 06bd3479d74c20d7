"""Draws batches without replacement from a device's examples, whose number is known only at run time.

The functions that take `xp` give the same rows with NumPy as with `jax.numpy`, so that the host can read them ahead.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core.accumulation import MicroBatches
from fedjax_ssp.core.interfaces import DeviceExamples, Gradient, Sampler
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch

_SHUFFLE_ROUNDS = 12
_GRADIENT_STREAM = 2**30


def mix(*words: Any, xp: Any = jnp) -> Any:
    """Hash 32-bit words into one. Unlike `jax.random`, this fuses into the code around it."""
    state = xp.uint32(0x9E3779B9)
    for word in words:  # `multiply`, since NumPy's `*` warns when a scalar wraps around
        state = xp.multiply(state ^ xp.asarray(word).astype(xp.uint32), xp.uint32(0x7FEB352D))
        state = xp.multiply(state ^ (state >> 15), xp.uint32(0x846CA68B))
        state = state ^ (state >> 16)
    return state


def shuffled(seed: Any, positions: Any, size: Any, xp: Any = jnp) -> Any:
    """Return the entries at `positions` of a random permutation of `range(size)`, without building it.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012).
    """

    def swap_or_not(round_: Any, positions: Any) -> Any:
        round_seed = mix(seed, round_, xp=xp)
        pivot = (round_seed % size.astype(xp.uint32)).astype(xp.int32)
        partner = xp.where(positions > pivot, pivot + size, pivot) - positions
        return xp.where(mix(round_seed, xp.maximum(positions, partner), xp=xp) >> 31, partner, positions)

    if xp is jnp:
        return jax.lax.fori_loop(0, _SHUFFLE_ROUNDS, swap_or_not, positions)
    return reduce(lambda positions, round_: swap_or_not(round_, positions), range(_SHUFFLE_ROUNDS), positions)


def batch_rows(
    seed: Any, step: Any, size: Any, batch_size: int, whole_passes: bool = False, xp: Any = jnp
) -> tuple[Any, Any]:
    """Return the row numbers of a step's batch, and a mask that is false for padding.

    Each epoch has a new shuffle, and skips a short last batch unless `whole_passes` is set. Padding repeats real
    examples, and is false in the mask.
    """
    batches = (size + batch_size - 1) // batch_size if whole_passes else xp.maximum(size // batch_size, 1)
    positions = step % batches * batch_size + xp.arange(batch_size, dtype=xp.int32)
    return shuffled(mix(seed, step // batches, xp=xp), positions % size, size, xp), positions < size


def step_keys(examples: DeviceExamples, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a step's two random keys: one for the loss, and one for the function that takes its gradient."""
    key = jax.random.fold_in(examples.key, step)
    return key, jax.random.fold_in(key, _GRADIENT_STREAM)


def shuffling_sampler(
    differentiate: Gradient,
    comparison_examples: int,
    whole_passes: bool,
    counts_padding: bool,
    micro_batches: MicroBatches,
) -> Sampler:
    """Return the default sampler, which walks through shuffled batches.

    `comparison_examples` is the batch size of a loss comparison. With `counts_padding`, repeated examples count like
    any others, as a model with BatchNorm needs.
    """

    def batch_of(examples: DeviceExamples, step: jax.Array) -> Batch:
        rows, counts = batch_rows(examples.seed, step, examples.size, examples.batch_size, whole_passes)
        return examples.take(rows, jnp.ones_like(counts) if counts_padding else counts)

    def gradient(
        examples: DeviceExamples, loss: Callable[..., Any], params: PyTree, step: jax.Array
    ) -> tuple[Any, PyTree]:
        def micro_batch_gradient(part: Batch, keys: tuple[jax.Array, jax.Array]) -> tuple[Any, PyTree]:
            return differentiate(lambda params, batch: loss(params, batch, keys[0]), params, part, keys[1])

        (_, aux), grads = micro_batches.mean(micro_batch_gradient, batch_of(examples, step), step_keys(examples, step))
        return aux, grads

    def step_loss(examples: DeviceExamples, loss: Callable[..., Any], params: PyTree, step: jax.Array) -> jax.Array:
        def micro_batch_loss(part: Batch, keys: tuple[jax.Array, jax.Array]) -> jax.Array:
            return loss(params, part, keys[0])[0]

        return micro_batches.mean(micro_batch_loss, batch_of(examples, step), step_keys(examples, step))

    def comparison(
        examples: DeviceExamples, loss: Callable[..., Any], latest: PyTree
    ) -> tuple[Callable[..., Any], Any]:
        def accumulated_loss(params: PyTree, batch: Batch) -> jax.Array:
            return micro_batches.mean(lambda part, _: loss(params, part), batch)

        return accumulated_loss, examples.take(*batch_rows(examples.seed, 0, examples.size, comparison_examples))

    return Sampler(gradient, comparison, step_loss)
