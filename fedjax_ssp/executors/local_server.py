"""The server on one accelerator, one call an arrival. A subclass says where the jobs run."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.executors.executor import find_arrays, name_arrays
from fedjax_ssp.executors.messages import Report
from fedjax_ssp.executors.objective import Batch
from fedjax_ssp.executors.server import Inbox, Server
from fedjax_ssp.executors.shapes import Stores
from fedjax_ssp.executors.task import Task
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.methods.method import Receipt
from fedjax_ssp.models.network import Variables

_BY_DEVICE = ("memory", "channels", "upload", "kept", "offer")


class LocalServer:
    def __init__(self, task: Task, shapes: Stores, validation: Examples | None) -> None:
        self.accelerators = jax.local_devices()[:1]
        self._task, self._shapes = task, shapes
        self._validation = validation and Batch(validation.x, validation.y, np.ones(len(validation.x), bool))
        self._constants = jax.tree.map(jnp.asarray, task.constants())
        self._server = server = Server(task, self._constants)
        self._state, self._inbox = jax.jit(server.init)(task.start.params, task.start.stats)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        self._blank = zeros._replace(channels=jax.jit(server.messages.first_states)())
        self._stores: dict[str, dict[int, PyTree]] = {name: {} for name in _BY_DEVICE}
        self._reports: list[jax.Array] = []

        def receive(inbox: Inbox, sender: Any, *arguments: Any) -> Any:
            arrival, memory, channels = server.receive(*arguments)
            return server.add(inbox, arrival, sender), memory, channels

        self._receive, self._commit = jax.jit(receive), jax.jit(server.commit)
        # As an argument, the frozen weights are not copied into the program.
        judge = jax.jit(lambda constants, *arguments: Server(task, constants).judge(*arguments))
        self._judge = functools.partial(judge, self._constants)
        self._snapshot = jax.jit(server.snapshot)

    def _stored(self, name: str, device: int) -> PyTree:
        return self._stores[name].get(device, getattr(self._blank, name))

    def cancel(self, device: int) -> None:
        self._stores["upload"].pop(device, None)
        self._stores["offer"].pop(device, None)

    def forget(self, device: int) -> None:
        self._stores["kept"].pop(device, None)

    def receive(self, device: int, receipt: Receipt) -> None:
        stores, receipt = self._stores, receipt._replace(version=self._state.version)
        upload, before = (
            stores["upload"].pop(device),
            (self._stored("memory", device), self._stored("channels", device)),
        )
        self._inbox, stores["memory"][device], stores["channels"][device] = self._receive(
            self._inbox, device, upload, *before, receipt
        )
        self._reports.append(upload.report)

    def commit(self) -> None:
        self._state, self._inbox = self._commit(self._state, self._inbox)

    def judge(self, device: int) -> None:
        self._state, report = self._judge(self._state, self._stores["offer"].pop(device), self._validation)
        self._reports.append(report)

    def reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return [Report(*report.tolist()) for report in jax.device_get(reports)]

    def model(self) -> Variables:
        return Variables(self._state.params, self._state.stats, self._constants.frozen)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = name_arrays("server", self._state) | name_arrays("inbox", self._inbox)
        for name, store in self._stores.items():
            if store:
                arrays |= name_arrays(name, jax.tree.map(lambda *rows: np.stack(rows), *store.values()))
        return arrays, {name: list(store) for name, store in self._stores.items()}

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        self._state = find_arrays("server", self._shapes.server, arrays)
        self._inbox = find_arrays("inbox", self._shapes.inbox, arrays)
        for name, devices in document.items():
            if devices:
                stacked = find_arrays(name, getattr(self._shapes, name), arrays, (len(devices),))
                for row, device in enumerate(devices):
                    self._stores[name][device] = jax.tree.map(lambda leaf, row=row: leaf[row], stacked)
