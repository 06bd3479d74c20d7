"""Keyed changes to one training image of shape (height, width) or (height, width, channels)."""

import jax
import jax.numpy as jnp

_CROP_MARGIN = 4


def crop(key: jax.Array, image: jax.Array) -> jax.Array:
    """Pad with zeros and cut out a random window of the old size."""
    padded = jnp.pad(image, [(_CROP_MARGIN, _CROP_MARGIN)] * 2 + [(0, 0)] * (image.ndim - 2))
    top, left = jax.random.randint(key, (2,), 0, 2 * _CROP_MARGIN + 1)
    return jax.lax.dynamic_slice(padded, [top, left] + [0] * (image.ndim - 2), image.shape)


def flip(key: jax.Array, image: jax.Array) -> jax.Array:
    """Mirror left and right, half of the time."""
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)
