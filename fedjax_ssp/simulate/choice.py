"""Chooses the executor for a config and a machine."""

import logging
from collections.abc import Sequence

import jax
import psutil

from fedjax_ssp.config import Config, RuntimeConfig
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.sharding import Sharding
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.errors import InputError
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.simulate.executor import Accelerator, Executor
from fedjax_ssp.simulate.lanes import LaneExecutor
from fedjax_ssp.simulate.mesh import MeshExecutor
from fedjax_ssp.simulate.serial import SerialExecutor

_log = logging.getLogger(__name__)


def make_executor(config: Config, task: Task, data: FederatedData, shapes: Stores, work: Workload) -> Executor:
    """Return the executor that the config names. Raise `InputError` if its arrays would not fit in memory."""
    name = config.method.name
    devices = len(work.sizes)
    available = _available_bytes()
    if memory := nbytes((shapes.memory, shapes.state)) * devices:
        _log.info("%s keeps %.1f MiB of state for the %s devices.", name, memory / 2**20, f"{devices:,}")
    slots = nbytes((shapes.upload, shapes.kept, shapes.offer)) * min(devices, work.slots * jax.device_count())
    if memory + slots + nbytes(shapes.inbox) > available:
        raise InputError(
            f"method.name: {name} needs {memory / 2**30:.1f} GiB for {devices:,} devices (data.devices) and "
            f"{slots / 2**30:.1f} GiB for those at work (fleet.concurrency), but there are {available / 2**30:.1f} GiB"
        )
    if task.sharding:
        return SerialExecutor(task, data, shapes, Sharding.groups(task.sharding.mesh.size, task.sharding.given))
    if config.runtime.executor == "mesh":
        return mesh_executor(config.runtime, task, data, shapes, work, jax.devices())
    if jax.process_count() > 1:
        raise InputError("runtime.executor: serial runs in one process only")
    return SerialExecutor(task, data, shapes)


def mesh_executor(
    runtime: RuntimeConfig,
    task: Task,
    data: FederatedData,
    shapes: Stores,
    work: Workload,
    accelerators: Sequence[Accelerator],
) -> MeshExecutor:
    """Return the mesh executor on CPUs, and its variant with lanes elsewhere or if `runtime.block_width` asks."""
    width = runtime.block_width
    if accelerators[0].platform == "cpu" and (width or 1) == 1:
        return MeshExecutor(task, data, shapes, work, accelerators, runtime.data_memory_mb)
    return LaneExecutor(task, data, shapes, work, accelerators, runtime.data_memory_mb, width)


def _available_bytes() -> int:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit * jax.device_count() if limit else psutil.virtual_memory().total * jax.process_count()
