"""A device of several accelerators: its weights, its optimiser's state and its batches are split over them."""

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


class Given(NamedTuple):
    """How the user's weights came sharded."""

    mesh: Mesh
    specs: Mapping[tuple[str, ...], tuple[tuple[int, ...], PartitionSpec]]  # with the shape, by a weight's path

    @staticmethod
    def of(params: Any) -> "Given | None":
        sharded = {
            path: leaf
            for path, leaf in flatten_dict(params).items()
            if isinstance(getattr(leaf, "sharding", None), NamedSharding) and not leaf.is_fully_replicated
        }
        if len(meshes := {leaf.sharding.mesh for leaf in sharded.values()}) > 1:
            raise InputError("model: its weights are sharded over several meshes. Put them on one.")
        specs = {path: (leaf.shape, leaf.sharding.spec) for path, leaf in sharded.items()}
        return Given(meshes.pop(), specs) if meshes else None


class Sharding(NamedTuple):
    """An array that stands for a weight that came sharded is split as that was. Any other is split on its longest axis.

    Only the arrays' places are stated. The compiler decides what is gathered, and when.
    """

    mesh: Mesh
    given: Given | None = None

    @staticmethod
    def groups(size: int, given: Given | None = None) -> list["Sharding"]:
        """As many as this machine has accelerators for. The user's own mesh comes first."""
        accelerators = jax.local_devices()
        if size > len(accelerators) or jax.process_count() > 1:
            have = f"has {len(accelerators)}" if jax.process_count() == 1 else "is one of several hosts"
            raise InputError(f"runtime.accelerators_per_device: is {size}, but this machine {have}")
        if given and given.mesh.size != size:
            raise InputError(f"runtime.accelerators_per_device: is {size}, but the weights lie on {given.mesh.size}")
        own = list(given.mesh.devices.flat) if given else []
        ordered = [*own, *(one for one in accelerators if one not in own)][: len(accelerators) // size * size]
        shape, axes = (given.mesh.devices.shape, given.mesh.axis_names) if given else ((size,), (_AXIS,))
        return [Sharding(Mesh(group, axes), given) for group in np.array(ordered).reshape(-1, *shape)]

    def put(self, tree: PyTree) -> PyTree:
        return self._each(jax.device_put, tree)

    def constrain(self, tree: PyTree) -> PyTree:
        return self._each(jax.lax.with_sharding_constraint, tree)

    def split_examples(self, batch: PyTree) -> PyTree:
        def split(leaf: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(leaf, self._along(leaf.shape, [0]))

        return jax.tree.map(split, batch)

    def jit(self, function: Callable[..., Any], static_argnums: Sequence[int] = ()) -> Any:
        """As `jax.jit`, with every argument and result sharded here. The static arguments must come first."""
        jitted = jax.jit(lambda *inputs: self.constrain(function(*inputs)), static_argnums=static_argnums)

        def placed(inputs: tuple) -> tuple:
            return *inputs[: len(static_argnums)], *self.put(inputs[len(static_argnums) :])

        def call(*inputs: Any) -> Any:
            with _LAUNCHING:
                return jitted(*placed(inputs))

        call.lower = lambda *inputs: jitted.lower(*placed(inputs))  # type: ignore[attr-defined]
        return call

    def _each(self, place: Callable[[Any, NamedSharding], Any], tree: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, leaf: place(leaf, self._of(path, np.shape(leaf))), tree)

    def _of(self, path: tuple, shape: tuple[int, ...]) -> NamedSharding:
        keys = tuple(part.key for part in path if isinstance(part, jax.tree_util.DictKey))
        for start in range(len(keys)) if self.given else ():
            if self.given and (found := self.given.specs.get(keys[start:])) and found[0] == shape:
                return NamedSharding(self.mesh, found[1])
        is_small = len(shape) < 2 and math.prod(shape) < _SHORTEST_SPLIT_VECTOR
        return self._along(shape, [] if is_small else sorted(range(len(shape)), key=lambda axis: -shape[axis]))

    def _along(self, shape: tuple[int, ...], axes: Sequence[int]) -> NamedSharding:
        """The first of these axes that divides evenly, if any."""
        axis = next((axis for axis in axes if shape[axis] and shape[axis] % self.mesh.size == 0), None)
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, self.mesh.axis_names)
        return NamedSharding(self.mesh, spec)
