"""Finds the augmentations that a run names, and refuses those that would move an image but not its labels."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedjax_ssp.core import augmentation
from fedjax_ssp.core.augmentation import PairedAugmentation, is_mask, keeping_labels, moving_masks
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs import plugins

_WITHOUT_MASKS = {"crop": augmentation.crop, "flip": augmentation.flip}
_WITH_MASKS = {"crop": augmentation.mirrored_crop, "flip": augmentation.flip}
_ADVICE = "a function of (key, example, label) that returns both the example and its label"


def make_augmentations(
    names: list[str], given: Callable[..., Any] | None, encoding: Encoding
) -> list[PairedAugmentation]:
    """Return the augmentations of `data.augment`, and then the function that was given from Python."""
    augmentations = []
    for name in names:
        if ":" in name:
            augmentations.append(_from_user(plugins.load(name, "data.augment"), f"data.augment: {name}", encoding))
        else:
            augmentations.append(_built_in(name, encoding))
    if given:
        augmentations.append(_from_user(given, "augment: the function", encoding))
    return augmentations


def _built_in(name: str, encoding: Encoding) -> PairedAugmentation:
    if name not in _WITHOUT_MASKS:
        raise InputError(f"data.augment: {name!r} is not crop, flip or package.module:function")
    if len(encoding.input_shape) < 2:
        raise InputError(f"data.augment: {name} needs images, but an example has shape {encoding.input_shape}")
    (image,), labels = _inputs_and_labels(encoding)
    for label in labels:
        if not is_mask(label, image) and _may_follow_pixels(label.shape, *image.shape[:2]):
            raise InputError(
                f"data.augment: {name} moves images of shape {image.shape}, but cannot move labels of shape "
                f"{label.shape} with them. Give masks the images' height and width, or name {_ADVICE}."
            )
    if any(is_mask(label, image) for label in labels):
        return moving_masks(_WITH_MASKS[name])
    return keeping_labels(_WITHOUT_MASKS[name])


def _may_follow_pixels(label_shape: tuple[int, ...], height: int, width: int) -> bool:
    """Return whether labels may be a mask of another size, a flat mask, points, or a label for each row or column."""
    sides = [side for side in label_shape if side > 1]
    return len(sides) > 1 or (len(sides) == 1 and sides[0] in (height, width, height * width))


def _from_user(function: Callable[..., Any], origin: str, encoding: Encoding) -> PairedAugmentation:
    """Wrap the user's function, which may take the example alone or its label too. `origin` begins any message."""
    if _takes_label(function):

        def augment(key: jax.Array, example: Any, label: Any) -> tuple[Any, Any]:
            both = function(key, example, label)
            if not isinstance(both, tuple | list) or len(both) != 2:
                raise InputError(f"{origin} takes a label, so it must return the pair (example, label)")
            return both[0], both[1]

        return augment
    inputs, labels = _inputs_and_labels(encoding)
    if any(is_mask(label, image) for label in labels for image in inputs):
        raise InputError(f"{origin} would change an image but not its mask. Make it {_ADVICE}.")
    return keeping_labels(function)


def _takes_label(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("key", "example")
    except TypeError:
        return True
    return False


def _inputs_and_labels(encoding: Encoding) -> tuple[list[Any], list[Any]]:
    """Return the arrays of one example, and those of its label, as an augmentation is given them."""
    labels = encoding.finish_labels(np.zeros((1, *encoding.label_shape), np.uint8))
    return [leaf[0] for leaf in jax.tree.leaves(encoding.sample())], [leaf[0] for leaf in jax.tree.leaves(labels)]
