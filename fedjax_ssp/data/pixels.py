"""Recognises pixels by their shape and values. The dtype is ignored, so that equal numbers give equal results."""

import math

import numpy as np

_ROWS_AT_ONCE = 4096
_MIN_FLAT_LENGTH = 64
# The brightest value must reach this. A flat row is more likely to hold counts or codes, so it must be brighter.
_BRIGHT = 64
_BRIGHT_IF_FLAT = 240


def are_pixels(x: np.ndarray, may_be_flat: bool = True) -> bool:
    """Return whether the inputs look like images with pixels from 0 to 255."""
    is_flat = x.ndim == 2
    if not has_an_images_shape(x.shape[1:]) or (is_flat and not may_be_flat):
        return False
    return bool(are_bytes(x) and x.max() >= (_BRIGHT_IF_FLAT if is_flat else _BRIGHT))


def has_an_images_shape(shape: tuple[int, ...]) -> bool:
    """Return whether the shape has two axes or more, or the length of a square image in one or three colours."""
    if len(shape) != 1:
        return sum(side > 1 for side in shape) >= 2
    is_square = any(math.isqrt(shape[0] // colours) ** 2 * colours == shape[0] for colours in (1, 3))
    return is_square and shape[0] >= _MIN_FLAT_LENGTH


def are_bytes(x: np.ndarray) -> bool:
    """Return whether all values are whole numbers from 0 to 255."""
    parts = (x[start : start + _ROWS_AT_ONCE] for start in range(0, len(x), _ROWS_AT_ONCE))
    return x.dtype == np.uint8 or all((part.clip(0, 255).astype(np.uint8) == part).all() for part in parts)


def are_fractions(x: np.ndarray) -> bool:
    """Return whether the values lie from 0 to 1, as scaled pixels do, and are not all 0 or 1."""
    return x.dtype.kind == "f" and not are_bytes(x) and 0 <= x.min() <= x.max() <= 1
