"""The mesh executor's compiled programs. Each runs a table of instructions, so their shapes never change."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.device import DeviceProgram, Job, Shard, first_state
from fedjax_ssp.core.messages import Report, zeros_of
from fedjax_ssp.core.method import Arriving, Change, Receipt
from fedjax_ssp.core.seams import SUM
from fedjax_ssp.core.server import Inbox, ServerProgram, ServerState
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.simulate.placement import AXIS, EVERYWHERE, SPLIT, Placement
from fedjax_ssp.simulate.server_steps import StepTables

# All stores but `server` have rows: `inbox` one an accelerator, and `snapshot` one for each version of the
# model that a job not yet computed starts from.
SPECS = Stores(EVERYWHERE, SPLIT, EVERYWHERE, SPLIT, SPLIT, SPLIT, SPLIT, SPLIT)


class Address(NamedTuple):
    """Where a job finds its inputs on its accelerator."""

    slot: Any
    memory_row: Any
    snapshot_row: Any
    offset: Any
    size: Any


class Received(NamedTuple):
    """What an arrival changes."""

    weighing: dict[str, PyTree]  # the states of the transforms that weigh it
    inbox: Inbox
    by_device: tuple[PyTree, PyTree]  # the stores of memories and states
    reports: jax.Array


def read(store: PyTree, row: Any) -> PyTree:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, row, keepdims=False), store)


def write(store: PyTree, row: Any, value: PyTree) -> PyTree:
    def write_leaf(leaf: jax.Array, new: jax.Array) -> jax.Array:
        new = jnp.asarray(new, leaf.dtype)
        return leaf.at[row].set(new) if jnp.ndim(row) else jax.lax.dynamic_update_index_in_dim(leaf, new, row, 0)

    return jax.tree.map(write_leaf, store, value)


def _floats(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


class Programs:
    def __init__(self, task: Task, placement: Placement) -> None:
        self._task, self._placement = task, placement
        # A sum can be taken in parts, each where its updates are. Any other aggregator sees all, on every accelerator.
        self.sums_in_parts = task.method.aggregator is SUM
        # Every accelerator keeps the states that weigh an update, so it must hear of each arrival too.
        self.all_see_arrivals = not self.sums_in_parts or task.weighs_arrivals
        self.serve = placement.program(self._serve, (SPECS, EVERYWHERE, EVERYWHERE), (SPECS, EVERYWHERE), [0])
        self.judge = placement.program(self._judge, (SPECS, *[EVERYWHERE] * 5), (SPECS, EVERYWHERE), [0])
        self.work = functools.cache(self._work_program)
        self.copy = jax.jit(lambda stores: jax.tree.map(jnp.copy, stores))
        self.rows = placement.program(
            lambda store, row: jax.lax.all_gather(read(store, row), AXIS), (SPLIT, EVERYWHERE), EVERYWHERE
        )
        self.whole = placement.program(lambda store: jax.lax.all_gather(store, AXIS), SPLIT, EVERYWHERE)
        self.snapshot = jax.jit(read)

    def allocate(self, shapes: Stores, rows: Stores) -> Any:
        def allocate(constants: Constants, start: Variables) -> Stores:
            def repeat(store: PyTree, count: int) -> PyTree:
                return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), store)

            server = ServerProgram(self._task, constants)
            state, inbox = server.init(start.params, start.stats)
            first = zeros_of(shapes)._replace(inbox=inbox, state=first_state(self._task, constants, start))
            return Stores(state, *map(repeat, first[1:], rows[1:]))

        key = (self._placement.mesh, rows)
        return self._task.compiled("allocate", key, lambda: self._placement.program(allocate, EVERYWHERE, SPECS))

    def _serve(self, stores: Stores, constants: Constants, tables: StepTables) -> tuple[Stores, jax.Array]:
        server, here = ServerProgram(self._task, constants), jax.lax.axis_index(AXIS)
        arrivals = tables.arrivals[here]

        def receive_until(first: Any, last: Any, state: ServerState, received: Received) -> Received:
            def receive(line: jax.Array, received: Received) -> Received:
                return self._receive(server, stores.upload, state, received, arrivals[line], tables.at_work)

            return jax.lax.fori_loop(first, last, receive, received)

        def commit(mark: jax.Array, carry: tuple) -> tuple:
            state, snapshots, received = carry
            received = receive_until(tables.marks[mark - 1, 1 + here], tables.marks[mark, 1 + here], state, received)
            state, received = self._commit(server, state, received, Change(*tables.changes[mark]))
            return state, write(snapshots, tables.marks[mark, 0], server.snapshot(state)), received

        commits = tables.counts[0]
        snapshots = write(stores.snapshot, tables.marks[0, 0], server.snapshot(stores.server))
        start = (stores.server, snapshots, self._nothing_received(server, stores, len(arrivals)))
        state, snapshots, received = jax.lax.fori_loop(1, commits + 1, commit, start)
        received = receive_until(tables.marks[commits, 1 + here], tables.counts[1 + here], state, received)
        return self._stored(stores, state, snapshots, received)

    def _nothing_received(self, server: ServerProgram, stores: Stores, lines: int) -> Received:
        reports = jnp.zeros((lines, len(Report._fields)), jnp.float32)
        return Received(
            server.weighing_states(stores.server), read(stores.inbox, 0), (stores.memory, stores.state), reports
        )

    def _receive(
        self,
        server: ServerProgram,
        uploads: PyTree,
        state: ServerState,
        so_far: Received,
        line: jax.Array,
        at_work: Any,
    ) -> Received:
        owner, slot, memory_row, sender, number = line[:5]
        upload, before = read(uploads, slot), read(so_far.by_device, memory_row)
        receipt = Receipt(*_floats(line[5:]))._replace(version=state.version)
        is_own = owner == jax.lax.axis_index(AXIS)
        message, factor, weighing = server.weigh(
            so_far.weighing,
            state.params,
            upload,
            server.open(upload),
            receipt,
            Arriving(sender, at_work),
            share_out=lambda numbers: jax.lax.psum(trees.zero_unless(is_own, numbers), AXIS),
        )
        arrival, *after = server.receive(upload, message, before[0], before[1], receipt)
        if self.all_see_arrivals:
            arrival, after = trees.zero_unless(is_own, arrival), trees.where(is_own, after, list(before))
        arrival = arrival if self.sums_in_parts else jax.lax.psum(arrival, AXIS)
        reports = write(so_far.reports, number, jnp.where(is_own, jnp.append(upload.report, factor), 0))
        return Received(
            weighing,
            server.add(so_far.inbox, arrival, sender),
            write(so_far.by_device, memory_row, tuple(after)),
            reports,
        )

    def _commit(
        self, server: ServerProgram, state: ServerState, received: Received, change: Change
    ) -> tuple[ServerState, Received]:
        inbox = jax.lax.psum(received.inbox, AXIS) if self.sums_in_parts else received.inbox
        state, inbox = server.commit(state._replace(transforms=state.transforms | received.weighing), inbox, change)
        return state, received._replace(weighing=server.weighing_states(state), inbox=inbox)

    def _stored(
        self, stores: Stores, state: ServerState, snapshots: PyTree, received: Received
    ) -> tuple[Stores, jax.Array]:
        stores = stores._replace(
            server=state._replace(transforms=state.transforms | received.weighing),
            inbox=write(stores.inbox, 0, received.inbox),
            snapshot=snapshots,
            memory=received.by_device[0],
            state=received.by_device[1],
        )
        return stores, jax.lax.psum(received.reports, AXIS)

    def _judge(
        self, stores: Stores, constants: Constants, validation: Batch, owner: Any, slot: Any, change: Change
    ) -> tuple:
        offer = trees.zero_unless(jax.lax.axis_index(AXIS) == owner, read(stores.offer, slot))
        state: ServerState = stores.server
        state, report = ServerProgram(self._task, constants).judge(state, jax.lax.psum(offer, AXIS), validation, change)
        return stores._replace(server=state), report[None]

    def _work_program(self, regular: bool, batch_size: int) -> Any:
        def work(stores: Stores, constants: Constants, examples: Any, tables: Any, counts: Any) -> tuple[Stores, Any]:
            here = jax.lax.axis_index(AXIS)

            def compute(number: jax.Array, outputs: Any) -> Any:
                address, job, device = self._read_line(tables[here, number], constants, examples, batch_size)
                return write(
                    outputs,
                    address.slot,
                    self._simulate(device, job, address, with_outputs(stores, regular, outputs), regular),
                )

            outputs = jax.lax.fori_loop(0, counts[here], compute, outputs_in(stores, regular))
            return with_outputs(stores, regular, outputs), counts[here][None]

        return self._placement.program(work, (SPECS, EVERYWHERE, SPLIT, EVERYWHERE, EVERYWHERE), (SPECS, SPLIT), [0])

    def _read_line(
        self, line: jax.Array, constants: Constants, examples: Any, batch_size: int, most_steps: int | None = None
    ) -> tuple[Address, Job, DeviceProgram]:
        address, job = Address(*line[:5]), Job._make([*line[5:10], *_floats(line[10:])])
        shard = Shard(examples[0], examples[1], address.offset, address.size)
        return address, job, DeviceProgram(self._task, constants, shard, batch_size, most_steps)

    def _simulate(
        self, device: DeviceProgram, job: Job, address: Address, stores: Stores, regular: bool, after: Any = None
    ) -> Any:
        kept = read(stores.kept, address.slot)
        memory, state = read((stores.memory, stores.state), address.memory_row)
        if not regular:
            return device.offer(job, state, kept, after)
        return device.simulate(job, read(stores.snapshot, address.snapshot_row), memory, state, kept, after)


def outputs_in(stores: Stores, regular: bool) -> Any:
    """The stores that a job, or else an offer, writes to."""
    return (stores.upload, stores.kept) if regular else stores.offer


def with_outputs(stores: Stores, regular: bool, outputs: Any) -> Stores:
    return stores._replace(upload=outputs[0], kept=outputs[1]) if regular else stores._replace(offer=outputs)
