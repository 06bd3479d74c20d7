"""Rewrites a model's convolutions and max-pooling into forms that are fast on a CPU.

Inside a loop, XLA's CPU back end runs a convolution's gradients many times slower than a matrix
product. Here a convolution becomes one matrix product, so its gradients are two more. What then
takes the time is copying, and each form below is the one that copies least for its shapes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.rewriting import rewritten

# Up to this many channels fill vectors poorly, so the examples are laid side by side instead.
_FEW_CHANNELS = 16


def with_matrix_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with its convolutions and pooling rewritten. Values and gradients agree up to rounding."""
    return rewritten(function, _faster_form)


def _faster_form(equation: Any) -> Callable[..., jax.Array] | None:
    """Return a faster replacement for an equation of a jaxpr, or None to keep the equation."""
    if equation.primitive.name == "conv_general_dilated":
        choose_form = _convolution_form
    elif equation.primitive.name == "reduce_window_max":
        choose_form = _pooling_form
    else:
        return None
    if not all(variable.aval.size for variable in (*equation.invars, *equation.outvars)):
        return None
    return choose_form(equation.params)


def _convolution_form(options: dict[str, Any]) -> Callable[..., jax.Array] | None:
    as_in_flax = tuple(options["dimension_numbers"]) == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    factors = (*options["lhs_dilation"], *options["rhs_dilation"])
    plain = {*factors, options["feature_group_count"], options["batch_group_count"]} == {1}
    if as_in_flax and plain and np.min(options["padding"]) >= 0 and options["preferred_element_type"] is None:
        return functools.partial(_convolve, strides=options["window_strides"], padding=options["padding"])
    return None


def _pooling_form(options: dict[str, Any]) -> Callable[..., jax.Array] | None:
    window, strides = options["window_dimensions"], options["window_strides"]
    plain = {*options["base_dilation"], *options["window_dilation"]} == {1} and not np.any(options["padding"])
    if plain and len(window) == 4 and window[0] == window[3] == strides[0] == strides[3] == 1 and np.prod(window) <= 16:
        return functools.partial(_max_pool, window=window[1:3], strides=strides[1:3])
    return None


def _convolve(x: jax.Array, kernel: jax.Array, strides: tuple[int, int], padding: Any) -> jax.Array:
    """Return an NHWC convolution as one matrix product of image patches (im2col)."""
    rows, columns, channels, features = kernel.shape
    is_thin = channels < _FEW_CHANNELS
    if is_thin and features <= _FEW_CHANNELS:
        return _convolve_across_examples(x, kernel, strides, padding)
    if not is_thin and strides[1] == 1:
        return _convolve_by_columns(x, kernel, strides[0], padding)
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    taps = [tap for line in _taps(x, 1, rows, strides[0]) for tap in _taps(line, 2, columns, strides[1])]
    return _product(jnp.concatenate(taps, axis=-1), kernel.reshape(-1, features))


def _convolve_across_examples(x: jax.Array, kernel: jax.Array, strides: tuple[int, int], padding: Any) -> jax.Array:
    """Convolve with the examples on the last axis, which suits layers with few channels.

    XLA cancels the transposes between this and a pooling that follows it.
    """
    rows, columns, _, features = kernel.shape
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)]).transpose(3, 1, 2, 0)
    patches = jnp.stack(_taps(jnp.stack(_taps(x, 2, columns, strides[1])), 2, rows, strides[0]))
    matrix = kernel.reshape(-1, features).T
    return (matrix @ patches.reshape(matrix.shape[1], -1)).reshape(features, *patches.shape[3:]).transpose(3, 1, 2, 0)


def _convolve_by_columns(x: jax.Array, kernel: jax.Array, stride: int, padding: Any) -> jax.Array:
    """Convolve with each column of the kernel, then shift the results and add them.

    For a 3 by 3 kernel this makes 3 + 3 copies of the input, and not 3 * 3.
    """
    rows, columns, channels, _ = kernel.shape
    left, right = padding[1]
    patches = jnp.concatenate(_taps(jnp.pad(x, [(0, 0), padding[0], (0, 0), (0, 0)]), 1, rows, stride), axis=-1)
    images = jnp.split(_product(patches, kernel.swapaxes(1, 2).reshape(rows * channels, -1)), columns, axis=-1)
    zero = jnp.zeros((), x.dtype)
    unpadded = (0, 0, 0)
    shifted = [
        jax.lax.pad(image, zero, [unpadded, unpadded, (left - column, right + column + 1 - columns, 0), unpadded])
        for column, image in enumerate(images)
    ]
    return functools.reduce(jnp.add, shifted)


def _product(patches: jax.Array, matrix: jax.Array) -> jax.Array:
    return (patches.reshape(-1, len(matrix)) @ matrix).reshape(*patches.shape[:-1], -1)


def _taps(x: jax.Array, axis: int, window: int, stride: int) -> list[jax.Array]:
    """Return, for each offset in a window, the slice of `x` that it covers as the window moves along `axis`."""
    span = x.shape[axis] - window + 1
    return [jax.lax.slice_in_dim(x, offset, offset + span, stride, axis) for offset in range(window)]


def _max_pool(x: jax.Array, window: tuple[int, int], strides: tuple[int, int]) -> jax.Array:
    order = (3, 1, 2, 0) if x.shape[-1] <= _FEW_CHANNELS else (0, 1, 2, 3)
    x = x.transpose(order)
    for axis in (2, 1):
        side, stride = window[axis - 1], strides[axis - 1]
        if side == stride:  # the gradient of a reshape is cheaper than that of strided slices
            x = jax.lax.slice_in_dim(x, 0, x.shape[axis] // side * side, axis=axis)
            taps = list(jnp.unstack(x.reshape(*x.shape[:axis], -1, side, *x.shape[axis + 1 :]), axis=axis + 1))
        else:
            taps = _taps(x, axis, side, stride)
        x = functools.reduce(_maximum, taps)
    return x.transpose(order)


@jax.custom_jvp
def _maximum(first: jax.Array, second: jax.Array) -> jax.Array:
    """Return the elementwise maximum. In a tie the first argument gets the gradient, as in XLA's own pooling."""
    return jnp.maximum(first, second)


@_maximum.defjvp
def _maximum_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return _maximum(*primals), jnp.where(primals[1] > primals[0], tangents[1], tangents[0])
