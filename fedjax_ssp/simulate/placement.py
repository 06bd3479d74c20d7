"""Puts arrays on a mesh of accelerators, which may span several hosts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.simulate.executor import Accelerator
from fedjax_ssp.simulate.hosts import highest_of_all_hosts

AXIS = "accelerators"
SPLIT, EVERYWHERE = PartitionSpec(AXIS), PartitionSpec()


class Placement:
    """A one-dimensional mesh of accelerators. An array is either `SPLIT` on its first axis or copied `EVERYWHERE`."""

    def __init__(self, accelerators: Sequence[Accelerator]) -> None:
        self.accelerators = list(accelerators)
        self.mesh = Mesh(np.array(accelerators), (AXIS,))
        self.count = len(accelerators)
        self.platform = accelerators[0].platform
        self.local_numbers = [number for number, each in enumerate(accelerators) if each in self.mesh.local_devices]

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def memory_limit(self) -> int | None:
        """Return the bytes that one accelerator can hold. A CPU has no such limit."""
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        if limit and self.mesh.is_multi_process:  # the hosts must choose the same shapes, so all take the lowest
            return -highest_of_all_hosts(-(limit >> 20))[0] << 20
        return limit

    def everywhere(self, tree: PyTree) -> PyTree:
        """Return the arrays with a copy on every accelerator."""

        def place(leaf: Any) -> jax.Array:
            values = np.asarray(leaf)
            # Each gets a copy, since a CPU accelerator may share a host array's memory and then write to it.
            return jax.make_array_from_callback(values.shape, self.sharding(EVERYWHERE), lambda _: values.copy())

        return jax.tree.map(place, tree)

    def split(self, rows: int, like: Any, part: Callable[[int], np.ndarray]) -> jax.Array:
        """Return an array of which accelerator `n` holds `part(n)`, padded to `rows`. Hosts make only their parts."""

        def padded(index: Any) -> np.ndarray:
            values = part((index[0].start or 0) // rows)
            # This copies even a full part, as `everywhere` does, since a program may write to it.
            return np.pad(values, [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1))

        return jax.make_array_from_callback((self.count * rows, *like.shape[1:]), self.sharding(SPLIT), padded)

    def made(self, specs: Any, program: Any, *arguments: Any) -> PyTree:
        """Return the new arrays that a program makes, which lie as `specs` say."""
        return program(*arguments)

    def program(self, function: Callable[..., Any], inputs: Any, outputs: Any, donate: Sequence[int] = ()) -> Any:
        """Return `function` compiled to run once on each accelerator. It may overwrite the arguments in `donate`."""
        # With the check on, the gradient of a replicated parameter would be summed over the accelerators.
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return jax.jit(mapped, donate_argnums=tuple(donate))


def round_up(rows: int) -> int:
    """Round up by at most an eighth, so that similar runs share compiled programs."""
    unit = 1 << max(0, rows.bit_length() - 4)
    return max(1, -(-rows // unit) * unit)
