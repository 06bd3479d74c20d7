"""The mesh executor's compiled programs.

There are two main ones: `work` computes a block of jobs, and `serve` runs the server's queued steps. Each loops over a
table of fixed shape, so it is compiled once. Every accelerator runs the same program on its own part of the `Stores`,
and finds its number with `jax.lax.axis_index`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.device import DeviceProgram, Shard
from fedjax_ssp.core.interfaces import SUM
from fedjax_ssp.core.job import Job
from fedjax_ssp.core.job_program import first_state
from fedjax_ssp.core.messages import Report, zeros_of
from fedjax_ssp.core.method import Arriving, Change, Receipt
from fedjax_ssp.core.server import Inbox, ServerProgram, ServerState
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.spreading import alike_over
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.simulate.placement import AXIS, EVERYWHERE, SPLIT, Placement
from fedjax_ssp.simulate.server_steps import ARRIVAL_INTEGERS, StepTables

# How each store lies on the accelerators, and what its rows are.
SPECS = Stores(
    server=EVERYWHERE,  # no rows
    inbox=SPLIT,  # one for each accelerator
    snapshot=EVERYWHERE,  # one for each version of the model from which a pending job starts
    memory=SPLIT,  # one for each device
    state=SPLIT,
    upload=SPLIT,  # one for each slot
    kept=SPLIT,
    offer=SPLIT,
)


class JobAddress(NamedTuple):
    """The start of a job's line in a table: where its inputs are on its accelerator. The `Job`'s fields follow."""

    slot: Any  # the row in `upload`, `kept` and `offer`
    memory_row: Any  # the row in `memory` and `state`
    snapshot_row: Any
    offset: Any  # of the device's first example
    size: Any  # its number of examples


JOB_COLUMNS = len(JobAddress._fields) + len(Job._fields)
JOB_FLOATS = len(Job._fields) - Job._fields.index("share")  # the last columns, from `share` on, are floats


class ServeCarry(NamedTuple):
    """What arrivals change, carried through the server's loop."""

    weighing: dict[str, PyTree]  # the states of the transforms that weigh arrivals
    inbox: Inbox
    by_device: tuple[PyTree, PyTree]  # the stores of memories and states
    reports: jax.Array


def read(store: PyTree, row: Any) -> PyTree:
    """Return one row of every leaf."""
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, row, keepdims=False), store)


def write(store: PyTree, row: Any, value: PyTree) -> PyTree:
    """Return the store with one row replaced, or several if `row` is a vector."""

    def write_leaf(leaf: jax.Array, new: jax.Array) -> jax.Array:
        new = jnp.asarray(new, leaf.dtype)
        return leaf.at[row].set(new) if jnp.ndim(row) else jax.lax.dynamic_update_index_in_dim(leaf, new, row, 0)

    return jax.tree.map(write_leaf, store, value)


