"""The reference executor: one accelerator, one call a job, nothing deferred."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.executors.device import Device, Job, Shard, Snapshot
from fedjax_ssp.executors.local_server import LocalServer
from fedjax_ssp.executors.server import Shapes
from fedjax_ssp.executors.task import Task
from fedjax_ssp.kernels.trees import PyTree


class SerialExecutor(LocalServer):
    def __init__(self, task: Task, data: FederatedData, shapes: Shapes) -> None:
        super().__init__(task, shapes, data.validation)
        self._x, self._y = jnp.asarray(data.x[data.rows]), jnp.asarray(data.y[data.rows])
        self._offsets, self._sizes = data.offsets.tolist(), data.sizes.tolist()

        def iterate(batch_size: int, shard: Shard, job: Job, latest: Snapshot, memory: PyTree, kept: Any) -> Any:
            return Device(task, self._constants, shard, batch_size).iterate(job, latest, memory, kept)

        def offer(batch_size: int, shard: Shard, job: Job, kept: Any) -> PyTree:
            return Device(task, self._constants, shard, batch_size).extra_update(job, kept)

        self._iterate, self._offer = jax.jit(iterate, static_argnums=0), jax.jit(offer, static_argnums=0)

    def start(self, job: Job, due: int) -> None:
        device, stores = job.device, self._stores
        shard = Shard(self._x, self._y, self._offsets[device], self._sizes[device])
        inputs, kept = (self._task.batch_size(shard.size), shard, job), stores["kept"].get(device, self._zeros.kept)
        if job.steps:
            latest, memory = self._snapshot(self._server), stores["memory"].get(device, self._zeros.memory)
            stores["upload"][device], stores["kept"][device] = self._iterate(*inputs, latest, memory, kept)
        else:
            stores["offer"][device] = self._offer(*inputs, kept)
