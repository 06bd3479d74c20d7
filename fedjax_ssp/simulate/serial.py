"""The reference executor: one accelerator, one call a job, nothing deferred."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core.device import DeviceProgram, Job, Shard
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.simulate.local_server import LocalServer


class SerialExecutor(LocalServer):
    def __init__(self, task: Task, data: FederatedData, shapes: Stores) -> None:
        super().__init__(task, shapes, data.validation)
        self._x, self._y = jax.tree.map(lambda rows: jnp.asarray(rows[data.rows]), (data.x, data.y))
        self._offsets, self._sizes = data.offsets.tolist(), data.sizes.tolist()

        def compute(program: Any, batch_size: int, constants: Constants, shard: Shard, *arguments: Any) -> Any:
            return program(DeviceProgram(task, constants, shard, batch_size), *arguments)

        self._compute = task.compiled("serial", None, lambda: jax.jit(compute, static_argnums=(0, 1)))

    def start(self, job: Job, due: int) -> None:
        device, stores = job.device, self._stores
        self._at_work.add(device)
        shard = Shard(self._x, self._y, self._offsets[device], self._sizes[device])
        inputs, kept = (self._task.batch_size(shard.size), self._constants, shard, job), self._stored("kept", device)
        state = self._stored("state", device)
        if job.steps:
            known = self._snapshot(self._state), self._stored("memory", device), state, kept
            stores["upload"][device], stores["kept"][device] = self._compute(DeviceProgram.simulate, *inputs, *known)
        else:
            stores["offer"][device] = self._compute(DeviceProgram.offer, *inputs, state, kept)
