"""What the server computes, as pure functions of its state.

An update goes through the methods of `ServerProgram` in this order:

1. `open` decodes the upload.
2. `weigh` lets transforms such as clipping scale it, and counts its sender's vote on the steered rate.
3. `receive` turns it into the method's summand.
4. `add` puts the summand into the inbox.
5. `commit` applies the inbox to the global model, after each arrival, full buffer or round.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import merge_statistics
from fedjax_ssp.core.interfaces import STEERING
from fedjax_ssp.core.lost_shares import LOST_SHARES, after_arrival, working_share
from fedjax_ssp.core.messages import MessageCodec, Report, Snapshot, Upload, cast_like, zeros_of
from fedjax_ssp.core.method import Arriving, Change, Receipt
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, DeviceState, Variables


class ServerState(NamedTuple):
    """The global model, and all else that the server keeps between updates."""

    params: PyTree
    stats: PyTree
    method: PyTree  # from `Method.init_server`
    version: jax.Array  # the number of commits so far
    transforms: dict[str, PyTree]  # each transform's state, by its name


class Inbox(NamedTuple):
    """The updates that have arrived but are not yet applied. The same record holds a single arrival."""

    total: PyTree  # the aggregator's state, or one update
    stats: PyTree  # the running statistics, weighted by the shares and summed
    mass: jax.Array  # the sum of those shares


class ServerProgram:
    """The server's pure functions for one task. Build it inside a traced function."""

    def __init__(self, task: Task, constants: Constants) -> None:
        self._task = task
        self._constants = constants
        self._method = task.make_method(constants)
        self.messages = MessageCodec(task, self._method)

    def init(self, params: PyTree, stats: PyTree) -> tuple[ServerState, Inbox]:
        """Return the server's initial state and an empty inbox."""
        method = self._method
        devices = self._task.devices
        one = jnp.ones(())
        states = {transform.name: transform.init_server((params, stats), devices) for transform in method.transforms}
        state = ServerState(params, stats, method.init_server(params), jnp.zeros((), jnp.int32), states)
        receipt = Receipt(one, one, one, state.version, one)
        summand, _ = jax.eval_shape(method.receive, self.messages.zeros(), method.init_memory(params), receipt)
        return state, Inbox(method.aggregator.init(zeros_of(summand), devices), trees.zeros(stats), jnp.zeros(()))

    def snapshot(self, state: ServerState) -> Snapshot:
        """Return what a device would download now."""
        return Snapshot(
            state.params, state.stats, self._method.broadcast(state.method), steered_rate(self._task, state)
        )

    def open(self, upload: Upload) -> PyTree:
        """Return the decoded message, or zeros if the update is discarded."""
        return trees.zero_unless(upload.is_finite, self.messages.decode_upload(upload.message, upload.state.copy))

    def weighing_states(self, state: ServerState) -> dict[str, PyTree]:
        """Return the states of the transforms that change at each arrival, before any commit."""
        names = [transform.name for transform in self._method.transforms if transform.weigh]
        if self._method.steering:
            names.append(STEERING)
        if LOST_SHARES in state.transforms:
            names.append(LOST_SHARES)
        return {name: state.transforms[name] for name in names}

    def weigh(
        self,
        states: dict[str, PyTree],
        params: PyTree,
        upload: Upload,
        message: PyTree,
        receipt: Receipt,
        arriving: Arriving,
        broadcast: Callable[[PyTree], PyTree] = lambda numbers: numbers,
    ) -> tuple[PyTree, jax.Array, dict[str, PyTree]]:
        """Return the message as the transforms have scaled it, the product of their factors, and their new states.

        Only one accelerator holds the update, but all of them keep the states. `broadcast` gives the others what that
        accelerator has measured.
        """
        states = dict(states)
        total_factor = jnp.ones(())
        arriving = arriving._replace(extra=receipt.extra)

        def change_in(message: PyTree) -> PyTree:
            return trees.zero_unless(upload.is_finite, self._unweighted_change(message, params, receipt))

        if LOST_SHARES in states:
            states[LOST_SHARES] = after_arrival(states[LOST_SHARES], arriving.sender, upload.is_finite, receipt)
        if steering := self._method.steering:
            own = steering.after_job(upload.state.rate, upload.report[0])
            own, total_factor = broadcast((own, steering.trust(own, params, change_in(message))))
            steered = steering.on_arrival(states[STEERING], own, arriving, receipt.share)
            states[STEERING] = cast_like(steered, states[STEERING])
            message = self.scaled(message, total_factor, params)
        for transform in self._method.transforms:
            if transform.weigh:
                numbers = broadcast(transform.measure(change_in(message)))
                factor, state = transform.weigh(states[transform.name], numbers, arriving)
                states[transform.name] = cast_like(state, states[transform.name])
                message = self.scaled(message, factor, params)
                total_factor *= factor
        return message, total_factor, states

    def _unweighted_change(self, message: PyTree, params: PyTree, receipt: Receipt) -> PyTree:
        """Return the change of the model that a message asks for, without the factor of its sender's share."""
        update = self.messages.update_of(message)
        sends = self._method.sends
        if sends == "model":
            return trees.subtract(update, params)
        return trees.scale(1 / receipt.share, update) if sends == "weighted change" else update

    def scaled(self, message: PyTree, factor: Any, params: PyTree) -> PyTree:
        """Return the message with the change that it asks for multiplied by `factor`."""
        update = trees.scale(factor, self.messages.update_of(message))
        if self._method.sends == "model":
            update = trees.add(update, params, 1 - factor)
        return self.messages.with_update(message, update)

    def receive(
        self, upload: Upload, message: PyTree, memory: PyTree, state: DeviceState, receipt: Receipt
    ) -> tuple[Inbox, PyTree, DeviceState]:
        """Return the arrival to `add` to the inbox, and the sender's new memory and state.

        A discarded update leaves the memory and the state as they were, except for the copy of the model that the
        device did download, and its steered rate.
        """
        finite = upload.is_finite
        stats, memory_or_zeros = trees.zero_unless(finite, (upload.stats, memory))
        summand, new_memory = self._method.receive(message, memory_or_zeros, receipt)
        mass = jnp.where(finite | self._method.weighs_refused, receipt.share, 0.0)
        before = memory, state._replace(copy=upload.state.copy)
        memory, state = cast_like(trees.where(finite, (new_memory, upload.state), before), before)
        if steering := self._method.steering:
            state = state._replace(rate=steering.after_job(upload.state.rate, upload.report[0]))
        return Inbox(summand, trees.scale(receipt.share, stats), mass), memory, state

    def add(self, inbox: Inbox, arrival: Inbox, sender: jax.Array) -> Inbox:
        """Return the inbox with one more arrival in it."""
        total = self._method.aggregator.add(inbox.total, arrival.total, sender, arrival.mass)
        return Inbox(cast_like(total, inbox.total), *trees.add(inbox[1:], arrival[1:]))

    def commit(self, state: ServerState, inbox: Inbox, change: Change) -> tuple[ServerState, Inbox]:
        """Apply the inbox to the global model, and return the new state and an empty inbox."""
        total, next_total = self._method.aggregator.finish(inbox.total)
        params, method_state = self._method.apply(state.params, state.method, total)
        arrived = inbox.stats, inbox.mass
        if LOST_SHARES in state.transforms:
            arrived = trees.scale(1 / working_share(state.transforms[LOST_SHARES]), arrived)
        stats = merge_statistics(state.stats, *arrived)
        new = state._replace(params=params, stats=stats, method=method_state, version=state.version + 1)
        if steering := self._method.steering:
            steered, params = steering.limit(state.transforms[STEERING], state.params, params, inbox.mass)
            new = new._replace(params=params, transforms=state.transforms | {STEERING: steered})
        new, inbox = cast_like((new, Inbox(next_total, *zeros_of(inbox[1:]))), (state, inbox))
        return self._notify_transforms(new, change), inbox

    def judge(
        self, state: ServerState, offer: PyTree, validation: Batch, change: Change
    ) -> tuple[ServerState, jax.Array]:
        """Compare an offered extra update with the global model on the validation set (`judge = "server"`).

        Return the new state, and a `Report` as an array.
        """

        def loss(params: PyTree, batch: Batch) -> jax.Array:
            return self._task.comparison_loss(Variables(params, state.stats, self._constants.frozen), batch)

        assert self._method.extra_work
        extra = self.messages.decode_offer(offer)
        verdict = self._method.extra_work.on_server(loss, validation, state.params, extra, None)
        report = jnp.array(Report(True, *verdict.comparison), jnp.float32)
        return self._notify_transforms(state._replace(params=verdict.model), change), report

    def _notify_transforms(self, state: ServerState, change: Change) -> ServerState:
        """Return the state after each transform's `on_change` has seen the new global model."""
        states = dict(state.transforms)
        model = state.params, state.stats
        for transform in self._method.transforms:
            if transform.on_change:
                states[transform.name] = cast_like(
                    transform.on_change(states[transform.name], model, change), states[transform.name]
                )
        return state._replace(transforms=states)


def steered_rate(task: Task, state: ServerState) -> jax.Array | None:
    """Return the fleet's learning rate as a multiple of the run's first, or None if it is not steered."""
    return task.method.steering.rate(state.transforms[STEERING]) if task.method.steering else None


def evaluated_model(task: Task, state: ServerState, frozen: PyTree) -> Variables:
    """Return the model to score and save. A transform may replace the global model, for example by its average."""
    model = state.params, state.stats
    for transform in task.method.transforms:
        if transform.evaluated:
            model = transform.evaluated(state.transforms[transform.name], model)
    return Variables(*model, frozen)
