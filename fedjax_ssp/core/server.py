"""The server's program: what it computes, as pure functions of its state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import merge_statistics
from fedjax_ssp.core.fetching import fetched
from fedjax_ssp.core.messages import Messages, Report, Snapshot, Upload, typed_like, zeros_of
from fedjax_ssp.core.method import Arriving, Change, Receipt
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, DeviceState, Variables


class ServerState(NamedTuple):
    params: PyTree
    stats: PyTree
    method: PyTree
    version: jax.Array
    transforms: dict[str, PyTree]  # by name


class Inbox(NamedTuple):
    """What has arrived and is not yet applied, or what one arrival adds to that."""

    total: PyTree  # the aggregator's state, or one update
    stats: PyTree
    mass: jax.Array  # the shares behind `stats`


class ServerProgram:
    """Built inside a traced function. An update goes through `open`, `weigh`, `receive`, `add` and `commit`."""

    def __init__(self, task: Task, constants: Constants) -> None:
        self._task = task
        self._constants = constants
        self._method = task.make_method(constants)
        self.messages = Messages(task, self._method)

    def init(self, params: PyTree, stats: PyTree) -> tuple[ServerState, Inbox]:
        method, devices, one = self._method, self._task.devices, jnp.ones(())
        states = {each.name: each.init_server((params, stats), devices) for each in method.transforms}
        state = ServerState(params, stats, method.init_server(params), jnp.zeros((), jnp.int32), states)
        receipt = Receipt(one, one, one, state.version, one)
        update, _ = jax.eval_shape(method.receive, self.messages.zeros(), method.init_memory(params), receipt)
        return state, Inbox(method.aggregator.init(zeros_of(update), devices), trees.zeros(stats), jnp.zeros(()))

    def snapshot(self, state: ServerState) -> Snapshot:
        return Snapshot(state.params, state.stats, self._method.broadcast(state.method))

    def open(self, upload: Upload) -> PyTree:
        """The message in it, or zeros if it is refused."""
        return trees.zero_unless(upload.report[0] > 0, self.messages.decode_upload(upload.message, upload.state.copy))

    def weighing_states(self, state: ServerState) -> dict[str, PyTree]:
        """Those that an arrival changes."""
        return {one.name: state.transforms[one.name] for one in self._method.transforms if one.weigh}

    def weigh(
        self,
        states: dict[str, PyTree],
        params: PyTree,
        upload: Upload,
        message: PyTree,
        receipt: Receipt,
        arriving: Arriving,
        share_out: Callable[[PyTree], PyTree] = lambda numbers: numbers,
    ) -> tuple[PyTree, jax.Array, dict[str, PyTree]]:
        """Return the message as the transforms have scaled it, their factor, and their states.

        `share_out` makes known to all accelerators what the one with the update has measured.
        """
        states, whole = dict(states), jnp.ones(())
        arriving = arriving._replace(extra=receipt.extra)
        for one in self._method.transforms:
            if one.weigh:
                change = trees.zero_unless(upload.report[0] > 0, self._change_in(message, params, receipt))
                factor, state = one.weigh(states[one.name], share_out(one.measure(change)), arriving)
                states[one.name] = typed_like(state, states[one.name])
                message, whole = self.scaled(message, factor, params), whole * factor
        return message, whole, states

    def _change_in(self, message: PyTree, params: PyTree, receipt: Receipt) -> PyTree:
        update, sends = self.messages.update_in(message), self._method.sends
        if sends == "model":
            return trees.subtract(update, params)
        return trees.scale(1 / receipt.share, update) if sends == "weighted change" else update

    def scaled(self, message: PyTree, factor: Any, params: PyTree) -> PyTree:
        update = trees.scale(factor, self.messages.update_in(message))
        if self._method.sends == "model":
            update = trees.add(update, params, 1 - factor)
        return self.messages.with_update(message, update)

    def receive(
        self, upload: Upload, message: PyTree, memory: PyTree, state: DeviceState, receipt: Receipt
    ) -> tuple[Inbox, PyTree, DeviceState]:
        """Return what to `add`, and the sender's new memory and state. A refused update changes only its copy."""
        finite = upload.report[0] > 0
        stats, known = trees.zero_unless(finite, (upload.stats, memory))
        update, new_memory = self._method.receive(message, known, receipt)
        mass = jnp.where(finite | self._method.weighs_refused, receipt.share, 0.0)
        before = memory, state._replace(copy=upload.state.copy)
        memory, state = typed_like(trees.where(finite, (new_memory, upload.state), before), before)
        return Inbox(update, trees.scale(receipt.share, stats), mass), memory, state

    def add(self, inbox: Inbox, arrival: Inbox, sender: jax.Array) -> Inbox:
        total = self._method.aggregator.add(inbox.total, arrival.total, sender, arrival.mass)
        return Inbox(typed_like(total, inbox.total), *trees.add(inbox[1:], arrival[1:]))

    def commit(self, state: ServerState, inbox: Inbox, change: Change) -> tuple[ServerState, Inbox]:
        total, next_total = self._method.aggregator.finish(inbox.total)
        params, method_state = self._method.apply(state.params, state.method, total)
        stats = merge_statistics(state.stats, inbox.stats, inbox.mass)
        new = state._replace(params=params, stats=stats, method=method_state, version=state.version + 1)
        new, inbox = typed_like((new, Inbox(next_total, *zeros_of(inbox[1:]))), (state, inbox))
        return self._changed(new, change), inbox

    def judge(
        self, state: ServerState, offer: PyTree, validation: Batch, change: Change
    ) -> tuple[ServerState, jax.Array]:
        """Return a `Report` too."""

        def loss(params: PyTree, batch: Batch) -> jax.Array:
            return self._task.objective.evaluation_loss(Variables(params, state.stats, self._constants.frozen), batch)

        assert self._method.extra_work
        extra = self.messages.decode_offer(offer)
        validation = Batch(*fetched(self._task.on_disk, *validation[:2]), validation.counts)
        verdict = self._method.extra_work.on_server(loss, validation, state.params, extra, None)
        report = jnp.array(Report(True, *verdict.comparison), jnp.float32)
        return self._changed(state._replace(params=verdict.model), change), report

    def _changed(self, state: ServerState, change: Change) -> ServerState:
        states, model = dict(state.transforms), (state.params, state.stats)
        for one in self._method.transforms:
            if one.on_change:
                states[one.name] = typed_like(one.on_change(states[one.name], model, change), states[one.name])
        return state._replace(transforms=states)


def evaluated_model(task: Task, state: ServerState, frozen: PyTree) -> Variables:
    """The one that is scored and saved."""
    model = state.params, state.stats
    for one in task.method.transforms:
        if one.evaluated:
            model = one.evaluated(state.transforms[one.name], model)
    return Variables(*model, frozen)
