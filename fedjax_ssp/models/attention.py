"""Grouped-query attention, whose memory is linear in the context.

A long context is computed a block of queries at a time, and the gradient computes each block's scores again (Rabe and
Staats, 2021). There is no custom gradient and no branch, since `local.precision` reaches into neither, and a branch
under `vmap` copies its operands.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

LONGEST_PLAIN = 512  # up to this many queries, all the scores are kept, which saves computing them twice
_BLOCK = 128  # queries
_CAUSAL_SPANS = 4  # each is compiled separately; four compute 5/8 of the scores, and no number less than 1/2
_MASKED = -1e30

# (query, key, value, which tokens are real) -> causal attention, in the query's shape
Kernel = Callable[..., jax.Array]
# (query, key) -> a fused kernel for these shapes, if there is one
KernelFinder = Callable[[jax.Array, jax.Array], Kernel | None]


class Mask(NamedTuple):
    """Which keys each query may read. The result is finite but meaningless for a query that may read none."""

    is_real: jax.Array | None = None  # (examples, keys), false for padding
    causal: bool = False
    start: Any = 0  # the first query's place among the keys, which is after those in a cache. It may be traced.


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask | None = None, fused: KernelFinder | None = None
) -> jax.Array:
    """Return attention, with a row for each token. The inputs are (examples, heads, tokens, head size).

    `fused` may stand in for the blocks, if the mask is causal with padding and there is no cache. The results for
    padding tokens are then meaningless.
    """
    examples, _, tokens, _ = query.shape
    mask = mask or Mask()
    is_fusable = mask.causal and mask.is_real is not None and key.shape[2] == tokens
    if tokens <= LONGEST_PLAIN:
        attended = _plain(query, key, value, mask)
    elif fused and is_fusable and (kernel := fused(query, key)):
        attended = kernel(query, key, value, mask.is_real)
    else:
        # Without this checkpoint, each span would keep its own copy of the keys and values for the gradient.
        attended = jax.checkpoint(partial(_in_spans, mask=mask))(query, key, value)
    return attended.swapaxes(1, 2).reshape(examples * tokens, -1)


def _plain(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask) -> jax.Array:
    examples, heads, tokens, size = query.shape
    grouped = query.reshape(examples, key.shape[1], -1, size) * size**-0.5
    scores = jnp.einsum("ehqs,ehks->ehqk", grouped, key)
    if mask.causal or mask.is_real is not None:
        allowed = _allowed(mask, tokens, key.shape[2])
        scores += jnp.tile(jnp.where(allowed, 0, _MASKED), (1, heads // key.shape[1], 1))[:, None]
    return jnp.einsum("ehqk,ehks->ehqs", jax.nn.softmax(scores), value).reshape(query.shape)


def _allowed(mask: Mask, queries: int, keys: int) -> jax.Array:
    """Return the mask as an array of (examples or 1, queries, keys)."""
    allowed = jnp.ones((1, queries, keys), bool)
    if mask.causal:
        allowed &= jnp.arange(keys) <= mask.start + jnp.arange(queries)[:, None]
    return allowed if mask.is_real is None else allowed & mask.is_real[:, None]


def _in_spans(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask) -> jax.Array:
    """Split causal attention into a few spans of queries, and give each only the keys up to its end."""
    if not mask.causal or not isinstance(mask.start, int):
        return _in_blocks(query, key, value, mask)
    tokens = query.shape[2]
    span = _BLOCK * math.ceil(tokens / _BLOCK / _CAUSAL_SPANS)
    parts = []
    for first in range(0, tokens, span):
        seen = slice(mask.start + first + span)
        part = Mask(None if mask.is_real is None else mask.is_real[:, seen], True, mask.start + first)
        parts.append(_in_blocks(query[:, :, first : first + span], key[:, :, seen], value[:, :, seen], part))
    return jnp.concatenate(parts, axis=2)


def _in_blocks(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask) -> jax.Array:
    """Return `_plain`, from a loop that holds the scores of one block of queries at a time."""
    examples, heads, tokens, size = query.shape
    padded = jnp.pad(query, [(0, 0), (0, 0), (0, -tokens % _BLOCK), (0, 0)])
    blocks = jnp.moveaxis(padded.reshape(examples, heads, -1, _BLOCK, size), 2, 0)

    @partial(jax.checkpoint, prevent_cse=False)
    def one(placed: tuple[jax.Array, jax.Array]) -> jax.Array:
        block, start = placed
        return _plain(block, key, value, mask._replace(start=start))

    attended = jax.lax.map(one, (blocks, mask.start + _BLOCK * jnp.arange(len(blocks))))
    return jnp.moveaxis(attended, 0, 2).reshape(padded.shape)[:, :, :tokens]
