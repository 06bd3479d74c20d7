"""One real device. Ray runs it as an actor whose calls overlap; nothing here depends on Ray."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.summaries import OwnFile, Summary
from fedjax_ssp.errors import InputError
from fedjax_ssp.executors.device import EXTRA, Device, Job, Shard, Snapshot, TrainState
from fedjax_ssp.executors.server import Shapes
from fedjax_ssp.executors.task import Task
from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.trees import PyTree
from fedjax_ssp.models.network import Variables
from fedjax_ssp.scoring.evaluator import Evaluator

# A held device looks up from its work this often.
_CHUNK_SECONDS = 0.02
_TIMED_STEPS = 3


class Pacing(NamedTuple):
    """The least time, in nanoseconds, that each part takes on an imitated device."""

    download: int = 0
    step: int = 0
    upload: int = 0


class Reply(NamedTuple):
    content: Any  # an Upload, an offer, or the number of extra steps
    computing: int  # nanoseconds
    in_all: int


class Worker:
    """Each order has a higher ticket than the last, and ends it. A repeated order gets the first answer again."""

    def __init__(self) -> None:
        self._file: OwnFile | None = None
        self._changed, self._busy = threading.Condition(), threading.Lock()
        self._ticket = self._answered = -1
        self._answer: Reply | None = None

    def ping(self) -> None:
        pass

    def open(self, config: Config, path: str, device: int, own_loss: bool) -> Summary | InputError:
        try:
            self._file = OwnFile(config, path, device, own_loss)
        except InputError as error:
            return InputError(str(error))
        return self._file.summary()

    def prepare(self, task: Task, shapes: Shapes, examples: Examples | None) -> int:
        """Compile everything, and return the nanoseconds of a step. An imitated device is given its examples."""
        if self._file:
            examples, evaluated = self._file.encoded(task.objective.encoding)
            self._evaluate = Evaluator(task, evaluated, jax.local_devices()[:1])
            self._evaluate(task.start)
        assert examples is not None
        self._task = task = task.tuned_for(jax.default_backend())
        self._inputs = jax.device_put((task.constants(), Shard(examples.x, examples.y, 0, len(examples.x))))
        batch_size = task.batch_size(len(examples.x))
        compares = task.takes_extra_steps and task.pace.judge != "server"

        def device(inputs: Any) -> Device:
            constants, shard = inputs
            return Device(task, constants, shard, batch_size)

        def scaled_extra(inputs: Any, job: Job, kept: TrainState, after: TrainState) -> PyTree:
            return device(inputs).scale_extra(job, trees.subtract(after.params, kept.params))

        def work(inputs: Any, job: Job, latest: Snapshot, memory: PyTree, kept: Any, after: Any) -> Any:
            extra = (lambda: scaled_extra(inputs, job, kept, after)) if compares else None
            return device(inputs).work(job, latest, memory, extra)

        def go_on(inputs: Any, job: Job, kept: TrainState, after: TrainState, first: Any, last: Any) -> TrainState:
            return device(inputs).train(job, EXTRA, after, first, last, anchor=kept.params)[0]

        self._scaled_extra, self._work, self._go_on = jax.jit(scaled_extra), jax.jit(work), jax.jit(go_on)
        return self._rehearse(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))

    def _rehearse(self, zeros: Shapes) -> int:
        job = Job(0, 0, _TIMED_STEPS, 0, 0, 1.0)
        # The count of updates is a Python number in every job, and another type would compile again.
        self._kept = self._after = zeros.kept and jax.device_put(zeros.kept._replace(updates=0))
        latest = zeros.snapshot._replace(params=self._task.start.params, stats=self._task.start.stats)
        for _ in range(2):
            started = time.monotonic_ns()
            jax.block_until_ready(self._work(self._inputs, job, latest, zeros.memory, self._kept, self._after))
            self._step_time = max(1, (time.monotonic_ns() - started) // _TIMED_STEPS)
        if self._task.takes_extra_steps:
            self._go_on(self._inputs, job, self._kept, self._after, 0, 0)
        if zeros.offer is not None:
            self._scaled_extra(self._inputs, job, self._kept, self._after)
        return self._step_time

    def evaluate(self, variables: Variables) -> dict[str, float]:
        """The mean of each measure over this device's held-out examples."""
        values = self._evaluate(variables._replace(frozen=self._task.start.frozen))
        return {name: float(np.mean(each)) for name, each in values.items()}

    def interrupt(self, ticket: int) -> None:
        with self._changed:
            self._ticket = max(self._ticket, ticket)
            self._changed.notify_all()

    def work(self, ticket: int, job: Job, latest: Snapshot, memory: PyTree, pacing: Pacing, steps: float) -> Any:
        """Compare and train. `steps` is what both cost."""

        def compute() -> tuple[Any, int]:
            self._pause(ticket, time.monotonic_ns() + pacing.download)
            started = time.monotonic_ns()
            upload, self._kept = self._work(self._inputs, job, latest, memory, self._kept, self._after)
            upload, self._after = jax.device_get(upload), self._kept
            self._step_time = max(1, round((time.monotonic_ns() - started) / steps))
            self._pause(ticket, started + round(steps * pacing.step))
            computing = time.monotonic_ns() - started
            self._pause(ticket, time.monotonic_ns() + pacing.upload)
            return upload, computing

        return self._once(ticket, compute)

    def offer(self, ticket: int, job: Job, pacing: Pacing) -> Any:
        def compute() -> tuple[Any, int]:
            self._pause(ticket, time.monotonic_ns() + pacing.upload)
            return jax.device_get(self._scaled_extra(self._inputs, job, self._kept, self._after)), 0

        return self._once(ticket, compute)

    def hold(self, ticket: int, job: Job, pacing: Pacing) -> Any:
        """Train until the next ticket, or for `job.extra_steps`."""

        def compute() -> tuple[Any, int]:
            done, started = 0, time.monotonic_ns()
            finished = started
            chunk = max(1, int(_CHUNK_SECONDS * 1e9 / max(pacing.step, self._step_time)))
            while done < job.extra_steps and self._ticket == ticket:
                last = min(done + chunk, job.extra_steps)
                after = jax.block_until_ready(self._go_on(self._inputs, job, self._kept, self._after, done, last))
                if not self._pause(ticket, started + last * pacing.step):
                    break  # an imitated device would not have finished these steps
                self._after, done, finished = after, last, time.monotonic_ns()
            return done, finished - started

        return self._once(ticket, compute)

    def _once(self, ticket: int, compute: Callable[[], tuple[Any, int]]) -> Reply | None:
        started = time.monotonic_ns()
        self.interrupt(ticket)
        with self._busy:
            if ticket > self._answered:
                self._answer, self._answered = Reply(*compute(), time.monotonic_ns() - started), ticket
            return self._answer if ticket == self._answered else None

    def _pause(self, ticket: int, until: int) -> bool:
        """Return whether the time came before the next ticket."""
        left = (until - time.monotonic_ns()) / 1e9
        with self._changed:
            return left <= 0 or not self._changed.wait_for(lambda: self._ticket != ticket, left)
