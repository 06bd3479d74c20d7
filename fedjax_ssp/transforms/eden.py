"""EDEN (Vargaftik et al., ICML 2022): quantisation to a few bits, with an error that does not depend on the vector.

1. Random signs and Hadamard rotations turn each block `x` into `y`, whose entries are nearly normal.
2. Each entry of `y` is rounded to the nearest Lloyd-Max level, which gives `q`.
3. The receiver rotates `scale * q` back.
"""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.sampling import mix

# After one rotation a sparse block is far from normal, and its decoding is biased. The first makes it dense.
UNBIASED_ROTATIONS = 2
_BYTE = 8  # packing is unrolled, so longer words would compile slowly
_SMALLEST_BLOCK, _BLOCK = 32, 256  # a block's scale adds an eighth of a bit to each number


class EdenCode(NamedTuple):
    """The wire of one vector."""

    planes: jax.Array  # a bit plane for each bit of the levels' indices, packed eight to a byte
    scales: jax.Array  # one for each block
    seed: jax.Array  # of the random signs


@functools.cache
def levels(bits: int) -> np.ndarray:
    """Return the `2 ** bits` levels that quantise a standard normal value with the least squared error."""
    normal = NormalDist()
    count = 2**bits
    centres = np.array([NormalDist(0, 3**0.5).inv_cdf((index + 0.5) / count) for index in range(count)])
    for _ in range(300):
        edges = [-np.inf, *(centres[1:] + centres[:-1]) / 2, np.inf]
        centres = -np.diff([*map(normal.pdf, edges)]) / np.diff([*map(normal.cdf, edges)])
    return centres.astype(np.float32)


def encode(
    vector: jax.Array, bits: int, seed: jax.Array, unbiased: bool = True, rotations: int = UNBIASED_ROTATIONS
) -> EdenCode:
    """Quantise a vector.

    The unbiased scale is `|x|^2 / <q, y>`. The biased one, `<q, y> / |q|^2`, shrinks the vector and has the least
    error.
    """
    # A block is a column, so that every step below works on many blocks at once.
    block = min(_BLOCK, max(_SMALLEST_BLOCK, 1 << (len(vector) - 1).bit_length()))
    # `jnp.pad`, or these steps without their barriers, would be fused into loops that XLA cannot vectorise.
    padded = jax.lax.dynamic_update_slice(jnp.zeros(math.ceil(len(vector) / block) * block, vector.dtype), vector, [0])
    y = padded
    for rotation in range(rotations):
        y = _rotated(_with_signs(jax.lax.optimization_barrier(y).ravel(), seed + rotation).reshape(block, -1))
    squared_norm = (y * y).sum(axis=0)
    std = jax.lax.optimization_barrier(jnp.sqrt(squared_norm / block))
    centres = levels(bits)
    indices = sum((y > edge * std).astype(jnp.uint8) for edge in (centres[1:] + centres[:-1]) / 2)
    rows = list(enumerate(jnp.reshape(indices, (_BYTE, block // _BYTE, -1))))
    planes = jnp.stack([sum((row >> bit & 1) << place for place, row in rows) for bit in range(bits)])
    planes = jax.lax.optimization_barrier(planes)
    q = _levels_in(planes)
    overlap = (q * y).sum(axis=0)
    scales = squared_norm / overlap if unbiased else overlap / (q * q).sum(axis=0)
    return EdenCode(planes, jnp.where(squared_norm > 0, scales, 0), seed)


def decode(encoded: EdenCode, size: int, rotations: int = UNBIASED_ROTATIONS) -> jax.Array:
    """Return the vector of length `size` that the code stands for."""
    blocks = _rotated(_levels_in(encoded.planes)) * encoded.scales
    for rotation in range(rotations - 1, 0, -1):
        signed = _with_signs(jax.lax.optimization_barrier(blocks).ravel(), encoded.seed + rotation)
        blocks = _rotated(signed.reshape(blocks.shape))
    return _with_signs(jax.lax.optimization_barrier(blocks).ravel()[:size], encoded.seed)


def _levels_in(planes: jax.Array) -> jax.Array:
    """Return the level that each packed index stands for.

    On a CPU, one `where` for each bit is several times faster than a table lookup or a broadcast.
    """

    def levels_at(place: int) -> jax.Array:
        choices = list(levels(len(planes)))
        for plane in planes:
            is_set = plane >> place & 1 == 1
            choices = [jnp.where(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    return jnp.stack([levels_at(place) for place in range(_BYTE)]).reshape(-1, planes.shape[-1])


def _with_signs(vector: jax.Array, seed: jax.Array) -> jax.Array:
    return jnp.where(mix(seed, jnp.arange(len(vector), dtype=jnp.uint32)) >> 31, -vector, vector)


def _rotated(blocks: jax.Array) -> jax.Array:
    """Apply the Hadamard rotation, which is its own inverse, as the Kronecker product of two small ones."""
    outer, inner = _hadamard(16), _hadamard(len(blocks) // 16)
    half = jnp.matmul(outer, blocks.reshape(16, -1), precision="highest").reshape(16, len(inner), -1)
    whole = jnp.matmul(jnp.broadcast_to(inner, (16, *inner.shape)), half, precision="highest")
    return whole.reshape(blocks.shape)


def _hadamard(size: int) -> np.ndarray:
    pair = np.array([[1, 1], [1, -1]], np.float32) / np.sqrt(np.float32(2))
    return functools.reduce(np.kron, [pair] * (size.bit_length() - 1))
