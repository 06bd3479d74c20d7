"""The shape and type of all that a run stores and sends, found without computing anything."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.device import DOWNLOAD, DeviceProgram, Job, Shard, first_state
from fedjax_ssp.core.messages import Messages
from fedjax_ssp.core.method import Arriving, Change, Receipt
from fedjax_ssp.core.server import ServerProgram, evaluated_model
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.schedule.workload import MessageBytes


class Stores(NamedTuple):
    """A run's arrays, or something about each kind of them."""

    server: Any
    inbox: Any
    snapshot: Any  # the global model as a job found it
    memory: Any  # these two for each device
    state: Any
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
        one, share = jnp.ones((), jnp.int32), jnp.ones(())
        server, method = ServerProgram(task, constants), task.make_method(constants)
        device = DeviceProgram(task, constants, Shard(x, y, 0, one), task.local.batch_size)
        job, key = Job(one, one, one, one, one, share), jax.random.key(DOWNLOAD)

        central, inbox = server.init(start.params, start.stats)
        snapshot = server.snapshot(central)
        memory, state = method.init_memory(start.params), first_state(task, constants, start)
        download, _ = server.messages.encode_download(snapshot, state.down, key)
        difference = None
        if server.messages.downloads_differences:
            difference = server.messages.encode_difference(central.params, state.copy, key)

        opt_state = task.local.optimizer(constants.numbers, 0, 0).init(start.trained)
        held = state._replace(optimizer=opt_state).at_work(start.params, start.stats, None, one)
        upload, kept = device.work(job, download, memory, state, held, held)
        sends_offers = task.takes_extra_steps and task.extra_work.timing.sends_offer
        offer = device.offer(job, state, held, held) if sends_offers else None

        receipt, arriving = Receipt(share, share, share, central.version, share), Arriving(one, one[None])
        weighing = server.weighing_states(central)
        message, *_ = server.weigh(weighing, central.params, upload, server.open(upload), receipt, arriving)
        arrival, *_ = server.receive(upload, message, memory, state, receipt)
        server.commit(central, server.add(inbox, arrival, one), Change(share, share))
        evaluated_model(task, central, None)
        return Shapes(Stores(central, inbox, snapshot, memory, state, upload, kept, offer), download, difference)

    shapes = jax.eval_shape(trace, task.constants(), task.start, *jax.tree.map(lambda rows: rows[:1], (x, y)))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def message_bytes(task: Task, shapes: Shapes) -> MessageBytes:
    method, download, upload = task.method, shapes.download, shapes.stores.upload
    charge = Messages(task, method).charge
    beside_model = trees.nbytes(download.stats) + charge(download.shared, None)
    return MessageBytes(
        download=trees.nbytes(download.params) + beside_model,
        upload=charge(upload.message, method.upload) + trees.nbytes(upload.stats),
        offer=trees.nbytes(shapes.stores.offer),
        difference=0 if shapes.difference is None else trees.nbytes(shapes.difference) + beside_model,
    )
