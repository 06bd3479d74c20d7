"""The reference executor, which computes each job when it starts. It also runs devices of several accelerators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedjax_ssp.core.device import DeviceProgram, Job, Shard
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.read_ahead import Draw
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.sharding import Sharding
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.simulate.feed import reading_ahead
from fedjax_ssp.simulate.local_server import LocalServer


class AcceleratorGroup(NamedTuple):
    """The accelerators on which some devices run, with the program and the arrays that are placed there."""

    task: Task
    compute: Any
    constants: Constants
    examples: Any


class SerialExecutor(LocalServer):
    def __init__(self, task: Task, data: FederatedData, shapes: Stores, shardings: Sequence[Sharding] = ()) -> None:
        """Deal the devices out to the `shardings`. The first is the task's own, and also holds the server."""
        super().__init__(task, shapes, data.validation)
        self._offsets = data.offsets.tolist()
        self._sizes = data.sizes.tolist()
        self._reader = reading_ahead(task, data, None)
        examples = data.x[data.rows], data.y[data.rows]
        others = [replace(task, sharding=sharding) for sharding in shardings[1 : len(self._sizes)]]
        self.groups = [_group(task, self._constants, examples)]
        self.groups += [_group(other, other.put(task.constants()), examples) for other in others]
        if shardings:
            self.accelerators = [
                accelerator for sharding in shardings[: len(self.groups)] for accelerator in sharding.mesh.devices.flat
            ]

    def start(self, job: Job, due: int) -> None:
        self._at_work.add(job.device)
        result = self._group_of(job.device).compute(*self.arguments_of(job))
        if job.steps:
            self._stores["upload"][job.device], self._stores["kept"][job.device] = result
        else:
            self._stores["offer"][job.device] = result

    def arguments_of(self, job: Job) -> tuple[Any, ...]:
        """Return the arguments of `AcceleratorGroup.compute` for a job: a method of `DeviceProgram`, and its inputs."""
        device = job.device
        group = self._group_of(device)
        read_ahead = self._reader and self._reader.shard(Draw.whole(job))
        shard = read_ahead or Shard(group.examples[0], group.examples[1], self._offsets[device], self._sizes[device])
        inputs = self._task.batch_size(shard.size), group.constants, shard, job
        state_and_kept = self._stored("state", device), self._stored("kept", device)
        if not job.steps:
            return DeviceProgram.offer, *inputs, *state_and_kept
        return (
            DeviceProgram.simulate,
            *inputs,
            self._snapshot(self._state),
            self._stored("memory", device),
            *state_and_kept,
        )

    def receive(self, device: int, receipt: Receipt) -> None:
        super().receive(device, receipt)
        if len(self.groups) > 1:  # or the server's accelerators would come to hold every device's state
            self._stores["state"][device] = self._group_of(device).task.put(self._stores["state"][device])

    def _group_of(self, device: int) -> AcceleratorGroup:
        return self.groups[device % len(self.groups)]


def _group(task: Task, constants: Constants, examples: Any) -> AcceleratorGroup:
    def compute(program: Any, batch_size: int, constants: Constants, shard: Shard, *arguments: Any) -> Any:
        return program(DeviceProgram(task, constants, shard, batch_size), *arguments)

    key = task.sharding and task.sharding.mesh
    return AcceleratorGroup(
        task, task.compiled("serial", key, lambda: task.jit(compute, (0, 1))), constants, task.put(examples)
    )
