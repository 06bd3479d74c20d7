"""What the decoder and the ViT share: a stack of like blocks, as a function of weights by their published names.

A block's weight is `PREFIX.3.NAME`, or one row of `PREFIX.*.NAME`, which holds that of every block. Dense layers are
(inputs, outputs), and one with an adapter also has `.lora_a` and `.lora_b`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.models.attention import LONGEST_PLAIN

Weights = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]
# A scan copies each block's weights and activations in and out. So few blocks also compile faster without it.
_MOST_UNROLLED = 4
IN_BLOCK = re.compile(r"(.*?)\.(\d+|\*)\.(.*)")


def stacked(weights: Weights) -> dict[str, Any]:
    """Return the weights with those of all blocks stacked under `PREFIX.*.NAME`."""
    whole: dict[str, Any] = {}
    rows: dict[str, dict[int, Any]] = {}
    for name, array in weights.items():
        if (found := IN_BLOCK.fullmatch(name)) and found[2] != "*":
            rows.setdefault(f"{found[1]}.*.{found[3]}", {})[int(found[2])] = array
        else:
            whole[name] = array
    return whole | {name: jnp.stack([arrays[row] for row in range(len(arrays))]) for name, arrays in rows.items()}


def unstacked(weights: Weights) -> dict[str, Any]:
    """Undo `stacked`."""
    return {
        name.replace("*", str(number)): row
        for name, array in weights.items()
        for number, row in enumerate(array if "*" in name else [array])
    }


def over_blocks(
    block: Callable[[jax.Array, Weights, Any], tuple[jax.Array, Any]],
    x: jax.Array,
    weights: Weights,
    context: int,
    rematerialise: bool,
    caches: Any = None,
) -> tuple[jax.Array, Any]:
    """Apply the blocks in turn. `block(x, weights, cache)` returns `x` and a cache."""
    of_blocks = {name.partition(".*.")[2]: array for name, array in stacked(weights).items() if "*" in name}

    def step(x: jax.Array, inputs: tuple[Weights, Any]) -> tuple[jax.Array, Any]:
        return block(x, *inputs)

    if rematerialise:
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), x, (of_blocks, caches))
    depth = len(next(iter(of_blocks.values())))
    # Attention over a long context is slow to compile, and outweighs the copies.
    return jax.lax.scan(step, x, (of_blocks, caches), unroll=depth <= _MOST_UNROLLED and context <= LONGEST_PLAIN)


def dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    """Apply a dense layer, with its bias and its LoRA adapter if it has them."""
    y = x @ weights[f"{name}.weight"].astype(x.dtype)
    if f"{name}.bias" in weights:
        y += weights[f"{name}.bias"]
    if f"{name}.lora_a" in weights:
        y += x @ weights[f"{name}.lora_a"] @ weights[f"{name}.lora_b"]
    return y


def in_heads(x: jax.Array, examples: int, size: int, heads: int) -> jax.Array:
    """Reshape a row for each token to (examples, heads, tokens, size)."""
    return x.reshape(examples, -1, heads, size).swapaxes(1, 2)
