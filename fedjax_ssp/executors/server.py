"""What the server computes, as pure functions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.executors.device import Device, Job, Shard, Snapshot, Upload, pack_report
from fedjax_ssp.executors.objective import Batch
from fedjax_ssp.executors.task import Constants, Task
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.aggregation import merge_statistics
from fedjax_ssp.kernels.comparison import replace_if_better
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.methods.method import Receipt
from fedjax_ssp.models.network import Variables


class ServerState(NamedTuple):
    params: PyTree
    stats: PyTree
    method: PyTree
    version: jax.Array


class Inbox(NamedTuple):
    """The sum of what has arrived and is not yet applied."""

    total: PyTree
    stats: PyTree
    mass: jax.Array  # the shares behind `stats`


class Delivery(NamedTuple):
    """What the schedule knows about an arrival."""

    share: Any
    population_share: Any
    staleness: Any
    devices: Any


class Server:
    """Built inside a traced function."""

    def __init__(self, task: Task, constants: Constants) -> None:
        self._task, self._constants, self._method = task, constants, task.method(constants)

    def init(self, params: PyTree, stats: PyTree) -> ServerState:
        return ServerState(params, stats, self._method.init_server(params), jnp.zeros((), jnp.int32))

    def snapshot(self, state: ServerState) -> Snapshot:
        return Snapshot(state.params, state.stats, self._method.broadcast(state.method))

    def receive(self, version: Any, upload: Upload, memory: PyTree, delivery: Delivery) -> tuple[Inbox, PyTree]:
        """Return what to add to the inbox, and the sender's new memory."""
        finite = upload.report[0] > 0
        message, stats = trees.zero_unless(finite, (upload.message, upload.stats))
        share, population_share, staleness, devices = delivery
        receipt = Receipt(share, population_share, staleness, version, devices)
        summand, memory = self._method.receive(message, memory, receipt)
        return Inbox(summand, trees.scale(share, stats), jnp.where(finite, share, 0.0)), memory

    def commit(self, state: ServerState, inbox: Inbox) -> ServerState:
        params, method_state = self._method.apply(state.params, state.method, inbox.total)
        new = ServerState(
            params, merge_statistics(state.stats, inbox.stats, inbox.mass), method_state, state.version + 1
        )
        return jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype), new, state)

    def judge(self, state: ServerState, extra: PyTree, validation: Batch) -> tuple[ServerState, jax.Array]:
        def loss(params: PyTree, batch: Batch) -> jax.Array:
            return self._task.objective.evaluation_loss(Variables(params, state.stats, self._constants.frozen), batch)

        params, comparison = replace_if_better(loss, state.params, extra, validation)
        return state._replace(params=params), pack_report(True, comparison)


class Shapes(NamedTuple):
    """The shape and type of all that a run stores."""

    server: ServerState
    inbox: Inbox
    snapshot: Snapshot
    memory: PyTree
    upload: Upload
    kept: Any
    offer: PyTree


def find_shapes(task: Task, x: Any, y: Any) -> Shapes:
    """Trace one whole iteration on the examples `x` and `y`, without computing it."""

    def trace(constants: Constants, start: Variables, x: jax.Array, y: jax.Array) -> Shapes:
        server, one, share = Server(task, constants), jnp.ones((), jnp.int32), jnp.ones(())
        state = server.init(start.params, start.stats)
        snapshot, memory = server.snapshot(state), task.method(constants).init_memory(start.params)
        device = Device(task, constants, Shard(x, y, 0, one), task.config.local.batch_size)
        upload, kept = device.work(Job(one, one, one, one, one, share), snapshot, memory, None)
        inbox, _ = server.receive(state.version, upload, memory, Delivery(*[share] * 4))
        offer = trees.zeros(start.params) if task.takes_extra_steps and task.pace.judge == "server" else None
        return Shapes(state, inbox, snapshot, memory, upload, kept, offer)

    shapes = jax.eval_shape(trace, task.constants(), task.start, x[:1], y[:1])
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)
