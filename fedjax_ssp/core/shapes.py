"""The shapes and dtypes of all that a run stores and sends, found by tracing and without computing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.device import DeviceProgram, Shard
from fedjax_ssp.core.job import DOWNLOAD, Job
from fedjax_ssp.core.job_program import JobProgram, first_state, keeping
from fedjax_ssp.core.messages import MessageCodec
from fedjax_ssp.core.method import Arriving, Change, Receipt
from fedjax_ssp.core.server import ServerProgram, evaluated_model
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.variables import TrainState, Variables
from fedjax_ssp.schedule.workload import MessageBytes


class Stores(NamedTuple):
    """One entry for each kind of array that an executor keeps: the arrays, their shapes, or their layout."""

    server: Any  # the `ServerState`
    inbox: Any  # the `Inbox`
    snapshot: Any  # the global model as each job downloaded it
    # For each device:
    memory: Any  # the method's memory
    state: Any  # the `DeviceState`
    # For each device at work:
    upload: Any  # the `Upload` of a job that is computed but has not arrived
    kept: Any  # the `TrainState` after the last job, from which the device trains on
    offer: Any  # the extra update on its way to a judging server


class Shapes(NamedTuple):
    stores: Stores  # of one row of each store
    download: Any
    difference: Any  # of the compressed difference that replaces `download.params`, or None


def find_shapes(task: Task, x: Any, y: Any, program: Callable[[Task, Constants], JobProgram] | None = None) -> Shapes:
    """Return the shapes, by tracing one whole iteration on the examples `x` and `y`, or else with `program`."""

    def trace(constants: Constants, start: Variables, x: Any, y: Any) -> Shapes:
        one = jnp.ones((), jnp.int32)
        share = jnp.ones(())
        server = ServerProgram(task, constants)
        method = task.make_method(constants)
        shard = Shard(x, y, 0, one)
        device = program(task, constants) if program else DeviceProgram(task, constants, shard, task.local.batch_size)
        job = Job(one, one, one, one, one, share)
        key = jax.random.key(DOWNLOAD)

        server_state, inbox = server.init(start.params, start.stats)
        snapshot = server.snapshot(server_state)
        memory = method.init_memory(start.params)
        state = first_state(task, constants, start)
        download, _ = server.messages.encode_download(snapshot, state, one, key)
        difference = None
        if server.messages.downloads_differences:
            difference = server.messages.encode_difference(server_state.params, state.copy, key)

        opt_state = task.local.optimizer(constants.numbers, 0, 0).init(start.trained)
        trained = TrainState(
            start.params, start.stats, opt_state, None, updates=one, personal=start.personal, rate=download.rate
        )
        trained = keeping(task, trained) or trained
        upload, kept = device.work(job, download, memory, state, trained, trained)
        sends_offers = task.takes_extra_steps and task.extra_work.timing.sends_offer
        offer = device.offer(job, state, trained, trained) if sends_offers else None

        receipt = Receipt(share, share, share, server_state.version, share)
        arriving = Arriving(one, one[None])
        weighing = server.weighing_states(server_state)
        message, *_ = server.weigh(weighing, server_state.params, upload, server.open(upload), receipt, arriving)
        arrival, *_ = server.receive(upload, message, memory, state, receipt)
        server.commit(server_state, server.add(inbox, arrival, one), Change(share, share))
        evaluated_model(task, server_state, None)
        return Shapes(Stores(server_state, inbox, snapshot, memory, state, upload, kept, offer), download, difference)

    shapes = jax.eval_shape(trace, task.constants(), task.start, *jax.tree.map(lambda rows: rows[:1], (x, y)))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def message_bytes(task: Task, shapes: Shapes) -> MessageBytes:
    """Return the size of each kind of message."""
    method = task.method
    download = shapes.download
    upload = shapes.stores.upload
    count_bytes = MessageCodec(task, method).count_bytes
    beside_model = trees.nbytes(download.stats) + count_bytes(download.shared, None)
    return MessageBytes(
        download=trees.nbytes(download.params) + beside_model,
        upload=count_bytes(upload.message, method.upload) + trees.nbytes(upload.stats),
        offer=trees.nbytes(shapes.stores.offer),
        difference=0 if shapes.difference is None else count_bytes(shapes.difference, method.download) + beside_model,
    )
