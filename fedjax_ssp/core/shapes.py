"""The shape and type of all that a run stores and sends, found without computing anything."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.device import DOWNLOAD, Device, Job, Shard
from fedjax_ssp.core.messages import Messages
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import Server
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.models.network import Variables
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.transforms.secure_aggregation import integer_sum_in


class Stores(NamedTuple):
    """A run's arrays, or something about each kind of them."""

    server: Any
    inbox: Any
    snapshot: Any  # the global model as a job found it
    memory: Any  # these two for each device
    channels: Any
    upload: Any  # these three for each device at work
    kept: Any
    offer: Any


class Shapes(NamedTuple):
    stores: Stores  # one entry of each
    download: Any
    difference: Any  # what takes the place of its parameters, for a device with a copy


def find_shapes(task: Task, x: Any, y: Any) -> Shapes:
    """Trace one whole iteration on the examples `x` and `y`."""

    def trace(constants: Constants, start: Variables, x: Any, y: Any) -> Shapes:
        server, one, share = Server(task, constants), jnp.ones((), jnp.int32), jnp.ones(())
        device = Device(task, constants, Shard(x, y, 0, one), task.config.local.batch_size)
        job, proposal = Job(one, one, one, one, one, share), trees.zeros(start.params)
        state, inbox = server.init(start.params, start.stats)
        snapshot, memory = server.snapshot(state), task.method(constants).init_memory(start.params)
        channels = server.messages.first_states()
        download, _ = server.messages.encode_download(snapshot, channels.down, job.key(0, DOWNLOAD))
        upload, kept = device.work(job, download, memory, channels, lambda: proposal)
        message, receipt = server.open(upload), Receipt(share, share, share, state.version, share)
        arrival, *_ = server.receive(upload, message, memory, channels, receipt)
        server.commit(state, server.add(inbox, arrival, one), share)
        offer = device.offer(job, proposal) if task.takes_extra_steps and task.hold_timing().sends_offer else None
        difference = None
        if task.config.compression.download != "none":
            difference = server.messages.encode_difference(state.params, channels.copy, job.key(0, DOWNLOAD))
        if state.sizes is not None:
            server.size(state.params, upload, message, receipt)
        return Shapes(Stores(state, inbox, snapshot, memory, channels, upload, kept, offer), download, difference)

    shapes = jax.eval_shape(trace, task.constants(), task.start, *jax.tree.map(lambda rows: rows[:1], (x, y)))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def message_bytes(task: Task, shapes: Shapes) -> MessageBytes:
    if task.format_1_messages:
        return MessageBytes(*[trees.nbytes(task.start) * task.pace.models_per_message] * 3)
    method, download, upload = task.method(), shapes.download, shapes.stores.upload
    charge = Messages(task, method).charge
    beside_model = trees.nbytes(download.stats) + charge(download.shared, None)
    sent = charge(upload.message, method.upload) + trees.nbytes(upload.stats)
    return MessageBytes(
        download=trees.nbytes(download.params) + beside_model,
        upload=trees.nbytes(integer_sum_in(shapes.stores.inbox.total).integers) if task.fixed_point() else sent,
        offer=trees.nbytes(shapes.stores.offer),
        difference=0 if shapes.difference is None else trees.nbytes(shapes.difference) + beside_model,
    )
