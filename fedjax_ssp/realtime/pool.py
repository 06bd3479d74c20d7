"""The devices' actors: placing them, checking their files, and replacing one that has failed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.summaries import Summary
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.executors.server import Shapes
from fedjax_ssp.executors.task import Task
from fedjax_ssp.fleet.tables import Site
from fedjax_ssp.realtime.worker import Worker
from fedjax_ssp.reuse import Reuse
from fedjax_ssp.transports import ray_cluster

_PROCESS_BYTES = 400e6
_START_SECONDS = 600


def brief(error: BaseException) -> str:
    return str(getattr(error, "cause", None) or error).strip().partition("\n")[0][:200]


class WorkerPool:
    """With no `sites`, the devices are imitated on this machine from the coordinator's data."""

    def __init__(
        self, config: Config, names: Sequence[str | int], sites: Sequence[Site] | None, own_loss: bool
    ) -> None:
        self.names, self.sites = names, sites
        self.imitates = not sites or all(site.imitated for site in sites)
        self.actors: dict[int, Any] = {}
        self.summaries: list[Summary] = []
        self.step_time: list[int] = []
        self._config, self._own_loss = config, own_loss
        if not config.runtime.address and len(names) * _PROCESS_BYTES > psutil.virtual_memory().total:
            raise InputError(f"data.devices: this machine lacks the memory for {len(names):,} processes of 400 MB")

    def __enter__(self) -> Self:
        nodes = {site.node for site in self.sites or () if self._config.runtime.address}
        if missing := ", ".join(sorted(node for node in nodes if not ray_cluster.find_node(node))):
            present = ", ".join(ray_cluster.node_names())
            raise InputError(f"{self._config.fleet.table}: the cluster has no node {missing}, only {present}")
        for device in range(len(self.names)):
            self.spawn(device)
        return self

    def __exit__(self, *_: Any) -> None:
        for device in list(self.actors):
            self.dismiss(device)

    def describe(self, device: int) -> str:
        node = self.sites[device].node if self.sites and self._config.runtime.address else None
        return f"Device {self.names[device]!r}" + (f" on node {node}" if node else "")

    def spawn(self, device: int) -> bool:
        """Return whether the device's node is there."""
        options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 6}
        if self._config.runtime.address and self.sites:
            if (node := ray_cluster.find_node(self.sites[device].node)) is None:
                return False
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
        self.actors[device] = ray.remote(Worker).options(**options).remote()
        return True

    def dismiss(self, device: int) -> None:
        if actor := self.actors.pop(device, None):
            ray.kill(actor)

    def open(self, device: int) -> Any:
        assert self.sites
        return self.actors[device].open.remote(self._config, self.sites[device].data, device, self._own_loss)

    def survey(self) -> dict[str, Summary]:
        """Have each device read its file. Return the summaries by a name fit for messages."""
        assert self.sites
        answers = self._gather({device: self.open(device) for device in self.actors})
        if problems := [f"{self.describe(at)}: {one}" for at, one in enumerate(answers) if isinstance(one, InputError)]:
            raise InputError("\n".join(problems))
        self.summaries = answers
        return {f"{self.describe(at)}, {self.sites[at].data}": summary for at, summary in enumerate(answers)}

    def train_with(self, task: Task, shapes: Shapes, data: FederatedData) -> None:
        """Send the model and the method, and wait until every device has compiled them."""
        task = replace(task, start=jax.device_get(task.start), compiled=Reuse())
        self._task, self._data = (task, shapes), data
        self.step_time = self._gather({device: self.prepare(device) for device in self.actors})

    def prepare(self, device: int) -> Any:
        examples = (
            None if self.sites else Examples(self._data.x, self._data.y).take(self._data.rows_of(np.array([device])))
        )
        return self.actors[device].prepare.remote(*self._task, examples)

    def round_trip(self, device: int) -> int:
        """The nanoseconds of a call that carries nothing."""

        def once() -> int:
            started = time.monotonic_ns()
            self._gather({device: self.actors[device].ping.remote()})
            return time.monotonic_ns() - started

        return min(once() for _ in range(3))

    def _gather(self, calls: Mapping[int, Any]) -> list[Any]:
        answers = []
        for device, call in calls.items():
            try:
                answers.append(ray.get(call, timeout=_START_SECONDS))
            except RayError as error:
                raise RunError(f"{self.describe(device)} could not start: {brief(error)}") from error
        return answers
