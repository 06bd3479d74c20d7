"""The server on one accelerator, one call an arrival. A subclass says where the jobs run."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.messages import Report, Upload
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import Inbox, Server, ServerState
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.models.network import Variables
from fedjax_ssp.models.objective import Batch
from fedjax_ssp.simulate.executor import find_arrays, name_arrays, padded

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
        self._averaging, self._at_work = task.averaging(), set[int]()

        def receive(
            state: ServerState, inbox: Inbox, sender: Any, at_work: Any, upload: Upload, known: Any, receipt: Receipt
        ) -> Any:
            message, factor, sizes = server.open(upload), jnp.ones(()), state.sizes
            if sizes is not None:
                factor, sizes = server.clip(sizes, server.size(state.params, upload, message, receipt), sender, at_work)
                message = server.scaled(message, factor, state.params)
            arrival, *after = server.receive(upload, message, known[0], known[1], receipt)
            return sizes, server.add(inbox, arrival, sender), after, jnp.append(upload.report, factor)

        self._receive, self._commit = jax.jit(receive), jax.jit(server.commit)
        # As an argument, the frozen weights are not copied into the program.
        judge = jax.jit(lambda constants, *arguments: Server(task, constants).judge(*arguments))
        self._judge = functools.partial(judge, self._constants)
        self._snapshot = jax.jit(server.snapshot)

    def _stored(self, name: str, device: int) -> PyTree:
        return self._stores[name].get(device, getattr(self._blank, name))

    def _devices_at_work(self) -> np.ndarray | None:
        config = self._task.config
        return padded(self._at_work, config.data.devices or 1) if config.method.clip else None

    def cancel(self, device: int) -> None:
        self._stores["upload"].pop(device, None)
        self._stores["offer"].pop(device, None)

    def forget(self, device: int) -> None:
        self._stores["kept"].pop(device, None)
        self._at_work.discard(device)

    def receive(self, device: int, receipt: Receipt) -> None:
        stores, receipt = self._stores, receipt._replace(version=self._state.version)
        upload, known = stores["upload"].pop(device), (self._stored("memory", device), self._stored("channels", device))
        sizes, self._inbox, (stores["memory"][device], stores["channels"][device]), report = self._receive(
            self._state, self._inbox, device, self._devices_at_work(), upload, known, receipt
        )
        self._state = self._state._replace(sizes=sizes)
        self._reports.append(report)

    def commit(self, time: int) -> None:
        self._state, self._inbox = self._commit(self._state, self._inbox, self._averaging.weight(time))

    def judge(self, device: int, time: int) -> None:
        offer, weight = self._stores["offer"].pop(device), self._averaging.weight(time)
        self._state, report = self._judge(self._state, offer, self._validation, weight)
        self._reports.append(report)

    def reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return [Report(*report.tolist()) for report in jax.device_get(reports)]

    def model(self) -> Variables:
        params, stats = self._state.model()
        return Variables(params, stats, self._constants.frozen)

    def aggregator_state(self) -> PyTree:
        return self._inbox.total

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = name_arrays("server", self._state) | name_arrays("inbox", self._inbox)
        for name, store in self._stores.items():
            if store:
                arrays |= name_arrays(name, jax.tree.map(lambda *rows: np.stack(rows), *store.values()))
        rest = {"at_work": sorted(self._at_work), "last_change": self._averaging.last_change}
        return arrays, {name: list(store) for name, store in self._stores.items()} | rest

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        def grown(name: str) -> PyTree:
            """Sites may have been added since, and some arrays have a row for each."""
            shapes = getattr(self._shapes, name)
            return jax.tree.map(_padded_like, find_arrays(name, shapes, arrays), shapes)

        self._state, self._inbox = grown("server"), grown("inbox")
        self._at_work, self._averaging.last_change = set(document.get("at_work", ())), document.get("last_change", 0)
        for name in _BY_DEVICE:
            if devices := document.get(name):
                stacked = find_arrays(name, getattr(self._shapes, name), arrays, (len(devices),))
                for row, device in enumerate(devices):
                    self._stores[name][device] = jax.tree.map(lambda leaf, row=row: leaf[row], stacked)


def _padded_like(saved: np.ndarray, like: Any) -> np.ndarray:
    missing = [(0, wanted - length) for length, wanted in zip(saved.shape, like.shape, strict=True)]
    return np.pad(saved, missing) if saved.shape != like.shape else saved
