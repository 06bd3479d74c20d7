"""The mesh executor's compiled programs. Each runs a table of instructions, so their shapes never change."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.execution.device import Device, Job, Report, Shard
from fedjax_ssp.execution.objective import Batch
from fedjax_ssp.execution.placement import AXIS, EVERYWHERE, SPLIT, Placement
from fedjax_ssp.execution.recipe import Constants, Recipe
from fedjax_ssp.execution.server import Delivery, Server, ServerState
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree

RECEIVE, COMMIT, PUBLISH = range(3)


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


class Instruction(NamedTuple):
    """A line of the server's table; a `Delivery` goes with it."""

    operation: Any
    accelerator: Any
    slot: Any  # or, to publish, the snapshot's row
    memory_row: Any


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


def _when(condition: jax.Array, change: Callable[[Any], Any], value: Any) -> Any:
    """A loop of no or one turn works in place, where `lax.cond` would copy its operands."""
    return jax.lax.fori_loop(0, condition.astype(jnp.int32), lambda _, value: change(value), value)


def _floats(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


class Programs:
    def __init__(self, recipe: Recipe, placement: Placement, width: int) -> None:
        self._recipe, self._placement, self._width = recipe, placement, width
        self.serve = placement.program(
            self._serve, (SPECS, EVERYWHERE, EVERYWHERE, EVERYWHERE), (SPECS, EVERYWHERE), [0]
        )
        self.judge = placement.program(self._judge, (SPECS, *[EVERYWHERE] * 4), (SPECS, EVERYWHERE), [0])
        self.work = functools.cache(self._work_program)

    def _serve(self, stores: Stores, constants: Constants, table: jax.Array, count: jax.Array) -> tuple[Stores, Any]:
        server, here = Server(self._recipe, constants), jax.lax.axis_index(AXIS)

        def follow(line: jax.Array, carry: tuple) -> tuple:
            state, inbox, snapshots, memories, reports = carry
            order, delivery = Instruction(*table[line, :4]), Delivery(*_floats(table[line, 4:]))

            def receive(carry: tuple) -> tuple:
                inbox, memories, reports = carry
                upload = _read(stores.upload, order.slot)
                summand, memory = server.receive(state.version, upload, _read(memories, order.memory_row), delivery)
                memories = _write(memories, order.memory_row, memory)
                return trees.add(inbox, summand), memories, _write(reports, line, upload.report)

            def commit(carry: tuple) -> tuple:
                state, inbox = carry
                return server.commit(state, jax.lax.psum(inbox, AXIS)), jax.tree.map(jnp.zeros_like, inbox)

            def publish(snapshots: PyTree) -> PyTree:
                return _write(snapshots, order.slot, server.snapshot(state))

            mine = (order.operation == RECEIVE) & (order.accelerator == here)
            inbox, memories, reports = _when(mine, receive, (inbox, memories, reports))
            snapshots = _when(order.operation == PUBLISH, publish, snapshots)
            return *_when(order.operation == COMMIT, commit, (state, inbox)), snapshots, memories, reports

        reports = jnp.zeros((len(table), len(Report._fields)), jnp.float32)
        start = (stores.server, _read(stores.inbox, 0), stores.snapshot, stores.memory, reports)
        state, inbox, snapshots, memories, reports = jax.lax.fori_loop(0, count, follow, start)
        inbox = jax.tree.map(lambda leaf: leaf[None], inbox)
        stores = stores._replace(server=state, inbox=inbox, snapshot=snapshots, memory=memories)
        return stores, jax.lax.psum(reports, AXIS)

    def _judge(self, stores: Stores, constants: Constants, validation: Batch, owner: Any, slot: Any) -> tuple:
        offer = trees.zero_unless(jax.lax.axis_index(AXIS) == owner, _read(stores.offer, slot))
        state: ServerState = stores.server
        state, report = Server(self._recipe, constants).judge(state, jax.lax.psum(offer, AXIS), validation)
        return stores._replace(server=state), report[None]

    def _work_program(self, regular: bool, batch_size: int) -> Any:
        def work(stores: Stores, constants: Constants, examples: Any, tables: Any, counts: Any) -> tuple[Stores, Any]:
            here = jax.lax.axis_index(AXIS)
            table, width = tables[here], self._width

            def compute(line: jax.Array, kept: PyTree) -> Any:
                address, job = Address(*line[:5]), Job(*line[5:10], _floats(line[10]))
                device = Device(self._recipe, constants, Shard(*examples, address.offset, address.size), batch_size)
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