def _floats(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


class MeshPrograms:
    """The compiled programs for one task on one mesh. Those that return the stores overwrite the old ones."""

    def __init__(self, task: Task, placement: Placement) -> None:
        self._task = task
        self._placement = placement
        # Under a plain sum, each accelerator sums its own devices' updates, and a commit adds up those parts.
        # Any other aggregator needs all the updates, so every accelerator gets each one.
        self.sums_in_parts = task.method.aggregator is SUM
        # Every accelerator keeps the states of transforms such as clipping, so it must then process each arrival too.
        self.all_see_arrivals = not self.sums_in_parts or task.weighs_arrivals
        self.serve = placement.program(self._serve, (SPECS, EVERYWHERE, EVERYWHERE), (SPECS, EVERYWHERE), [0])
        self.judge = placement.program(self._judge, (SPECS, *[EVERYWHERE] * 5), (SPECS, EVERYWHERE), [0])
        self.work = functools.cache(self._work_program)
        # For reading the stores, as checkpoints do:
        self.copy = jax.jit(lambda stores: jax.tree.map(jnp.copy, stores))
        self.rows = placement.program(
            lambda store, row: jax.lax.all_gather(read(store, row), AXIS), (SPLIT, EVERYWHERE), EVERYWHERE
        )
        self.whole = placement.program(lambda store: jax.lax.all_gather(store, AXIS), SPLIT, EVERYWHERE)
        self.snapshot = jax.jit(read)

    def allocate(self, shapes: Stores, rows: Stores) -> Any:
        """Return a program that makes the initial stores, with so many rows on each accelerator."""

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
        """Run the queued arrivals, commits and snapshots in order. Return the stores and each arrival's report."""
        server = ServerProgram(self._task, constants)
        accelerator = jax.lax.axis_index(AXIS)
        arrivals = tables.arrivals[accelerator]

        def arrivals_before(mark: Any) -> jax.Array:
            return tables.marks[mark, 1 + accelerator]

        def receive_range(first: Any, last: Any, state: ServerState, carry: ServeCarry) -> ServeCarry:
            def receive(line: jax.Array, carry: ServeCarry) -> ServeCarry:
                return self._receive(server, stores.upload, state, carry, arrivals[line], tables.at_work)

            return jax.lax.fori_loop(first, last, receive, carry)

        def receive_and_commit(mark: jax.Array, loop_state: tuple) -> tuple:
            state, snapshots, carry = loop_state
            carry = receive_range(arrivals_before(mark - 1), arrivals_before(mark), state, carry)
            state, carry = self._commit(server, state, carry, Change(*tables.changes[mark]))
            return state, write(snapshots, tables.marks[mark, 0], server.snapshot(state)), carry

        commits = tables.counts[0]
        snapshots = write(stores.snapshot, tables.marks[0, 0], server.snapshot(stores.server))
        start = (stores.server, snapshots, self._initial_carry(server, stores, len(arrivals)))
        state, snapshots, carry = jax.lax.fori_loop(1, commits + 1, receive_and_commit, start)
        # The arrivals after the last commit stay in the inbox.
        carry = receive_range(arrivals_before(commits), tables.counts[1 + accelerator], state, carry)
        return self._write_back(stores, state, snapshots, carry)

    def _initial_carry(self, server: ServerProgram, stores: Stores, lines: int) -> ServeCarry:
        reports = jnp.zeros((lines, len(Report._fields)), jnp.float32)
        return ServeCarry(
            server.weighing_states(stores.server), read(stores.inbox, 0), (stores.memory, stores.state), reports
        )

    def _receive(
        self,
        server: ServerProgram,
        uploads: PyTree,
        state: ServerState,
        carry: ServeCarry,
        line: jax.Array,
        at_work: Any,
    ) -> ServeCarry:
        """Take one arrival through the server's `open`, `weigh`, `receive` and `add`.

        An accelerator that does not own the sender reads some other upload from that slot. So whatever it computes
        from the upload is replaced by zeros, and a `psum` then gives every accelerator the owner's values.
        """
        owner, slot, memory_row, sender, number = line[:ARRIVAL_INTEGERS]
        upload = read(uploads, slot)
        memory, device_state = read(carry.by_device, memory_row)
        receipt = Receipt(*_floats(line[ARRIVAL_INTEGERS:]))._replace(version=state.version)
        is_owner = owner == jax.lax.axis_index(AXIS)
        message, factor, weighing = server.weigh(
            carry.weighing,
            state.params,
            upload,
            server.open(upload),
            receipt,
            Arriving(sender, at_work),
            broadcast=lambda numbers: jax.lax.psum(trees.zero_unless(is_owner, numbers), AXIS),
        )
        arrival, *memory_and_state = server.receive(upload, message, memory, device_state, receipt)
        if self.all_see_arrivals:
            arrival = trees.zero_unless(is_owner, arrival)
            memory_and_state = trees.where(is_owner, memory_and_state, [memory, device_state])
        if not self.sums_in_parts:
            arrival = jax.lax.psum(arrival, AXIS)
        reports = write(carry.reports, number, jnp.where(is_owner, jnp.append(upload.report, factor), 0))
        return ServeCarry(
            weighing,
            server.add(carry.inbox, arrival, sender),
            write(carry.by_device, memory_row, tuple(memory_and_state)),
            reports,
        )

    def _commit(
        self, server: ServerProgram, state: ServerState, carry: ServeCarry, change: Change
    ) -> tuple[ServerState, ServeCarry]:
        """Add up the accelerators' inboxes, and apply them to the global model."""
        inbox = jax.lax.psum(carry.inbox, AXIS) if self.sums_in_parts else carry.inbox
        with alike_over(AXIS):
            state, inbox = server.commit(state._replace(transforms=state.transforms | carry.weighing), inbox, change)
        return state, carry._replace(weighing=server.weighing_states(state), inbox=inbox)

    def _write_back(
        self, stores: Stores, state: ServerState, snapshots: PyTree, carry: ServeCarry
    ) -> tuple[Stores, jax.Array]:
        """Return the stores with the loop's results in them, and the reports from all accelerators."""
        stores = stores._replace(
            server=state._replace(transforms=state.transforms | carry.weighing),
            inbox=write(stores.inbox, 0, carry.inbox),
            snapshot=snapshots,
            memory=carry.by_device[0],
            state=carry.by_device[1],
        )
        return stores, jax.lax.psum(carry.reports, AXIS)

    def _judge(
        self, stores: Stores, constants: Constants, validation: Batch, owner: Any, slot: Any, change: Change
    ) -> tuple:
        """Give every accelerator the owner's offer, and judge it on the validation set."""
        offer = trees.zero_unless(jax.lax.axis_index(AXIS) == owner, read(stores.offer, slot))
        state: ServerState = stores.server
        state, report = ServerProgram(self._task, constants).judge(state, jax.lax.psum(offer, AXIS), validation, change)
        return stores._replace(server=state), report[None]

    def _work_program(self, regular: bool, batch_size: int) -> Any:
        """Return the program for a block of jobs, or of offers unless `regular`.

        Each accelerator computes the jobs in its table one after another, and writes each result to the job's slot. The
        second result is a token on which the host can wait.
        """

        def work(stores: Stores, constants: Constants, examples: Any, tables: Any, counts: Any) -> tuple[Stores, Any]:
            accelerator = jax.lax.axis_index(AXIS)

            def compute(number: jax.Array, outputs: Any) -> Any:
                address, job, device = self._read_line(tables[accelerator, number], constants, examples, batch_size)
                return write(
                    outputs,
                    address.slot,
                    self._run_job(device, job, address, with_outputs(stores, regular, outputs), regular),
                )

            outputs = jax.lax.fori_loop(0, counts[accelerator], compute, outputs_in(stores, regular))
            return with_outputs(stores, regular, outputs), counts[accelerator][None]

        return self._placement.program(work, (SPECS, EVERYWHERE, SPLIT, EVERYWHERE, EVERYWHERE), (SPECS, SPLIT), [0])

    def _read_line(
        self, line: jax.Array, constants: Constants, examples: Any, batch_size: int, max_steps: int | None = None
    ) -> tuple[JobAddress, Job, DeviceProgram]:
        """Return the address and the job in a table's line, and the program of the job's device."""
        job_start = len(JobAddress._fields)
        floats_start = JOB_COLUMNS - JOB_FLOATS
        address = JobAddress(*line[:job_start])
        job = Job._make([*line[job_start:floats_start], *_floats(line[floats_start:])])
        x, y, numbers = examples
        shard = Shard(x, y, address.offset, address.size, numbers)
        return address, job, DeviceProgram(self._task, constants, shard, batch_size, max_steps)

    def _run_job(
        self, device: DeviceProgram, job: Job, address: JobAddress, stores: Stores, regular: bool, after: Any = None
    ) -> Any:
        """Read a job's inputs from the stores, and return its upload and kept state, or its offer."""
        kept = read(stores.kept, address.slot)
        memory, state = read((stores.memory, stores.state), address.memory_row)
        if not regular:
            return device.offer(job, state, kept, after)
        return device.simulate(job, read(stores.snapshot, address.snapshot_row), memory, state, kept, after)


def outputs_in(stores: Stores, regular: bool) -> Any:
    """Return the stores that a job writes to, or those that an offer writes to unless `regular`."""
    return (stores.upload, stores.kept) if regular else stores.offer


def with_outputs(stores: Stores, regular: bool, outputs: Any) -> Stores:
    return stores._replace(upload=outputs[0], kept=outputs[1]) if regular else stores._replace(offer=outputs)
