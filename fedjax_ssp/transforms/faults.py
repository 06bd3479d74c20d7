"""Devices that misbehave on purpose."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fedjax_ssp.config import FaultsConfig
from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError, suggest

FLIP, NOISE = -4, 10


def choose_faulty(config: FaultsConfig, names: Sequence[str | int], seed: int) -> tuple[int, ...]:
    if isinstance(config.devices, int):
        if config.devices > len(names):
            raise InputError(f"faults.devices: is {config.devices}, but there are only {len(names)} devices")
        return tuple(sorted(np.random.default_rng([seed, 2]).permutation(len(names))[: config.devices].tolist()))
    index = {str(name): device for device, name in enumerate(names)}
    if strangers := [name for name in config.devices if name not in index]:
        raise InputError(f"faults.devices: there is no device {strangers[0]!r}.{suggest(strangers[0], index)}")
    return tuple(sorted({index[name] for name in config.devices}))


def wrong_labels(y: jax.Array, classes: int, is_faulty: Any) -> jax.Array:
    """Each becomes the next class. Those that are ignored stay so."""
    return jnp.where(is_faulty & (y >= 0), (y + 1) % classes, y).astype(y.dtype)


def spoiled(update: PyTree, kind: str, key: jax.Array, is_faulty: Any) -> PyTree:
    if kind == "flip":
        return trees.scale(jnp.where(is_faulty, FLIP, 1.0), update)
    vector, unravel = ravel_pytree(jax.tree.map(trees.widen, update))

    def noise() -> jax.Array:
        draws = jax.random.normal(key, vector.shape, vector.dtype)
        return NOISE * jnp.linalg.norm(vector) / jnp.linalg.norm(draws) * draws

    return unravel(jax.lax.cond(is_faulty, noise, lambda: vector))
