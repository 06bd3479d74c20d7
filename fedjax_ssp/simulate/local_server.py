"""A server that runs one compiled call for each arrival. The serial executor and real runs are built on it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.job_program import first_state
from fedjax_ssp.core.messages import Report, Upload
from fedjax_ssp.core.method import Arriving, Receipt
from fedjax_ssp.core.server import Inbox, ServerProgram, ServerState, evaluated_model
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.simulate.executor import ChangeTimer, find_arrays, name_arrays, padded, validation_batch

_BY_DEVICE = ("memory", "state", "upload", "kept", "offer")


class LocalServer:
    """The server's half of an `Executor`. A subclass adds `start`, which decides where the jobs run.

    `_stores` holds the fields of `Stores` that belong to devices, as dictionaries by device. A device with no entry has
    the value in `_blank`.
    """

    def __init__(self, task: Task, shapes: Stores, validation: Examples | None) -> None:
        self.accelerators = jax.local_devices()[:1]
        self._task = task
        self._shapes = shapes
        self._validation = validation_batch(task, validation) if validation and shapes.offer is not None else None
        self._constants = task.put(task.constants())
        self._server = server = ServerProgram(task, self._constants)
        self._state, self._inbox = task.jit(server.init)(task.start.params, task.start.stats)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        first = task.jit(functools.partial(first_state, task))(self._constants, task.start._replace(frozen={}))
        self._blank = zeros._replace(state=first)
        self._stores: dict[str, dict[int, PyTree]] = {name: {} for name in _BY_DEVICE}
        self._reports: list[jax.Array] = []
        self._changes = ChangeTimer()
        self._at_work: set[int] = set()

        def receive(
            state: ServerState, inbox: Inbox, arriving: Arriving, upload: Upload, known: Any, receipt: Receipt
        ) -> Any:
            memory, device_state = known
            weighing = server.weighing_states(state)
            message = server.open(upload)
            message, factor, weighing = server.weigh(weighing, state.params, upload, message, receipt, arriving)
            arrival, *after = server.receive(upload, message, memory, device_state, receipt)
            return weighing, server.add(inbox, arrival, arriving.sender), after, jnp.append(upload.report, factor)

        self._receive = task.jit(receive)
        self._commit = task.jit(server.commit)
        # The constants are an argument, so that the frozen weights are not copied into the program.
        judge = task.jit(lambda constants, *arguments: ServerProgram(task, constants).judge(*arguments))
        self._judge = functools.partial(judge, self._constants)
        self._snapshot = task.jit(server.snapshot)

    def _stored(self, name: str, device: int) -> PyTree:
        return self._stores[name].get(device, getattr(self._blank, name))

    def _arriving(self, device: int) -> Arriving:
        return Arriving(device, padded(self._at_work, self._task.devices) if self._task.weighs_arrivals else None)

    def cancel(self, device: int) -> None:
        self._stores["upload"].pop(device, None)
        self._stores["offer"].pop(device, None)

    def forget(self, device: int) -> None:
        self._stores["kept"].pop(device, None)
        self._at_work.discard(device)

    def receive(self, device: int, receipt: Receipt) -> None:
        stores = self._stores
        receipt = receipt._replace(version=self._state.version)
        upload = stores["upload"].pop(device)
        known = self._stored("memory", device), self._stored("state", device)
        weighing, self._inbox, (stores["memory"][device], stores["state"][device]), report = self._receive(
            self._state, self._inbox, self._arriving(device), upload, known, receipt
        )
        self._state = self._state._replace(transforms=self._state.transforms | weighing)
        self._reports.append(report)

    def commit(self, time: int) -> None:
        self._state, self._inbox = self._commit(self._state, self._inbox, self._changes.at(time))

    def judge(self, device: int, time: int) -> None:
        offer = self._stores["offer"].pop(device)
        change = self._changes.at(time)
        self._state, report = self._judge(self._state, offer, self._validation, change)
        self._reports.append(report)

    def reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return [Report(*report.tolist()) for report in jax.device_get(reports)]

    def model(self) -> Variables:
        return evaluated_model(self._task, self._state, self._constants.frozen)

    def server_state(self) -> ServerState:
        return self._state

    def personal_weights(self) -> PyTree:
        rows = [self._stored("state", device).personal for device in range(self._task.devices)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)

    def aggregator_state(self) -> PyTree:
        return self._inbox.total

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = name_arrays("server", self._state) | name_arrays("inbox", self._inbox)
        for name, store in self._stores.items():
            if store:
                arrays |= self._to_save(name, list(store.values()))
        rest = {"at_work": sorted(self._at_work), "last_change": self._changes.last}
        return arrays, {name: list(store) for name, store in self._stores.items()} | rest

    def _to_save(self, name: str, rows: list[PyTree]) -> dict[str, Any]:
        return name_arrays(name, jax.tree.map(lambda *leaves: np.stack(leaves), *rows))

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        def grown(name: str) -> PyTree:
            """Return a saved store, padded with zeros for any sites that have joined since."""
            shapes = getattr(self._shapes, name)
            return jax.tree.map(_padded_like, find_arrays(name, shapes, arrays), shapes)

        self._state = grown("server")
        self._inbox = grown("inbox")
        self._at_work = set(document["at_work"])
        self._changes.last = document["last_change"]
        for name in _BY_DEVICE:
            if devices := document[name]:
                stacked = find_arrays(name, getattr(self._shapes, name), arrays, (len(devices),))
                for row, device in enumerate(devices):
                    self._stores[name][device] = jax.tree.map(lambda leaf, row=row: leaf[row], stacked)


def _padded_like(saved: np.ndarray, like: Any) -> np.ndarray:
    missing = [(0, wanted - length) for length, wanted in zip(saved.shape, like.shape, strict=True)]
    return np.pad(saved, missing) if saved.shape != like.shape else saved
