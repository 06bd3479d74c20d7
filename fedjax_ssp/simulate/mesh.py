"""The executor for CPUs: it computes jobs late, in blocks, on every accelerator.

The server's steps are noted in a table and run in one call. A job runs when its result is first
needed, together with as many of the other started jobs as keep the accelerators equally busy.
"""

import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_ssp.core.device import Job
from fedjax_ssp.core.messages import Report
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.core.server import evaluated_model
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import PyTree, nbytes
from fedjax_ssp.core.variables import Batch, DeviceState, Variables
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.simulate.executor import Accelerator, Changes, Rows, find_arrays, name_arrays, padded
from fedjax_ssp.simulate.layout import Feed, Layout
from fedjax_ssp.simulate.placement import Placement
from fedjax_ssp.simulate.programs import Address, Programs
from fedjax_ssp.simulate.server_steps import StepQueue, as_tables

_BY_DEVICE = ("memory", "state")
_SNAPSHOTS = 32
_BLOCKS_AHEAD = 2
# What each device keeps is saved a row at a time from this size on. Many small rows are quicker to copy.
_LARGE_ROW_BYTES = 2**18


class Pending(NamedTuple):
    due: int
    job: Job
    snapshot_row: int

    @property
    def cost(self) -> int:
        return self.job.steps + self.job.extra_steps


