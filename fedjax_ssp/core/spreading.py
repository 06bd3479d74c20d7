"""Shares out among the accelerators a computation on values that all of them hold, such as the server's step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp

from fedjax_ssp.core.trees import PyTree

_axis: ContextVar[str | None] = ContextVar("axis", default=None)


@contextmanager
def alike_over(axis: str) -> Iterator[None]:
    """State, while a function is traced, that its values are the same on all accelerators of a `shard_map` axis."""
    before = _axis.set(axis)
    try:
        yield
    finally:
        _axis.reset(before)


def spread(function: Callable[[PyTree], PyTree], stacks: Sequence[PyTree]) -> list[PyTree]:
    """Return `function(stack)` for each stack, whose rows it must treat independently.

    Under `alike_over`, each accelerator computes some of the rows, and is sent the others.
    """
    axis = _axis.get()
    if axis is None or (count := jax.lax.axis_size(axis)) == 1:
        return [*map(function, stacks)]
    lengths = [len(jax.tree.leaves(stack)[0]) for stack in stacks]
    parts, firsts, first = [], [], 0
    for stack, length in zip(stacks, lengths, strict=True):
        rows = -(-length // count)
        parts.append(_part(function, stack, rows, (jax.lax.axis_index(axis) - first) % count, count))
        firsts.append(first)
        first = (first + -(-length // rows)) % count  # a short stack leaves accelerators free for the next
    # The barrier keeps an accelerator from waiting for one stack while it has another to compute.
    gathered = jax.lax.all_gather(jax.lax.optimization_barrier(parts), axis)
    return [*map(_joined, gathered, firsts, lengths)]


def _part(function: Callable[[PyTree], PyTree], stack: PyTree, rows: int, number: jax.Array, count: int) -> PyTree:
    """Return the results for the stack's part with this number, or zeros if the stack ends before it."""
    length = len(jax.tree.leaves(stack)[0])
    part = jax.tree.map(lambda leaf: jnp.take(leaf, number * rows + jnp.arange(rows), 0, mode="clip"), stack)
    if (count - 1) * rows < length:
        return function(part)

    def zeros(part: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, part))

    return jax.lax.cond(number * rows < length, function, zeros, part)


def _joined(parts: PyTree, first: int, length: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.roll(leaf, -first, 0).reshape(-1, *leaf.shape[2:])[:length], parts)
