"""What the server computes, as pure functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.executors.messages import ChannelStates, Messages, Snapshot, Upload, zeros_of
from fedjax_ssp.executors.objective import Batch
from fedjax_ssp.executors.task import Constants, Task
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.aggregation import merge_statistics
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.methods.method import Receipt
from fedjax_ssp.models.network import Variables


class ServerState(NamedTuple):
    params: PyTree
    stats: PyTree
    method: PyTree
    version: jax.Array


class Inbox(NamedTuple):
    """What has arrived and is not yet applied, or what one arrival adds to that."""

    total: PyTree  # the aggregator's state, or one update
    stats: PyTree
    mass: jax.Array  # the shares behind `stats`


class Server:
    """Built inside a traced function."""

    def __init__(self, task: Task, constants: Constants) -> None:
        self._task, self._constants, self._method = task, constants, task.method(constants)
        self.messages = Messages(task, self._method)

    def init(self, params: PyTree, stats: PyTree) -> tuple[ServerState, Inbox]:
        method, one = self._method, jnp.ones(())
        state = ServerState(params, stats, method.init_server(params), jnp.zeros((), jnp.int32))
        receipt = Receipt(one, one, one, state.version, one)
        update, _ = jax.eval_shape(method.receive, self.messages.zeros(), method.init_memory(params), receipt)
        total = method.aggregator.init(zeros_of(update), self._task.config.data.devices or 1)
        return state, Inbox(total, trees.zeros(stats), jnp.zeros(()))

    def snapshot(self, state: ServerState) -> Snapshot:
        return Snapshot(state.params, state.stats, self._method.broadcast(state.method))

    def receive(
        self, upload: Upload, memory: PyTree, channels: ChannelStates, receipt: Receipt
    ) -> tuple[Inbox, PyTree, ChannelStates]:
        """Return what to `add`, and the sender's new memory and channels. A refused update changes neither."""
        finite = upload.report[0] > 0
        message, stats, known = trees.zero_unless(
            finite, (self.messages.decode_upload(upload.message), upload.stats, memory)
        )
        update, new_memory = self._method.receive(message, known, receipt)
        arrival = Inbox(update, trees.scale(receipt.share, stats), jnp.where(finite, receipt.share, 0.0))
        memory, channels = _typed_like(
            trees.where(finite, (new_memory, upload.channels), (memory, channels)), (memory, channels)
        )
        return arrival, memory, channels

    def add(self, inbox: Inbox, arrival: Inbox, sender: jax.Array) -> Inbox:
        total = self._method.aggregator.add(inbox.total, arrival.total, sender, arrival.mass)
        return Inbox(_typed_like(total, inbox.total), *trees.add(inbox[1:], arrival[1:]))

    def commit(self, state: ServerState, inbox: Inbox) -> tuple[ServerState, Inbox]:
        total, next_total = self._method.aggregator.finish(inbox.total)
        params, method_state = self._method.apply(state.params, state.method, total)
        stats = merge_statistics(state.stats, inbox.stats, inbox.mass)
        new = ServerState(params, stats, method_state, state.version + 1), Inbox(next_total, *zeros_of(inbox[1:]))
        return _typed_like(new, (state, inbox))

    def judge(self, state: ServerState, offer: PyTree, validation: Batch) -> tuple[ServerState, jax.Array]:
        def loss(params: PyTree, batch: Batch) -> jax.Array:
            return self._task.objective.evaluation_loss(Variables(params, state.stats, self._constants.frozen), batch)

        verdict = self._task.extra_work(self._constants).on_offer(loss, validation, state.params, offer, None)
        return state._replace(params=verdict.model), jnp.array([True, *verdict.comparison], jnp.float32)


def _typed_like(tree: PyTree, old: PyTree) -> PyTree:
    trees.require_shapes("method: each array that it keeps from one step to the next", tree, old)
    return jax.tree.map(lambda leaf, was: jnp.asarray(leaf, jnp.result_type(was)), tree, old)
