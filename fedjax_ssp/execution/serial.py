"""The reference executor: one accelerator, one call a job, nothing deferred."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.execution.device import Device, Job, Report, Shard
from fedjax_ssp.execution.executor import find_arrays, name_arrays
from fedjax_ssp.execution.objective import Batch
from fedjax_ssp.execution.recipe import Recipe
from fedjax_ssp.execution.server import Delivery, Server, Shapes
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.models.network import Variables

_STORES = ("memory", "upload", "kept", "offer")


class SerialExecutor:
    def __init__(self, recipe: Recipe, data: FederatedData, shapes: Shapes) -> None:
        self.accelerators = jax.local_devices()[:1]
        self._recipe, self._shapes = recipe, shapes
        self._x, self._y = jnp.asarray(data.x[data.rows]), jnp.asarray(data.y[data.rows])
        self._offsets, self._sizes = data.offsets.tolist(), data.sizes.tolist()
        held = data.validation
        self._validation = held and Batch(held.x, held.y, np.ones(len(held.x), bool))
        self._zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        self._stores: dict[str, dict[int, PyTree]] = {name: {} for name in _STORES}
        self._reports: list[jax.Array] = []

        constants = jax.tree.map(jnp.asarray, recipe.constants())
        server = Server(recipe, constants)
        self._server, self._inbox = server.init(recipe.start.params, recipe.start.stats), self._zeros.inbox

        def iterate(batch_size: int, shard: Shard, job: Job, state: Any, memory: PyTree, kept: Any) -> Any:
            return Device(recipe, constants, shard, batch_size).iterate(job, server.snapshot(state), memory, kept)

        def offer(batch_size: int, shard: Shard, job: Job, kept: Any) -> PyTree:
            return Device(recipe, constants, shard, batch_size).extra_update(job, kept)

        def receive(inbox: Any, *arguments: Any) -> Any:
            summand, memory = server.receive(*arguments)
            return trees.add(inbox, summand), memory

        self._iterate, self._offer = jax.jit(iterate, static_argnums=0), jax.jit(offer, static_argnums=0)
        self._receive, self._commit, self._judge = jax.jit(receive), jax.jit(server.commit), jax.jit(server.judge)

    def start(self, job: Job, due: int) -> None:
        device, stores = job.device, self._stores
        shard = Shard(self._x, self._y, self._offsets[device], self._sizes[device])
        inputs, kept = (self._recipe.batch_size(shard.size), shard, job), stores["kept"].get(device, self._zeros.kept)
        if job.steps:
            memory = stores["memory"].get(device, self._zeros.memory)
            stores["upload"][device], stores["kept"][device] = self._iterate(*inputs, self._server, memory, kept)
        else:
            stores["offer"][device] = self._offer(*inputs, kept)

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
        return Variables(self._server.params, self._server.stats, self._recipe.start.frozen)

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
