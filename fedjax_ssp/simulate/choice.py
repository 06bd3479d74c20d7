"""Chooses the executor for a config and a machine."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import psutil

from fedjax_ssp.config import Config
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.sharding import Sharding
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.errors import InputError
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.simulate.executor import Accelerator, Executor
from fedjax_ssp.simulate.feed import room_for_data
from fedjax_ssp.simulate.lanes import LaneExecutor
from fedjax_ssp.simulate.memory import Footprint, with_most_lanes
from fedjax_ssp.simulate.mesh import MeshExecutor
from fedjax_ssp.simulate.offload import OffloadingExecutor
from fedjax_ssp.simulate.placement import Placement
from fedjax_ssp.simulate.serial import SerialExecutor
from fedjax_ssp.simulate.sketch import Sketch, SketchedPlacement

_MOST_LANES = 16
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Simulation:
    """What the simulator is to compute, and on which accelerators. It makes the executor, or only a sketch of it."""

    config: Config
    task: Task
    data: FederatedData
    shapes: Stores
    work: Workload
    accelerators: Sequence[Accelerator] = field(default_factory=lambda: jax.devices())

    def executor(self) -> Executor:
        """Return the executor that the config names. Raise `InputError` if its arrays would not fit in memory."""
        self._require_room()
        if self._is_serial:
            return self._serial_class(self.task, self.data, self.shapes, self._groups())
        lanes = self._most_lanes()
        if lanes > 1 and not self.config.runtime.block_width and self.memory_limit():
            most, lanes = lanes, self.footprint().lanes
            if lanes < most:
                _log.info("An accelerator has the memory for %d of %d lanes (runtime.block_width).", lanes, most)
        return self._on_mesh(Placement(self.accelerators), lanes)

    def sketch(self, lanes: int = 1) -> Sketch:
        if self._is_serial:
            return self._serial_class.sketch(self.task, self.data, self.shapes, self.work, max(len(self._groups()), 1))
        return self._on_mesh(SketchedPlacement(self.accelerators), lanes).sketch()

    def footprint(self) -> Footprint:
        """Return the memory that the executor will need, with the lanes that it will have."""
        lanes, limit = self._most_lanes(), self.memory_limit()
        if limit and not self.config.runtime.block_width:
            return with_most_lanes(self.sketch, lanes, limit)
        return Footprint.of(self.sketch(lanes), limit, lanes)

    def memory_limit(self) -> int | None:
        return memory_limit(self.config, self.accelerators)

    @property
    def _is_serial(self) -> bool:
        return bool(self.task.sharding) or self.config.runtime.executor != "mesh"

    @property
    def _serial_class(self) -> type[SerialExecutor]:
        return OffloadingExecutor if self.config.runtime.executor == "offload" else SerialExecutor

    @property
    def _has_lanes(self) -> bool:
        return self.accelerators[0].platform != "cpu" or (self.config.runtime.block_width or 1) > 1

    def _groups(self) -> list[Sharding]:
        if jax.process_count() > 1:
            raise InputError(f"runtime.executor: {self.config.runtime.executor} runs in one process only")
        sharding = self.task.sharding
        return Sharding.groups(sharding.mesh.size, sharding.given) if sharding else []

    def _most_lanes(self) -> int:
        if self._is_serial or not self._has_lanes:
            return 1
        on_each = -(-len(self.work.sizes) // len(self.accelerators))
        return min(self.config.runtime.block_width or _MOST_LANES, self.work.slots, on_each)

    def _on_mesh(self, placement: Placement, lanes: int) -> MeshExecutor:
        room = room_for_data(self.config.runtime.data_memory_mb, self.memory_limit())
        arguments = self.task, self.data, self.shapes, self.work, placement, room
        return LaneExecutor(*arguments, lanes) if self._has_lanes else MeshExecutor(*arguments)

    def _require_room(self) -> None:
        """Refuse at once a fleet whose state alone is too large."""
        name, shapes, devices = self.config.method.name, self.shapes, len(self.work.sizes)
        available = _available_bytes(on_host=self.config.runtime.executor == "offload")
        if memory := nbytes((shapes.memory, shapes.state)) * devices:
            _log.info("%s keeps %.1f MiB of state for the %s devices.", name, memory / 2**20, f"{devices:,}")
        at_work = min(devices, self.work.slots * (1 if self._is_serial else jax.device_count()))
        slots = nbytes((shapes.upload, shapes.kept, shapes.offer)) * at_work
        if memory + slots + nbytes(shapes.inbox) > available:
            raise InputError(
                f"method.name: {name} needs {memory / 2**30:.1f} GiB for {devices:,} devices (data.devices) and "
                f"{slots / 2**30:.1f} GiB for those at work (fleet.concurrency), but there are "
                f"{available / 2**30:.1f} GiB"
            )


def memory_limit(config: Config, accelerators: Sequence[Accelerator]) -> int | None:
    """Return the bytes that one accelerator can hold. A CPU has no such limit, unless the config gives one."""
    given = config.runtime.memory_mb
    return int(given * 1e6) if given else Placement(accelerators).memory_limit()


def _available_bytes(on_host: bool) -> int:
    limit = None if on_host else (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit * jax.device_count() if limit else psutil.virtual_memory().total * jax.process_count()
