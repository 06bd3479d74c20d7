"""A message as bytes: MessagePack, of plain values and arrays. Nothing in it can name code."""

from typing import Any

import jax
import numpy as np
from flax import serialization


def encode(message: dict[str, Any]) -> bytes:
    return serialization.msgpack_serialize(message)


def decode(data: bytes) -> dict[str, Any]:
    message = serialization.msgpack_restore(data)
    if not isinstance(message, dict):
        raise ValueError("not a message")
    return message


def arrays(tree: Any) -> dict[str, np.ndarray]:
    """A pytree's structure does not travel, since both sides know it."""
    return {str(number): np.asarray(leaf) for number, leaf in enumerate(jax.tree.leaves(tree))}


def tree_like(shapes: Any, sent: Any) -> Any:
    """Undo `arrays`. Raise ValueError unless every array has the expected shape and type."""
    expected, structure = jax.tree.flatten(shapes)
    leaves = [sent.get(str(number)) for number in range(len(sent))] if isinstance(sent, dict) else None
    found = leaves is not None and [
        (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray) else None for leaf in leaves
    ]
    if found != [(like.shape, like.dtype) for like in expected]:
        raise ValueError("wrong shape")
    return jax.tree.unflatten(structure, leaves or [])
