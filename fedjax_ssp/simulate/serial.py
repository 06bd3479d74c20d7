"""The reference executor: one call a job, nothing deferred. It also runs devices of several accelerators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedjax_ssp.core.device import DeviceProgram, Job, Shard
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.sharding import Sharding
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.simulate.local_server import LocalServer


class Group(NamedTuple):
    """The accelerators that some devices share, with what lies there."""

    task: Task
    compute: Any
    constants: Constants
    examples: Any


class SerialExecutor(LocalServer):
    def __init__(self, task: Task, data: FederatedData, shapes: Stores, shardings: Sequence[Sharding] = ()) -> None:
        """Devices are dealt out to the `shardings`, of which the first is the task's and holds the server."""
        super().__init__(task, shapes, data.validation)
        self._offsets, self._sizes = data.offsets.tolist(), data.sizes.tolist()
        examples = data.x[data.rows], data.y[data.rows]
        others = [replace(task, sharding=one) for one in shardings[1 : len(self._sizes)]]
        self.groups = [_group(task, self._constants, examples)]
        self.groups += [_group(one, one.put(task.constants()), examples) for one in others]
        if shardings:
            self.accelerators = [one for own in shardings[: len(self.groups)] for one in own.mesh.devices.flat]

    def start(self, job: Job, due: int) -> None:
        self._at_work.add(job.device)
        result = self._group_of(job.device).compute(*self.arguments_of(job))
        if job.steps:
            self._stores["upload"][job.device], self._stores["kept"][job.device] = result
        else:
            self._stores["offer"][job.device] = result

    def arguments_of(self, job: Job) -> tuple[Any, ...]:
        device, group = job.device, self._group_of(job.device)
        shard = Shard(group.examples[0], group.examples[1], self._offsets[device], self._sizes[device])
        inputs = self._task.batch_size(shard.size), group.constants, shard, job
        own = self._stored("state", device), self._stored("kept", device)
        if not job.steps:
            return DeviceProgram.offer, *inputs, *own
        return DeviceProgram.simulate, *inputs, self._snapshot(self._state), self._stored("memory", device), *own

    def receive(self, device: int, receipt: Receipt) -> None:
        super().receive(device, receipt)
        if len(self.groups) > 1:  # or the server's accelerators would come to hold every device's state
            self._stores["state"][device] = self._group_of(device).task.put(self._stores["state"][device])

    def _group_of(self, device: int) -> Group:
        return self.groups[device % len(self.groups)]


def _group(task: Task, constants: Constants, examples: Any) -> Group:
    def compute(program: Any, batch_size: int, constants: Constants, shard: Shard, *arguments: Any) -> Any:
        return program(DeviceProgram(task, constants, shard, batch_size), *arguments)

    key = task.sharding and task.sharding.mesh
    return Group(task, task.compiled("serial", key, lambda: task.jit(compute, (0, 1))), constants, task.put(examples))
