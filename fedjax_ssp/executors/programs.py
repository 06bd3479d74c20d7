"""The mesh executor's compiled programs. Each runs a table of instructions, so their shapes never change."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.executors.device import Device, Job, Report, Shard
from fedjax_ssp.executors.objective import Batch
from fedjax_ssp.executors.placement import AXIS, EVERYWHERE, SPLIT, Placement
from fedjax_ssp.executors.server import Delivery, Server, ServerState, Shapes
from fedjax_ssp.executors.server_steps import StepTables
from fedjax_ssp.executors.task import Constants, Task
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree


class Stores(NamedTuple):
    """A run's arrays. All but `server` have rows; all but it and `snapshot` are split over the accelerators."""

    server: Any
    inbox: Any  # a row an accelerator, which sums the updates that it made
    snapshot: Any  # a row for each version that a job not yet computed starts from
    memory: Any  # a row a device
    upload: Any  # these three have a row, or slot, for each device at work
    kept: Any
    offer: Any


SPECS = Stores(EVERYWHERE, SPLIT, EVERYWHERE, SPLIT, SPLIT, SPLIT, SPLIT)


class Address(NamedTuple):
    """Where a job finds its inputs on its accelerator."""

    slot: Any
    memory_row: Any
    snapshot_row: Any
    offset: Any
    size: Any


def _read(store: PyTree, row: Any) -> PyTree:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, row, keepdims=False), store)


def _write(store: PyTree, row: Any, value: PyTree) -> PyTree:
    def write(leaf: jax.Array, new: jax.Array) -> jax.Array:
        new = jnp.asarray(new, leaf.dtype)
        return leaf.at[row].set(new) if jnp.ndim(row) else jax.lax.dynamic_update_index_in_dim(leaf, new, row, 0)

    return jax.tree.map(write, store, value)


def _floats(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


class Programs:
    def __init__(self, task: Task, placement: Placement, width: int) -> None:
        self._task, self._placement, self._width = task, placement, width
        self.serve = placement.program(self._serve, (SPECS, EVERYWHERE, EVERYWHERE), (SPECS, EVERYWHERE), [0])
        self.judge = placement.program(self._judge, (SPECS, *[EVERYWHERE] * 4), (SPECS, EVERYWHERE), [0])
        self.work = functools.cache(self._work_program)
        self.copy = jax.jit(lambda stores: jax.tree.map(jnp.copy, stores))

    def allocate(self, shapes: Shapes, rows: Stores) -> Any:
        def allocate(constants: Constants, params: PyTree, stats: PyTree) -> Stores:
            def zeros(store: PyTree, count: int) -> PyTree:
                return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), store)

            return Stores(Server(self._task, constants).init(params, stats), *map(zeros, shapes[1:], rows[1:]))

        key = (self._placement.mesh, rows)
        return self._task.compiled("allocate", key, lambda: self._placement.program(allocate, EVERYWHERE, SPECS))

    def _serve(self, stores: Stores, constants: Constants, tables: StepTables) -> tuple[Stores, jax.Array]:
        server, here = Server(self._task, constants), jax.lax.axis_index(AXIS)
        arrivals = tables.arrivals[here]

        def receive_until(first: Any, last: Any, version: jax.Array, carry: tuple) -> tuple:
            def receive(line: jax.Array, carry: tuple) -> tuple:
                inbox, memories, reports = carry
                slot, memory_row, number = arrivals[line, :3]
                upload, delivery = _read(stores.upload, slot), Delivery(*_floats(arrivals[line, 3:]))
                summand, memory = server.receive(version, upload, _read(memories, memory_row), delivery)
                inbox = trees.add(inbox, jax.tree.map(lambda leaf: leaf[None], summand))
                return inbox, _write(memories, memory_row, memory), _write(reports, number, upload.report)

            return jax.lax.fori_loop(first, last, receive, carry)

        def commit(mark: jax.Array, carry: tuple) -> tuple:
            state, snapshots, *received = carry
            span = tables.marks[mark - 1, 1 + here], tables.marks[mark, 1 + here]
            inbox, memories, reports = receive_until(*span, state.version, tuple(received))
            state = server.commit(state, _read(jax.lax.psum(inbox, AXIS), 0))
            snapshots = _write(snapshots, tables.marks[mark, 0], server.snapshot(state))
            return state, snapshots, jax.tree.map(jnp.zeros_like, inbox), memories, reports

        commits = tables.counts[0]
        snapshots = _write(stores.snapshot, tables.marks[0, 0], server.snapshot(stores.server))
        reports = jnp.zeros((len(arrivals), len(Report._fields)), jnp.float32)
        start = (stores.server, snapshots, stores.inbox, stores.memory, reports)
        state, snapshots, *received = jax.lax.fori_loop(1, commits + 1, commit, start)
        span = tables.marks[commits, 1 + here], tables.counts[1 + here]
        inbox, memories, reports = receive_until(*span, state.version, tuple(received))
        stores = stores._replace(server=state, inbox=inbox, snapshot=snapshots, memory=memories)
        return stores, jax.lax.psum(reports, AXIS)

    def _judge(self, stores: Stores, constants: Constants, validation: Batch, owner: Any, slot: Any) -> tuple:
        offer = trees.zero_unless(jax.lax.axis_index(AXIS) == owner, _read(stores.offer, slot))
        state: ServerState = stores.server
        state, report = Server(self._task, constants).judge(state, jax.lax.psum(offer, AXIS), validation)
        return stores._replace(server=state), report[None]

    def _work_program(self, regular: bool, batch_size: int) -> Any:
        def work(stores: Stores, constants: Constants, examples: Any, tables: Any, counts: Any) -> tuple[Stores, Any]:
            here = jax.lax.axis_index(AXIS)
            (x, y), table, width = examples, tables[here], self._width

            def compute(line: jax.Array, kept: PyTree) -> Any:
                address, job = Address(*line[:5]), Job._make([*line[5:10], _floats(line[10])])
                device = Device(self._task, constants, Shard(x, y, address.offset, address.size), batch_size)
                if not regular:
                    return device.extra_update(job, _read(kept, address.slot))
                latest, memory = _read(stores.snapshot, address.snapshot_row), _read(stores.memory, address.memory_row)
                return device.iterate(job, latest, memory, _read(kept, address.slot))

            def compute_group(group: jax.Array, outputs: Any) -> Any:
                kept = outputs[1] if regular else stores.kept
                if width == 1:
                    return _write(outputs, table[group, 0], compute(table[group], kept))
                lines = jax.lax.dynamic_slice_in_dim(table, group * width, width)
                return _write(outputs, lines[:, 0], jax.vmap(compute, (0, None))(lines, kept))

            groups = (counts[here] + width - 1) // width
            outputs = jax.lax.fori_loop(
                0, groups, compute_group, (stores.upload, stores.kept) if regular else stores.offer
            )
            stores = stores._replace(upload=outputs[0], kept=outputs[1]) if regular else stores._replace(offer=outputs)
            return stores, groups[None]

        return self._placement.program(work, (SPECS, EVERYWHERE, SPLIT, EVERYWHERE, EVERYWHERE), (SPECS, SPLIT), [0])
