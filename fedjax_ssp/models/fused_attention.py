"""JAX's fused kernels for causal attention in bfloat16: Pallas's flash attention on a GPU, splash attention on a TPU.

They are experimental, and depend on the hardware and on JAX's version. So each is checked before it is used.
"""

import functools
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.precision import full_precision
from fedjax_ssp.models.attention import Kernel, Mask, attend

_TILE = 128  # tokens
_TPU_BLOCK = 512  # tokens
_TOLERANCE = 0.03  # of the relative error, which bfloat16's rounding alone makes about 0.005
_INTERPRET = False  # Pallas's interpreter runs the kernels on a CPU, for tests
_log = logging.getLogger(__name__)


def _flash(query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.attention import mha

    key, value = (jnp.repeat(part, query.shape[1] // part.shape[1], axis=1) for part in (key, value))
    parts = (part.swapaxes(1, 2) for part in (query, key, value))
    return mha(*parts, segments, causal=True, interpret=_INTERPRET).swapaxes(1, 2)


def _splash(query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, tokens, _ = query.shape
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    sizes: dict[str, Any] = dict.fromkeys(names, math.gcd(tokens, _TPU_BLOCK))
    mask = splash.MultiHeadMask([splash.CausalMask((tokens, tokens))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=splash.BlockSizes(**sizes), interpret=_INTERPRET)
    return jax.vmap(kernel)(query, key, value, splash.SegmentIds(segments, segments))


_KERNELS = {"gpu": _flash, "tpu": _splash}


def checked_kernel(platform: str, query: jax.Array, key: jax.Array) -> Kernel | None:
    """Return the platform's kernel for inputs of these shapes, or None if it has none that passes the check."""
    _, heads, tokens, size = query.shape
    works = platform in _KERNELS and _passes_check(platform, heads // key.shape[1], tokens, size)
    return functools.partial(_fused, platform) if works else None


def _fused(platform: str, query: jax.Array, key: jax.Array, value: jax.Array, is_real: jax.Array) -> jax.Array:
    """Return causal attention in float32, from bfloat16 factors. A padding token reads only padding."""
    tokens, size = query.shape[2:]
    padding = (0, -tokens % _TILE)
    parts = (query * size**-0.5, key, value)
    narrow = [jnp.pad(part.astype(jnp.bfloat16), [(0, 0), (0, 0), padding, (0, 0)]) for part in parts]
    segments = jnp.pad(is_real, [(0, 0), padding]).astype(jnp.int32)
    return _at_default_precision(platform, narrow, segments)[:, :, :tokens].astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _at_default_precision(platform: str, parts: list[jax.Array], segments: jax.Array) -> jax.Array:
    """Call the kernel. A TPU's compiler refuses the precision that training sets, in the gradient too."""
    return _forward(platform, parts, segments)[0]


def _forward(platform: str, parts: list[jax.Array], segments: jax.Array) -> tuple[jax.Array, Any]:
    with jax.default_matmul_precision(None):
        return jax.vjp(lambda query, key, value: _KERNELS[platform](query, key, value, segments), *parts)


def _backward(platform: str, pull_back: Any, cotangent: jax.Array) -> tuple[list[jax.Array], None]:
    with jax.default_matmul_precision(None):
        return list(pull_back(cotangent)), None


_at_default_precision.defvjp(_forward, _backward)


@functools.cache
def _passes_check(platform: str, group: int, tokens: int, size: int) -> bool:
    """Return whether the kernel runs here and agrees with the plain form, and log the outcome."""
    try:
        # The caller is being traced. JAX's tracing is local to a thread, so another thread can compute values.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(_relative_error, platform, group, tokens, size).result()
        reason = None if error < _TOLERANCE else f"differs from the plain form by {error:.1%}"
    except Exception as failure:  # an import, a compiler or a driver may fail in any way
        reason = f"failed with {type(failure).__name__}: {str(failure).strip().partition(chr(10))[0][:200]}"
    if reason:
        _log.warning("Attention is computed in blocks, because the %s's fused kernel %s", platform.upper(), reason)
    else:
        _log.info("Attention uses the %s's fused kernel, which agrees with the plain form.", platform.upper())
    return not reason


def _relative_error(platform: str, group: int, tokens: int, size: int) -> float:
    """Return the largest error in the result and the gradients, for two lanes of two examples with two key heads."""
    rng, places = np.random.default_rng(0), np.arange(tokens)
    query, cotangent = rng.standard_normal((2, 2, 2, 2 * group, tokens, size), np.float32)
    key, value = rng.standard_normal((2, 2, 2, 2, tokens, size), np.float32)
    is_real = np.array([[places >= 0, places < tokens // 2], [places >= tokens // 3, places >= 0]])

    def plain(query: jax.Array, key: jax.Array, value: jax.Array, is_real: jax.Array) -> jax.Array:
        with full_precision():
            rows = attend(query, key, value, Mask(is_real, causal=True))
        return rows.reshape(len(query), tokens, -1, size).swapaxes(1, 2)

    def with_gradients(kernel: Kernel) -> list[np.ndarray]:
        def lane(parts: list[jax.Array], is_real: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
            result, pull_back = jax.vjp(lambda *parts: kernel(*parts, is_real) * is_real[:, None, :, None], *parts)
            return [result, *pull_back(cotangent)]

        return jax.device_get(jax.jit(jax.vmap(lane))([query, key, value], is_real, cotangent))

    pairs = zip(with_gradients(functools.partial(_fused, platform)), with_gradients(plain), strict=True)
    return float(np.max([np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs]))