class MeshExecutor:
    _program_class: type[Programs] = Programs
    _spare_slots = 0

    def __init__(
        self,
        task: Task,
        data: FederatedData,
        shapes: Stores,
        work: Workload,
        accelerators: Sequence[Accelerator],
        data_memory_mb: float | None,
    ) -> None:
        self.accelerators = list(accelerators)
        self._placement = placement = Placement(accelerators)
        self._task, self._shapes, self._step_time = task, shapes, work.step_time
        self._layout = Layout(work.step_time, placement.count)
        self._feed = Feed(data, self._layout, placement, data_memory_mb)
        self._slots = min(work.slots, self._layout.rows)
        self._programs = task.compiled(
            self._program_class.__name__,
            placement.mesh,
            lambda: self._program_class(task.tuned_for(placement.platform), placement),
        )
        self._constants = placement.everywhere(task.constants())
        if shapes.offer is not None and (held := data.validation):
            self._validation = placement.everywhere(Batch(held.x, held.y, np.ones(len(held.x), bool)))

        slots = self._slots + self._spare_slots
        self._snapshots = 1 if task.pace.rounds else min(work.slots, _SNAPSHOTS)
        self._rows = Stores(None, 1, self._snapshots + 1, self._layout.rows, self._layout.rows, slots, slots, slots)
        start = placement.everywhere(task.start._replace(frozen={}))
        self._stores = self._programs.allocate(shapes, self._rows)(self._constants, start)

        self._changes = Changes()
        self._most_at_work, self._weighs_arrivals = work.slots, task.weighs_arrivals
        self._slot_of: dict[int, int] = {}
        self._free_slots = [list(range(self._slots)) for _ in accelerators]
        self._pending: list[dict[int, Pending]] = [{} for _ in accelerators]
        self._computed: set[int] = set()  # the devices whose upload or offer waits in their slot
        self._snapshot_users: Counter[int] = Counter()
        self._current_snapshot: int | None = None
        self._queued = StepQueue(placement.count, spare_row=self._snapshots)
        self._unread: list[tuple[jax.Array, int]] = []
        self._running: deque[jax.Array] = deque()

    def start(self, job: Job, due: int) -> None:
        owner = self._layout.owner[job.device]
        if job.device not in self._slot_of:
            self._before_turnover()
            self._slot_of[job.device] = self._free_slots[owner].pop()
        if self._current_snapshot is None:
            if len(self._snapshot_users) == self._snapshots:
                self._free_a_snapshot()
            self._current_snapshot = next(row for row in range(self._snapshots) if row not in self._snapshot_users)
            self._queued.publish(self._current_snapshot)
        self._snapshot_users[self._current_snapshot] += 1
        self._pending[owner][job.device] = Pending(due, job, self._current_snapshot)

    def _free_a_snapshot(self) -> None:
        self._run([sorted(pending.values()) for pending in self._pending])

    def _mark_computed(self, device: int) -> None:
        self.cancel(device)
        self._computed.add(device)

    def cancel(self, device: int) -> None:
        self._computed.discard(device)
        if pending := self._pending[self._layout.owner[device]].pop(device, None):
            self._snapshot_users[pending.snapshot_row] -= 1
            if not self._snapshot_users[pending.snapshot_row]:
                del self._snapshot_users[pending.snapshot_row]

    def forget(self, device: int) -> None:
        if device in self._slot_of:
            self._before_turnover()
            self._computed.discard(device)
            self._free_slots[self._layout.owner[device]].append(self._slot_of.pop(device))

    def _before_turnover(self) -> None:
        """An update is weighed by the devices that were at work when it arrived."""
        if self._weighs_arrivals and self._queued.arrivals:
            self._serve()

    def receive(self, device: int, receipt: Receipt) -> None:
        self._compute(device)
        self._computed.discard(device)
        address = self._layout.owner[device], self._slot_of[device], self._layout.row[device]
        self._queued.receive(*address, device, receipt, for_all=self._programs.all_see_arrivals)
        if self._queued.full:
            self._serve()

    def commit(self, time: int) -> None:
        self._current_snapshot = None
        self._queued.commit(self._changes.at(time))
        if self._queued.full:
            self._serve()

    def judge(self, device: int, time: int) -> None:
        self._compute(device)
        self._computed.discard(device)
        self._serve()
        place = np.int32(self._layout.owner[device]), np.int32(self._slot_of[device])
        change = jax.tree.map(np.float32, self._changes.at(time))
        self._stores, report = self._programs.judge(self._stores, self._constants, self._validation, *place, change)
        self._unread.append((report, 1))
        self._current_snapshot = None

    def reports(self) -> list[Report]:
        self._serve()
        unread, self._unread = self._unread, []
        return [Report(*values) for table, count in jax.device_get(unread) for values in table[:count].tolist()]

    def model(self) -> Variables:
        self._serve()
        return evaluated_model(self._task, self._stores.server, self._constants.frozen)

    def personal_weights(self) -> PyTree:
        return self.device_states(lambda state: state.personal)

    def device_states(self, part: Callable[[DeviceState], PyTree]) -> PyTree:
        self._serve()
        whole = jax.device_get(self._programs.whole(part(self._stores.state)))
        return jax.tree.map(lambda leaf: leaf[self._layout.owner, self._layout.row], whole)

    def aggregator_state(self) -> Any:
        self._serve()
        return jax.tree.map(lambda leaf: leaf.addressable_data(0), self._stores.inbox.total)

    def _serve(self) -> None:
        if self._queued:
            queued, self._queued = self._queued, StepQueue(self._placement.count, spare_row=self._snapshots)
            self._run_steps(queued, padded(self._slot_of, self._most_at_work) if self._weighs_arrivals else None)

    def _run_steps(self, queued: StepQueue, at_work: np.ndarray | None) -> None:
        self._stores, reports = self._programs.serve(self._stores, self._constants, queued.tables(at_work))
        self._unread.append((reports, queued.arrivals))

    def _compute(self, device: int) -> None:
        """Run the device's job, and the next due on every accelerator until one of them has none left."""
        needed = self._pending[self._layout.owner[device]].get(device)
        if needed is None:
            return
        queues = [sorted(pending.values()) for pending in self._pending]
        urgent = [sum(entry.cost for entry in queue if entry.due <= needed.due) for queue in queues]
        budget = max(*urgent, min(sum(entry.cost for entry in queue) for queue in queues if queue))
        self._run([_first_within(queue, budget) for queue in queues])

    def _run(self, block: list[list[Pending]]) -> None:
        self._serve()
        sizes = self._feed.sizes
        by_program: defaultdict[tuple[bool, int], list[list[Pending]]] = defaultdict(lambda: [[] for _ in block])
        for owner, entries in enumerate(block):
            for entry in entries:
                by_program[entry.job.steps > 0, self._task.batch_size(sizes[entry.job.device])][owner].append(entry)
                self._mark_computed(entry.job.device)
        for program, queues in by_program.items():
            while any(queues):
                fitting = [self._feed.fitting([entry.job.device for entry in queue]) for queue in queues]
                self._dispatch(self._programs.work(*program), [q[:n] for q, n in zip(queues, fitting, strict=True)])
                queues = [queue[count:] for queue, count in zip(queues, fitting, strict=True)]

    def _dispatch(self, program: Any, queues: list[list[Pending]]) -> None:
        examples, lines = self._lines(queues)
        tables = as_tables(lines, (self._slots, len(Address._fields) + len(Job._fields)), floats=3)
        self._keep_close_behind()
        self._stores, done = program(
            self._stores, self._constants, examples, tables, np.array([*map(len, queues)], np.int32)
        )
        self._running.append(done)

    def _lines(self, queues: list[list[Pending]]) -> tuple[Any, list[list[tuple]]]:
        """Return the examples, and for each job its `Address` and itself."""
        examples, offsets = self._feed.for_block([[entry.job.device for entry in queue] for queue in queues])

        def line(entry: Pending) -> tuple:
            device = entry.job.device
            address = self._slot_of[device], self._layout.row[device], entry.snapshot_row
            return *address, offsets[device], self._feed.sizes[device], *entry.job

        return examples, [[*map(line, queue)] for queue in queues]

    def _keep_close_behind(self) -> None:
        """The host stays only a little ahead, so that an interruption takes effect soon. This is a block's one wait."""
        if len(self._running) == _BLOCKS_AHEAD:
            self._running.popleft().block_until_ready()

    def _rows_in_use(self) -> dict[str, list[int]]:
        """Of the snapshots, and by device of the slots. A job with no hold before it never reads what was kept."""
        jobs = {device: entry.job for pending in self._pending for device, entry in pending.items()}
        kept = [device for device in self._slot_of if device not in jobs or jobs[device].extra_steps]
        snapshots = sorted(row for row in {*self._snapshot_users, self._current_snapshot} if row is not None)
        in_use = {
            "snapshot": snapshots,
            "upload": sorted(self._computed),
            "offer": sorted(self._computed),
            "kept": kept,
        }
        large = [name for name in _BY_DEVICE if nbytes(getattr(self._shapes, name)) >= _LARGE_ROW_BYTES]
        return in_use | {name: list(range(len(self._layout.row))) for name in large}

    def _rows_of(self, name: str, wanted: list[int]) -> Rows:
        store, like = getattr(self._stores, name), name_arrays(name, getattr(self._shapes, name))

        def row(one: int) -> dict[str, np.ndarray]:
            if name == "snapshot":
                return name_arrays(name, jax.device_get(self._programs.snapshot(store, one)))
            place = self._layout.row[one] if name in _BY_DEVICE else self._slot_of[one]
            of_each_accelerator = jax.device_get(self._programs.rows(store, np.int32(place)))
            return name_arrays(name, jax.tree.map(operator.itemgetter(self._layout.owner[one]), of_each_accelerator))

        return Rows(like, len(wanted), map(row, wanted if like else ()))

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._serve()
        in_use = self._rows_in_use()
        arrays: dict[str, Any] = {name: self._rows_of(name, wanted) for name, wanted in in_use.items()}
        # A copy, since the next program overwrites the stores while the save goes on.
        whole = self._programs.copy(
            {name: store for name, store in self._stores._asdict().items() if name not in in_use}
        )
        for name, store in whole.items():
            arrays |= name_arrays(name, store)
        return arrays, {
            "saved_rows": in_use,
            "accelerators": self._placement.count,
            "rows": self._rows._asdict(),
            "slots": list(self._slot_of.items()),
            "pending": [entry for pending in self._pending for entry in pending.values()],
            "current_snapshot": self._current_snapshot,
            "last_change": self._changes.last,
        }

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        """The checkpoint may come from another number of accelerators."""
        layout, count, rows = self._layout, document["accelerators"], document["rows"]
        old_layout, old_slot_of = Layout(self._step_time, count), dict(document["slots"])
        self._slot_of = {device: self._free_slots[layout.owner[device]].pop() for device in old_slot_of}

        def whole_store(name: str, row: Any, devices: Iterable[int]) -> dict[int, int]:
            return {device: old_layout.owner[device] * rows[name] + row[device] for device in devices}

        # Where each device's row, or each snapshot, lies in the saved arrays. A store may have been saved whole.
        places = {name: whole_store(name, old_layout.row, range(len(layout.row))) for name in _BY_DEVICE}
        places |= {name: whole_store(name, old_slot_of, old_slot_of) for name in ("upload", "kept", "offer")}
        places |= {"snapshot": {row: row for row in range(rows["snapshot"])}}
        lengths = {name: number * (1 if name == "snapshot" else count) for name, number in rows.items() if number}
        for name, wanted in document["saved_rows"].items():
            places[name], lengths[name] = {one: place for place, one in enumerate(wanted)}, len(wanted)

        def saved(name: str) -> Any:
            return find_arrays(name, getattr(self._shapes, name), arrays, () if name == "server" else (lengths[name],))

        def filled(leaf: np.ndarray, length: int, source_of: dict[int, int]) -> np.ndarray:
            values = np.zeros((length, *leaf.shape[1:]), leaf.dtype)
            values[list(source_of)] = leaf[list(source_of.values())]
            return values

        def moved(name: str, new_row: Any) -> Any:
            length, sources = getattr(self._rows, name), [dict[int, int]() for _ in self.accelerators]
            for device, place in places[name].items():
                sources[layout.owner[device]][new_row[device]] = place
            return jax.tree.map(
                lambda leaf: self._placement.split(length, leaf, lambda n: filled(leaf, length, sources[n])),
                saved(name),
            )

        def shared_out(inboxes: np.ndarray) -> jax.Array:
            every = self._placement.count
            if not self._programs.sums_in_parts:
                return self._placement.split(1, inboxes, lambda _: inboxes[:1])
            return self._placement.split(1, inboxes, lambda n: inboxes[n::every].sum(axis=0, keepdims=True))

        self._stores = Stores(
            self._placement.everywhere(saved("server")),
            jax.tree.map(shared_out, saved("inbox")),
            self._placement.everywhere(
                jax.tree.map(lambda leaf: filled(leaf, rows["snapshot"], places["snapshot"]), saved("snapshot"))
            ),
            *(moved(name, layout.row) for name in _BY_DEVICE),
            *(moved(name, self._slot_of) for name in ("upload", "kept", "offer")),
        )
        self._computed = set(places["upload"])
        self._rows, self._snapshots = self._rows._replace(snapshot=rows["snapshot"]), rows["snapshot"] - 1
        self._queued = StepQueue(self._placement.count, spare_row=self._snapshots)
        self._current_snapshot = document["current_snapshot"]
        self._changes.last = document["last_change"]
        for due, job, snapshot_row in document["pending"]:
            self._pending[layout.owner[job[0]]][job[0]] = Pending(due, Job(*job), snapshot_row)
            self._snapshot_users[snapshot_row] += 1


def _first_within(queue: list[Pending], budget: float) -> list[Pending]:
    """The first jobs, as many as come nearest to the budget."""
    for count, entry in enumerate(queue):
        if budget < entry.cost / 2:
            return queue[:count]
        budget -= entry.cost
    return queue
