"""Data augmentation for one image of shape (height, width) or (height, width, channels), and for its masks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core.trees import PyTree

# (key, example, label) -> (example, label)
PairedAugmentation = Callable[[jax.Array, PyTree, PyTree], tuple[PyTree, PyTree]]
_CROP_MARGIN = 4


def crop(key: jax.Array, image: jax.Array, padding: str = "constant") -> jax.Array:
    """Pad the image, by default with zeros, and cut out a random window of the old size."""
    padded = jnp.pad(image, [(_CROP_MARGIN, _CROP_MARGIN)] * 2 + [(0, 0)] * (image.ndim - 2), padding)
    top, left = jax.random.randint(key, (2,), 0, 2 * _CROP_MARGIN + 1)
    return jax.lax.dynamic_slice(padded, [top, left] + [0] * (image.ndim - 2), image.shape)


def mirrored_crop(key: jax.Array, image: jax.Array) -> jax.Array:
    """Crop with the image's reflection as padding, since zeros in a mask would be false labels."""
    return crop(key, image, "symmetric")


def flip(key: jax.Array, image: jax.Array) -> jax.Array:
    """Mirror the image left to right, with probability one half."""
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


def is_mask(label: Any, image: Any) -> bool:
    """Return whether one example's label has a value for each pixel of its image."""
    return len(image.shape) >= 2 and label.shape[:2] == image.shape[:2]


def keeping_labels(change: Callable[[jax.Array, PyTree], PyTree]) -> PairedAugmentation:
    """Return an augmentation that changes the example and keeps its label."""
    return lambda key, example, label: (change(key, example), label)


def moving_masks(move: Callable[[jax.Array, jax.Array], jax.Array]) -> PairedAugmentation:
    """Return an augmentation that moves an image and its segmentation masks in the same way."""

    def augment(key: jax.Array, image: jax.Array, labels: PyTree) -> tuple[jax.Array, PyTree]:
        return move(key, image), jax.tree.map(lambda leaf: move(key, leaf) if is_mask(leaf, image) else leaf, labels)

    return augment
