"""Shards one device's weights, optimiser state and batches over several accelerators."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError

_AXIS = "shards"
_SHORTEST_SPLIT_VECTOR = 1024
# Accelerators that began two programs in different orders would wait for each other.
_LAUNCHING = threading.Lock()


class GivenSharding(NamedTuple):
    """The sharding with which the user's weights came."""

    mesh: Mesh
    specs: Mapping[tuple[str, ...], tuple[tuple[int, ...], PartitionSpec]]  # path -> (shape, spec)

    @staticmethod
    def of(params: Any) -> "GivenSharding | None":
        """Return the sharding of `params`, or None if no weight is sharded."""
        sharded = {
            path: leaf
            for path, leaf in flatten_dict(params).items()
            if isinstance(getattr(leaf, "sharding", None), NamedSharding) and not leaf.is_fully_replicated
        }
        if len(meshes := {leaf.sharding.mesh for leaf in sharded.values()}) > 1:
            raise InputError("model: its weights are sharded over several meshes. Put them on one.")
        specs = {path: (leaf.shape, leaf.sharding.spec) for path, leaf in sharded.items()}
        return GivenSharding(meshes.pop(), specs) if meshes else None


class Sharding(NamedTuple):
    """The mesh of one device's accelerators, and the rule by which arrays are split over it.

    An array that belongs to a weight that the user sharded is split in the same way. Any other array is split along its
    longest axis. The compiler decides what to gather, and when.
    """

    mesh: Mesh
    given: GivenSharding | None = None

    @staticmethod
    def groups(size: int, given: GivenSharding | None = None) -> list["Sharding"]:
        """Divide this machine's accelerators into groups of `size`. The user's own mesh comes first."""
        accelerators = jax.local_devices()
        if size > len(accelerators) or jax.process_count() > 1:
            have = f"has {len(accelerators)}" if jax.process_count() == 1 else "is one of several hosts"
            raise InputError(f"runtime.accelerators_per_device: is {size}, but this machine {have}")
        if given and given.mesh.size != size:
            raise InputError(f"runtime.accelerators_per_device: is {size}, but the weights lie on {given.mesh.size}")
        users = list(given.mesh.devices.flat) if given else []
        ordered = [*users, *(accelerator for accelerator in accelerators if accelerator not in users)][
            : len(accelerators) // size * size
        ]
        shape, axes = (given.mesh.devices.shape, given.mesh.axis_names) if given else ((size,), (_AXIS,))
        return [Sharding(Mesh(group, axes), given) for group in np.array(ordered).reshape(-1, *shape)]

    def put(self, tree: PyTree) -> PyTree:
        return self._map_with_sharding(jax.device_put, tree)

    def shapes(self, tree: PyTree) -> PyTree:
        """Return the shapes of what `put` would return."""

        def shape(leaf: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            kind = jax.typeof(leaf)
            return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)

        return self._map_with_sharding(shape, tree)

    def constrain(self, tree: PyTree) -> PyTree:
        return self._map_with_sharding(jax.lax.with_sharding_constraint, tree)

    def split_examples(self, batch: PyTree) -> PyTree:
        def split(leaf: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(leaf, self._split_along(leaf.shape, [0]))

        return jax.tree.map(split, batch)

    def jit(self, function: Callable[..., Any], static_argnums: Sequence[int] = (), donate: Sequence[int] = ()) -> Any:
        """Return `jax.jit(function)` with every argument and result sharded. The static arguments must come first.

        The program may overwrite the arguments in `donate`.
        """
        jitted = jax.jit(
            lambda *inputs: self.constrain(function(*inputs)), static_argnums=static_argnums, donate_argnums=donate
        )

        def placed(inputs: tuple, put: Callable[[PyTree], PyTree]) -> tuple:
            return *inputs[: len(static_argnums)], *put(inputs[len(static_argnums) :])

        def call(*inputs: Any) -> Any:
            with _LAUNCHING:
                return jitted(*placed(inputs, self.put))

        call.trace = lambda *inputs: jitted.trace(*placed(inputs, self.shapes))  # type: ignore[attr-defined]
        return call

    def _map_with_sharding(self, place: Callable[[Any, NamedSharding], Any], tree: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, leaf: place(leaf, self._sharding_for(path, np.shape(leaf))), tree)

    def _sharding_for(self, path: tuple, shape: tuple[int, ...]) -> NamedSharding:
        keys = tuple(part.key for part in path if isinstance(part, jax.tree_util.DictKey))
        if self.given:
            # The path of an optimiser's moment or of an update ends with the path of its weight.
            for start in range(len(keys)):
                given_shape, spec = self.given.specs.get(keys[start:], (None, PartitionSpec()))
                if given_shape == shape:
                    return NamedSharding(self.mesh, spec)
        is_small = len(shape) < 2 and math.prod(shape) < _SHORTEST_SPLIT_VECTOR
        return self._split_along(shape, [] if is_small else sorted(range(len(shape)), key=lambda axis: -shape[axis]))

    def _split_along(self, shape: tuple[int, ...], axes: Sequence[int]) -> NamedSharding:
        """Return a sharding that splits the first of `axes` that divides evenly, or else replicates the array."""
        axis = next((axis for axis in axes if shape[axis] and shape[axis] % self.mesh.size == 0), None)
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, self.mesh.axis_names)
        return NamedSharding(self.mesh, spec)
