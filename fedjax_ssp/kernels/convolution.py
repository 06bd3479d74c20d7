"""Rewrites a model's convolutions and max-pooling into forms that are fast on a CPU.

Inside a loop, XLA's CPU back end runs a convolution's gradients many times slower than a matrix
product. Here a convolution becomes one matrix product, so its gradients are two more.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.kernels.rewriting import rewritten

# Up to this many values in an image row, a banded matrix beats patches though it multiplies zeros.
_MAX_BANDED_ROW = 128


def with_matrix_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function with the same values and gradients, within rounding."""
    return rewritten(function, _faster_form)


def _faster_form(equation: Any) -> Callable[..., jax.Array] | None:
    name, options = equation.primitive.name, equation.params
    if name == "conv_general_dilated":
        as_in_flax = tuple(options["dimension_numbers"]) == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
        factors = (*options["lhs_dilation"], *options["rhs_dilation"])
        plain = {*factors, options["feature_group_count"], options["batch_group_count"]} == {1}
        if as_in_flax and plain and np.min(options["padding"]) >= 0 and options["preferred_element_type"] is None:
            return functools.partial(_convolve, strides=options["window_strides"], padding=options["padding"])
    if name == "reduce_window_max":
        window, strides = options["window_dimensions"], options["window_strides"]
        plain = {*options["base_dilation"], *options["window_dilation"]} == {1} and not np.any(options["padding"])
        if (
            plain
            and len(window) == 4
            and window[0] == window[3] == strides[0] == strides[3] == 1
            and np.prod(window) <= 16
        ):
            if window == strides:
                return functools.partial(_max_pool, window=window[1:3])
            return functools.partial(_overlapping_max_pool, window=window, strides=strides)
    return None


def _convolve(x: jax.Array, kernel: jax.Array, strides: tuple[int, int], padding: Any) -> jax.Array:
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    batch, height, width, channels = x.shape
    rows, columns, _, features = kernel.shape
    out_height, out_width = (height - rows) // strides[0] + 1, (width - columns) // strides[1] + 1

    def shifted(x: jax.Array, axis: int, offset: int, count: int) -> jax.Array:
        stride = strides[axis - 1]
        return jax.lax.slice_in_dim(x, offset, offset + (count - 1) * stride + 1, stride, axis)

    if width * channels <= _MAX_BANDED_ROW:
        lines = x.reshape(batch, height, width * channels)
        patches = jnp.concatenate([shifted(lines, 1, row, out_height) for row in range(rows)], axis=-1)
        source, target, tap = jnp.ogrid[:width, :out_width, :columns]
        band = (source == target * strides[1] + tap).astype(kernel.dtype)
        matrix = jnp.einsum("stk,rkcf->rsctf", band, kernel)
    else:
        taps = itertools.product(range(rows), range(columns))
        patches = jnp.concatenate([shifted(shifted(x, 1, i, out_height), 2, j, out_width) for i, j in taps], axis=-1)
        matrix = kernel
    depth = patches.shape[-1]
    return (patches.reshape(-1, depth) @ matrix.reshape(depth, -1)).reshape(batch, out_height, out_width, features)


def _max_pool(x: jax.Array, window: tuple[int, int]) -> jax.Array:
    batch, height, width, channels = x.shape
    rows, columns = height // window[0], width // window[1]
    x = x[:, : rows * window[0], : columns * window[1]].reshape(batch, rows, window[0], columns, window[1], channels)
    return _first_maximum(jnp.unstack(_first_maximum(jnp.unstack(x, axis=4)), axis=2))


def _overlapping_max_pool(x: jax.Array, window: tuple[int, ...], strides: tuple[int, ...]) -> jax.Array:
    for axis in (2, 1):
        span = x.shape[axis] - window[axis] + 1
        x = _first_maximum([jax.lax.slice_in_dim(x, at, at + span, strides[axis], axis) for at in range(window[axis])])
    return x


def _first_maximum(candidates: Sequence[jax.Array]) -> jax.Array:
    """Of equal values the first gets the gradient, as in XLA's own pooling."""
    return functools.reduce(lambda best, other: jnp.where((other > best) | jnp.isnan(other), other, best), candidates)
