"""Whether inputs are pixels from 0 to 255. Their type has no say, so equal numbers give equal results."""

import math

import numpy as np

_ROWS_AT_ONCE = 4096
_FEWEST_IN_A_ROW = 64
# The brightest value must reach so far. Counts and codes in a flat row are likelier than in an image's shape.
_BRIGHT, _BRIGHT_IN_A_ROW = 64, 240


def are_pixels(x: np.ndarray, may_be_flat: bool = True) -> bool:
    is_flat = x.ndim == 2
    if not has_an_images_shape(x.shape[1:]) or (is_flat and not may_be_flat):
        return False
    return bool(are_bytes(x) and x.max() >= (_BRIGHT_IN_A_ROW if is_flat else _BRIGHT))


def has_an_images_shape(shape: tuple[int, ...]) -> bool:
    """Two axes or more, or the length of a square image in one or three colours."""
    if len(shape) != 1:
        return sum(side > 1 for side in shape) >= 2
    is_square = any(math.isqrt(shape[0] // colours) ** 2 * colours == shape[0] for colours in (1, 3))
    return is_square and shape[0] >= _FEWEST_IN_A_ROW


def are_bytes(x: np.ndarray) -> bool:
    """Whether all are whole numbers from 0 to 255."""
    parts = (x[start : start + _ROWS_AT_ONCE] for start in range(0, len(x), _ROWS_AT_ONCE))
    return x.dtype == np.uint8 or all((part.clip(0, 255).astype(np.uint8) == part).all() for part in parts)


def are_fractions(x: np.ndarray) -> bool:
    """Whether they lie from 0 to 1, as pixels do that have been scaled, and not all at the ends."""
    return x.dtype.kind == "f" and not are_bytes(x) and 0 <= x.min() <= x.max() <= 1
