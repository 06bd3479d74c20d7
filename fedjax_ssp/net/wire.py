"""A message as bytes: a safetensors file of its arrays, with one more that holds the rest as JSON.

Nothing in it can name code.
"""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

MAX_JSON_BYTES = 2**24
_JSON = "json"
_ARRAY = "$array"
_TYPES = {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)}
_TYPES |= {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"}


def encode(message: dict[str, Any]) -> bytes:
    tensors: dict[str, np.ndarray] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        # safetensors would write a transposed array's values in the wrong order.
        tensors[name := str(len(tensors))] = np.asarray(value, order="C")
        return {_ARRAY: name}

    text = json.dumps(message, default=set_aside, separators=(",", ":"))
    return safetensors.numpy.save(tensors | {_JSON: np.frombuffer(text.encode(), np.uint8)})


def decode(data: bytes) -> dict[str, Any]:
    """Undo `encode`. Bytes that are no message raise ValueError, and nothing else."""

    def put_back(table: dict[str, Any]) -> Any:
        if _ARRAY not in table:
            return table
        tensor = tensors.pop(table[_ARRAY])
        return np.frombuffer(tensor["data"], jnp.dtype(_TYPES[tensor["dtype"]])).reshape(tensor["shape"])

    try:
        if int.from_bytes(data[:8], "little") > MAX_JSON_BYTES:  # the length of safetensors' own JSON
            raise ValueError("its header is too long")
        tensors = dict(safetensors.deserialize(data))
        if len(text := tensors.pop(_JSON)["data"]) > MAX_JSON_BYTES:
            raise ValueError("it has too much text")
        message = json.loads(text, object_hook=put_back)
    except (safetensors.SafetensorError, KeyError, TypeError, RecursionError) as error:
        raise ValueError("not a message") from error
    if not isinstance(message, dict):
        raise ValueError("not a message")
    return message


def arrays(tree: Any) -> dict[str, np.ndarray]:
    """Return a pytree's leaves by number. Its structure does not travel, since both sides know it."""
    return {str(number): np.asarray(leaf) for number, leaf in enumerate(jax.tree.leaves(tree))}


def tree_like(shapes: Any, sent: Any) -> Any:
    """Undo `arrays`. Raise ValueError unless every array has the expected shape and type."""
    expected, structure = jax.tree.flatten(shapes)
    if not isinstance(sent, dict):
        raise ValueError("wrong shape")
    leaves = [sent.get(str(number)) for number in range(len(sent))]
    found = [(leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray) else None for leaf in leaves]
    if found != [(like.shape, like.dtype) for like in expected]:
        raise ValueError("wrong shape")
    return jax.tree.unflatten(structure, leaves)
