"""Channels that shorten a message. Each part with the model's shapes is one vector; the rest travels as it is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.seams import ChangeChannel, Channel
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.transforms import eden


def compressed_uploads(channel: Channel, model: PyTree) -> Transform:
    return Transform(
        "upload compression",
        lambda method: method._replace(upload=_by_parts(channel, model)),
        needs=("upload", "single updates"),
        key="compression.upload",
    )


def compressed_downloads(bits: int, model: PyTree) -> Transform:
    """What is lost of a download is part of its next difference from the device's copy."""
    return Transform(
        "download compression",
        lambda method: method._replace(download=_by_parts(eden_channel(bits, unbiased=False, rotations=1), model)),
        needs=("download",),
        key="compression.download",
    )


def eden_channel(bits: int, unbiased: bool = True, rotations: int = eden.UNBIASED_ROTATIONS) -> Channel:
    def encode(vector: jax.Array, state: None, key: jax.Array) -> tuple[eden.Encoded, None]:
        return eden.encode(vector, bits, jax.random.bits(key, dtype=jnp.uint32), unbiased, rotations), None

    return Channel(lambda zeros: None, encode, lambda wire, zeros: eden.decode(wire, len(zeros), rotations))


def top_k(keep: float) -> Channel:
    """The largest entries and their indices. The state is what has not been sent yet."""

    def encode(vector: jax.Array, unsent: jax.Array, key: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        vector += unsent
        indices = jax.lax.top_k(jnp.abs(vector), max(1, round(keep * len(vector))))[1]
        return (vector[indices], indices), vector.at[indices].set(0)

    return Channel(lambda zeros: zeros, encode, lambda wire, zeros: zeros.at[wire[1]].set(wire[0]))


def _by_parts(channel: Channel, model: PyTree) -> Channel:
    """From a channel for one vector. The wire is the parts' wires, and the message without those parts.

    Only the update has a state. Other parts, such as a change of SCAFFOLD's control, make up for their own errors.
    """

    def vectors(message: PyTree) -> list[tuple[jax.Array, Callable[[jax.Array], PyTree]]]:
        return [_as_vector(part) for part in trees.parts_like(message, model)[0]]

    def encode(message: PyTree, states: list[Any], key: jax.Array) -> tuple[Any, list[Any]]:
        parts = [vector for vector, _ in vectors(message)]
        states = [*states, *(channel.init(jnp.zeros_like(vector)) for vector in parts[1:])]
        sent = [*map(channel.encode, parts, states, jax.random.split(key, len(parts)))]
        rest = jax.tree.leaves(trees.parts_like(message, model)[1]([None] * len(sent)))
        return ([wire for wire, _ in sent], rest), [state for _, state in sent[:1]]

    def decode(wire: Any, zeros: PyTree) -> PyTree:
        pairs = zip(wire[0], vectors(zeros), strict=True)
        parts = [unravel(channel.decode(one, blank)) for one, (blank, unravel) in pairs]
        leaves, structure = jax.tree.flatten(zeros, is_leaf=lambda part: trees.is_like(part, model))
        decoded, rest = iter(parts), iter(wire[1])
        return jax.tree.unflatten(structure, [next(decoded if trees.is_like(leaf, model) else rest) for leaf in leaves])

    return ChangeChannel(lambda zeros: [channel.init(vector) for vector, _ in vectors(zeros)[:1]], encode, decode)


def _as_vector(part: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    """XLA fuses a concatenation with its neighbours, into a loop that it cannot vectorise. Slices it copies whole."""
    joined, unravel = ravel_pytree(jax.tree.map(trees.widen, part))
    vector, start = jnp.zeros_like(joined), 0
    for leaf in jax.tree.leaves(part):
        vector = jax.lax.dynamic_update_slice(vector, leaf.ravel().astype(vector.dtype), [start])
        start += leaf.size
    return vector, unravel
