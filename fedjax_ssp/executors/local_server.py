"""The server on one accelerator, one call an arrival. It is given finished uploads."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.executors.device import MALFORMED, Job, Report, Snapshot, Upload
from fedjax_ssp.executors.executor import find_arrays, name_arrays
from fedjax_ssp.executors.objective import Batch
from fedjax_ssp.executors.server import Delivery, Server, Shapes
from fedjax_ssp.executors.task import Task
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.models.network import Variables

_STORES = ("memory", "upload", "kept", "offer")


class LocalServer:
    def __init__(self, task: Task, shapes: Shapes, validation: Examples | None) -> None:
        self.accelerators = jax.local_devices()[:1]
        self._task, self._shapes = task, shapes
        self._validation = validation and Batch(validation.x, validation.y, np.ones(len(validation.x), bool))
        self._zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        self._stores: dict[str, dict[int, PyTree]] = {name: {} for name in _STORES}
        self._reports: list[jax.Array] = []

        self._constants = jax.tree.map(jnp.asarray, task.constants())
        server = Server(task, self._constants)
        self._server, self._inbox = server.init(task.start.params, task.start.stats), self._zeros.inbox

        def receive(inbox: Any, *arguments: Any) -> Any:
            summand, memory = server.receive(*arguments)
            return trees.add(inbox, summand), memory

        self._receive, self._commit, self._judge = jax.jit(receive), jax.jit(server.commit), jax.jit(server.judge)
        self._snapshot = jax.jit(server.snapshot)

    def rehearse(self) -> None:
        """Compile now, and not while a real clock runs."""
        zeros = self._zeros
        self._receive(self._inbox, self._server.version, zeros.upload, zeros.memory, Delivery(1.0, 1.0, 0, 1))
        self._snapshot(self._commit(self._server, self._inbox))
        if zeros.offer is not None:
            self._judge(self._server, zeros.offer, self._validation)

    def download(self, device: int) -> tuple[Snapshot, PyTree]:
        """The global model as it stands, and the device's memory."""
        return jax.device_get((self._snapshot(self._server), self._stores["memory"].get(device, self._zeros.memory)))

    def deliver(self, device: int, upload: Upload) -> None:
        """Take an upload from another process, whose word on it is not trusted."""
        if not _fits(upload, self._shapes.upload):
            upload = self._zeros.upload._replace(report=np.array([MALFORMED, 0, 0, 0], np.float32))
        elif not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(upload[:2])):
            upload = upload._replace(report=np.array([0, *upload.report[1:]], np.float32))
        self._stores["upload"][device] = upload

    def deliver_offer(self, device: int, offer: PyTree) -> None:
        """An offer of zeros ties, and so is rejected."""
        self._stores["offer"][device] = offer if _fits(offer, self._shapes.offer) else self._zeros.offer

    def start(self, job: Job, due: int) -> None:
        """The job runs elsewhere."""

    def cancel(self, device: int) -> None:
        self._stores["upload"].pop(device, None)
        self._stores["offer"].pop(device, None)

    def forget(self, device: int) -> None:
        self._stores["kept"].pop(device, None)

    def receive(self, device: int, delivery: Delivery) -> None:
        upload, memories = self._stores["upload"].pop(device), self._stores["memory"]
        memory = memories.get(device, self._zeros.memory)
        self._inbox, memories[device] = self._receive(self._inbox, self._server.version, upload, memory, delivery)
        self._reports.append(upload.report)

    def commit(self) -> None:
        self._server, self._inbox = self._commit(self._server, self._inbox), self._zeros.inbox

    def judge(self, device: int) -> None:
        self._server, report = self._judge(self._server, self._stores["offer"].pop(device), self._validation)
        self._reports.append(report)

    def reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return [Report(*report.tolist()) for report in jax.device_get(reports)]

    def model(self) -> Variables:
        return Variables(self._server.params, self._server.stats, self._task.start.frozen)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = name_arrays("server", self._server) | name_arrays("inbox", self._inbox)
        for name, store in self._stores.items():
            if store:
                arrays |= name_arrays(name, jax.tree.map(lambda *rows: np.stack(rows), *store.values()))
        return arrays, {name: list(store) for name, store in self._stores.items()}

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        self._server = find_arrays("server", self._shapes.server, arrays)
        self._inbox = find_arrays("inbox", self._shapes.inbox, arrays)
        for name in _STORES:
            if devices := document[name]:
                stacked = find_arrays(name, getattr(self._shapes, name), arrays, (len(devices),))
                for row, device in enumerate(devices):
                    self._stores[name][device] = jax.tree.map(lambda leaf, row=row: leaf[row], stacked)


def _fits(tree: PyTree, shapes: PyTree) -> bool:
    structure: Any = jax.tree.structure(tree)
    return structure == jax.tree.structure(shapes) and all(
        isinstance(leaf, np.ndarray) and (leaf.shape, leaf.dtype) == (shape.shape, shape.dtype)
        for leaf, shape in zip(jax.tree.leaves(tree), jax.tree.leaves(shapes), strict=True)
    )
