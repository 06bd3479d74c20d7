"""An executor's arrays and largest programs as shapes alone, from which its memory is known before any is taken."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.simulate.placement import EVERYWHERE, SPLIT, Placement


class Stored(NamedTuple):
    """The bytes that stay on the fullest accelerator."""

    frozen: int  # weights that are not trained
    server: int  # the global model, the server's state and its inbox
    devices: int  # their states, their updates on the way, and the models that their jobs start from
    examples: int


class Sketch(NamedTuple):
    stored: Stored
    job: Callable[[], Any]  # traces the largest program of the devices
    server_step: Callable[[], Any]
    on_host: int = 0  # the bytes of the devices' arrays that wait in the host's memory
    loaded: tuple[int, int] = (0, 0)  # those of them that are on the accelerator during a job, and a server's step


class SketchedPlacement(Placement):
    """A placement that makes shapes in place of arrays."""

    def everywhere(self, tree: PyTree) -> PyTree:
        return self._shapes(tree, EVERYWHERE)

    def split(self, rows: int, like: Any, part: Callable[[int], np.ndarray]) -> Any:
        return jax.ShapeDtypeStruct((self.count * rows, *like.shape[1:]), like.dtype, sharding=self.sharding(SPLIT))

    def made(self, specs: Any, program: Any, *arguments: Any) -> PyTree:
        return jax.tree.map(lambda spec, part: self._shapes(part, spec), specs, program.eval_shape(*arguments))

    def _shapes(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        def shape(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(np.shape(leaf), jax.numpy.result_type(leaf), sharding=self.sharding(spec))

        return jax.tree.map(shape, tree)


def bytes_on_each(tree: PyTree) -> int:
    """Return the bytes that one accelerator holds of these arrays or shapes. A leaf without a sharding counts whole."""

    def part(leaf: Any) -> int:
        sharding = getattr(leaf, "sharding", None)
        return math.prod(sharding.shard_shape(leaf.shape) if sharding else leaf.shape) * leaf.dtype.itemsize

    return sum(map(part, jax.tree.leaves(tree)))
