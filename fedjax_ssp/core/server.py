"""What the server computes, as pure functions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import merge_statistics
from fedjax_ssp.core.messages import ChannelStates, Messages, Snapshot, Upload, zeros_of
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.models.network import Variables
from fedjax_ssp.models.objective import Batch
from fedjax_ssp.transforms import clipping


class ServerState(NamedTuple):
    params: PyTree
    stats: PyTree
    method: PyTree
    version: jax.Array
    sizes: Any = None  # of each device's last update, for clipping
    average: PyTree = None  # of the parameters and the running statistics

    def model(self) -> tuple[PyTree, PyTree]:
        """The one that is evaluated and saved."""
        latest = self.params, self.stats
        if self.average is None:
            return latest
        return jax.tree.map(
            lambda mean, now: mean.astype(now.dtype) if trees.is_float(now) else now, self.average, latest
        )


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
        config, devices = self._task.config.method, self._task.config.data.devices or 1
        sizes = clipping.no_sizes(devices) if config.clip else None
        average = jax.tree.map(trees.widen, (params, stats)) if config.average else None
        state = ServerState(params, stats, method.init_server(params), jnp.zeros((), jnp.int32), sizes, average)
        receipt = Receipt(one, one, one, state.version, one)
        update, _ = jax.eval_shape(method.receive, self.messages.zeros(), method.init_memory(params), receipt)
        total = method.aggregator.init(zeros_of(update), devices)
        return state, Inbox(total, trees.zeros(stats), jnp.zeros(()))

    def snapshot(self, state: ServerState) -> Snapshot:
        return Snapshot(state.params, state.stats, self._method.broadcast(state.method))

    def open(self, upload: Upload) -> PyTree:
        """The message in it, or zeros if it is refused."""
        return trees.zero_unless(
            upload.report[0] > 0, self.messages.decode_upload(upload.message, upload.channels.copy)
        )

    def size(self, params: PyTree, upload: Upload, message: PyTree, receipt: Receipt) -> jax.Array:
        """The length of the change that it asks for, without its weight."""
        update, sends = self.messages.update_in(message), self._method.sends
        size = clipping.size_of(trees.subtract(update, params) if sends == "model" else update)
        return jnp.where(upload.report[0] > 0, size / receipt.share if sends == "weighted change" else size, 0)

    def clip(self, sizes: jax.Array, size: jax.Array, sender: Any, at_work: jax.Array) -> tuple[jax.Array, jax.Array]:
        return clipping.clip(sizes, size, sender, at_work, self._task.clip(self._constants))

    def scaled(self, message: PyTree, factor: Any, params: PyTree) -> PyTree:
        update = trees.scale(factor, self.messages.update_in(message))
        if self._method.sends == "model":
            update = trees.add(update, params, 1 - factor)
        return self.messages.with_update(message, update)

    def receive(
        self, upload: Upload, message: PyTree, memory: PyTree, channels: ChannelStates, receipt: Receipt
    ) -> tuple[Inbox, PyTree, ChannelStates]:
        """Return what to `add`, and the sender's new memory and channels. A refused update changes only its copy."""
        finite = upload.report[0] > 0
        stats, known = trees.zero_unless(finite, (upload.stats, memory))
        update, new_memory = self._method.receive(message, known, receipt)
        # Where a device is protected, the noise must not show whether its update was refused.
        mass = jnp.where(finite | (self._task.config.privacy.level == "device"), receipt.share, 0.0)
        arrival = Inbox(update, trees.scale(receipt.share, stats), mass)
        before = memory, channels._replace(copy=upload.channels.copy)
        memory, channels = _typed_like(trees.where(finite, (new_memory, upload.channels), before), before)
        return arrival, memory, channels

    def add(self, inbox: Inbox, arrival: Inbox, sender: jax.Array) -> Inbox:
        total = self._method.aggregator.add(inbox.total, arrival.total, sender, arrival.mass)
        return Inbox(_typed_like(total, inbox.total), *trees.add(inbox[1:], arrival[1:]))

    def commit(self, state: ServerState, inbox: Inbox, weight: Any) -> tuple[ServerState, Inbox]:
        """`weight` is how far the average moves."""
        total, next_total = self._method.aggregator.finish(inbox.total)
        params, method_state = self._method.apply(state.params, state.method, total)
        stats = merge_statistics(state.stats, inbox.stats, inbox.mass)
        new = state._replace(params=params, stats=stats, method=method_state, version=state.version + 1)
        new, inbox = _typed_like((new, Inbox(next_total, *zeros_of(inbox[1:]))), (state, inbox))
        return _averaged(new, weight), inbox

    def judge(self, state: ServerState, offer: PyTree, validation: Batch, weight: Any) -> tuple[ServerState, jax.Array]:
        def loss(params: PyTree, batch: Batch) -> jax.Array:
            return self._task.objective.evaluation_loss(Variables(params, state.stats, self._constants.frozen), batch)

        extra = self.messages.decode_offer(offer)
        verdict = self._task.extra_work(self._constants).on_offer(loss, validation, state.params, extra, None)
        report = jnp.array([True, *verdict.comparison, 1], jnp.float32)
        return _averaged(state._replace(params=verdict.model), weight), report


def _averaged(state: ServerState, weight: Any) -> ServerState:
    if state.average is None:
        return state
    gap = trees.subtract((state.params, state.stats), state.average)
    return state._replace(average=trees.add(state.average, gap, weight))


def _typed_like(tree: PyTree, old: PyTree) -> PyTree:
    trees.require_shapes("method: each array that it keeps from one step to the next", tree, old)
    return jax.tree.map(lambda leaf, was: jnp.asarray(leaf, jnp.result_type(was)), tree, old)
