"""The executor for GPUs and TPUs: it computes jobs side by side, in lanes, with programs of fixed length.

A GPU waits for the host at each turn of a loop whose length is data, so here the host does the looping. It cuts a
hold's extra steps into chunks, and fills the lanes with whatever is due next, so that long holds and short ones pack.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.device import Job
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.simulate.executor import Accelerator
from fedjax_ssp.simulate.lane_programs import CHUNK, LanePrograms
from fedjax_ssp.simulate.mesh import MeshExecutor, Pending
from fedjax_ssp.simulate.server_steps import StepQueue, as_tables

# With no more lengths of job than this, each gets a program of its own.
_MAX_LENGTHS = 4


class LaneExecutor(MeshExecutor):
    _programs: LanePrograms
    _program_class, _spare_slots = LanePrograms, 1  # idle lanes write there

    def __init__(
        self,
        task: Task,
        data: FederatedData,
        shapes: Stores,
        work: Workload,
        accelerators: Sequence[Accelerator],
        data_memory_mb: float | None,
        width: int,
    ) -> None:
        super().__init__(task, data, shapes, work, accelerators, data_memory_mb)
        self._width, lengths = min(self._slots, width), {*work.steps, work.hold.extra_job_steps}
        self._lengths = lengths if len(lengths) <= _MAX_LENGTHS else {work.hold.extra_job_steps}
        # The holds in progress are not saved, since a job is a value.
        self._holds = jax.tree.map(jnp.zeros_like, self._stores.kept)
        self._extra_steps_done: dict[int, int] = {}
        self.steps_taken = self.steps_offered = 0  # in all lanes

    def cancel(self, device: int) -> None:
        super().cancel(device)
        self._extra_steps_done.pop(device, None)

    def _free_a_snapshot(self) -> None:
        oldest = next(iter(self._snapshot_users))
        for device in [
            device for queue in self._pending for device, one in queue.items() if one.snapshot_row == oldest
        ]:
            self._compute(device)

    def _compute(self, device: int) -> None:
        if (needed := self._pending[self._layout.owner[device]].get(device)) is None:
            return
        size = self._batch_size(needed)
        queues = [[one for one in sorted(queue.values()) if self._batch_size(one) == size] for queue in self._pending]
        for queue in queues:
            queue.sort(key=lambda one: one is not needed)
        self._keep_close_behind()
        while self._is_held(needed):
            self._take_extra_steps(queues, size)
        self._finish(queues, needed, size)

    def _batch_size(self, entry: Pending) -> int:
        return self._task.batch_size(self._feed.sizes[entry.job.device])

    def _is_held(self, entry: Pending) -> bool:
        return self._extra_steps_done.get(entry.job.device, 0) < entry.job.extra_steps

    def _take_extra_steps(self, queues: list[list[Pending]], batch_size: int) -> None:
        done, lanes = self._extra_steps_done, self._lanes([[*filter(self._is_held, queue)] for queue in queues])
        chunks = [
            [one._replace(job=one.job._replace(steps=done.get(one.job.device, 0))) for one in own] for own in lanes
        ]
        self._holds = self._programs.holds(batch_size)(*self._inputs(chunks))
        for job in (one.job for own in chunks for one in own):
            done[job.device] = min(job.steps + CHUNK, job.extra_steps)
            self.steps_taken += done[job.device] - job.steps
        self.steps_offered += CHUNK * self._width * len(lanes)

    def _finish(self, queues: list[list[Pending]], needed: Pending, batch_size: int) -> None:
        """Shorter jobs fill the lanes that those of the needed one's length leave."""
        length, regular = self._length(needed.job.steps), needed.job.steps > 0

        def fitting(queue: list[Pending]) -> list[Pending]:
            ready = [one for one in queue if regular <= one.job.steps <= length and not self._is_held(one)]
            return sorted(ready, key=lambda one: self._length(one.job.steps) < length)

        lanes = self._lanes([*map(fitting, queues)])
        self._serve()
        self._stores, done = self._programs.jobs(regular, batch_size, length)(*self._inputs(lanes))
        self._running.append(done)
        for one in (one for own in lanes for one in own):
            self._mark_computed(one.job.device)
            self.steps_taken += one.job.steps
        self.steps_offered += length * self._width * len(lanes)

    def _length(self, steps: int) -> int:
        """Of the program for a job: its own, or the next of 1, 2, 3, 4, 6, 8, 12 and so on."""
        unit = 1 << max(0, steps.bit_length() - 2)
        return steps if steps in self._lengths else -(-steps // unit) * unit

    def _lanes(self, queues: list[list[Pending]]) -> list[list[Pending]]:
        return [queue[: self._feed.fitting([one.job.device for one in queue[: self._width]])] for queue in queues]

    def _inputs(self, lanes: list[list[Pending]]) -> tuple[Any, ...]:
        examples, lines = self._lines(lanes)
        idle = (self._slots, 0, 0, 0, 1, *Job(0, 0, 0, 0, 0, 0.0))
        tables = as_tables(
            [own + [idle] * (self._width - len(own)) for own in lines], (self._width, len(idle)), floats=3
        )
        return (
            self._stores,
            self._holds,
            self._constants,
            examples,
            self._placement.split(self._width, tables[0], tables.__getitem__),
        )

    def _run_steps(self, queued: StepQueue, at_work: np.ndarray | None) -> None:
        for arrivals, change, row in queued.pieces():
            inputs = arrivals, np.zeros(2, np.float32) if change is None else change, np.int32(row), at_work
            self._stores, reports = self._programs.step(change is not None)(self._stores, self._constants, *inputs)
            self._unread.append((reports, len(arrivals)))
