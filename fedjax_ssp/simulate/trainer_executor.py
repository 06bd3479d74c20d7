"""The executor for the user's own trainers. Like the serial one, it computes each job when it starts."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.job import Job
from fedjax_ssp.core.shapes import Stores
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.errors import InputError
from fedjax_ssp.simulate.local_server import LocalServer
from fedjax_ssp.trainers.description import Scores
from fedjax_ssp.trainers.driver import Driver, TrainerFailed
from fedjax_ssp.trainers.jobs import TrainerJobs
from fedjax_ssp.trainers.thread import Abandoned, TrainerThread
from fedjax_ssp.trainers.weights import TrainerModel

T = TypeVar("T")
# A call hangs if it is `timeout` later than this many times its usual length. A first call gets so many time-outs.
_SLACK, _FIRST_TIMEOUTS = 3, 10


class SimulatedTrainers:
    """All trainers share one thread, as they share the accelerator. One that hangs keeps it, and the rest move on."""

    def __init__(self, model: TrainerModel, drivers: Sequence[Driver], thread: TrainerThread, timeout: float) -> None:
        self.model = model
        self.drivers = drivers
        self._thread = thread
        self._timeout = timeout
        self._stuck: dict[int, TrainerThread] = {}
        self._longest: dict[tuple[int, str], float] = {}  # seconds a step, by device and kind of call

    def call(self, device: int, kind: str, function: Callable[[], T], steps: int = 1) -> T | None:
        """Return what the function returns, or None if the device's trainer hangs in this call or an earlier one."""
        if device in self._stuck and self._stuck[device].is_stuck:
            return None
        usual = self._longest.get((device, kind))
        limit = _FIRST_TIMEOUTS * self._timeout if usual is None else self._timeout + _SLACK * usual * steps
        started = time.monotonic()
        try:
            result = self._thread.call(function, lambda: time.monotonic() - started > limit)
        except Abandoned:
            self._stuck[device], self._thread = self._thread, TrainerThread()
            why = f"it has not returned in {limit:.3g} s (see runtime.timeout). Until it does, so are its next ones"
            self.drivers[device].log_failure(kind, why)
            return None
        self._longest[device, kind] = max(usual or 0, (time.monotonic() - started) / steps)
        return result

    def evaluate(self, variables: Variables) -> dict[int, Scores]:
        found = {
            device: self.call(device, "evaluation", partial(driver.evaluate, self.model, variables))
            for device, driver in enumerate(self.drivers)
        }
        return {device: scores for device, scores in found.items() if scores}


class TrainerExecutor(LocalServer):
    def __init__(self, task: Task, shapes: Stores, trainers: SimulatedTrainers) -> None:
        super().__init__(task, shapes, None)
        self.trainers = trainers
        self._jobs = [TrainerJobs(task, trainers.model, driver, simulates=True) for driver in trainers.drivers]
        self._jobs[0].compile(Job(0, 0, 1, 0, 0, 1.0), *self._known(0), self._blank.kept)

    def _known(self, device: int) -> tuple[Any, ...]:
        return self._snapshot(self._state), *(self._stored(name, device) for name in ("memory", "state", "kept"))

    def start(self, job: Job, due: int) -> None:
        device, jobs, known = job.device, self._jobs[job.device], self._known(job.device)
        self._at_work.add(device)
        kept = known[-1]

        def work() -> Any:
            return jobs.work(job, *known, kept and jobs.extra_steps(job, kept, kept, 0, job.steps_between))

        result = self.trainers.call(device, "job", work, job.steps + job.steps_between)
        self._stores["upload"][device], self._stores["kept"][device] = result or jobs.failed(job, *known, kept)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Add the trainers' own states as bytes, since they may have any names and dtypes, or be empty."""
        arrays, document = super().state()
        states = []
        for device, driver in enumerate(self.trainers.drivers):
            try:
                state = self.trainers.call(device, "saved state", driver.get_state)
            except TrainerFailed as error:
                driver.log_failure("saved state", error)
                state = None
            states.append(
                None if state is None else [(name, array.shape, array.dtype.name) for name, array in state.items()]
            )
            for place, array in enumerate((state or {}).values()):
                if array.size:
                    arrays[f"trainer:{device}:{place}"] = array.reshape(-1).view(np.uint8)
        return arrays, document | {"trainers": states}

    def restore(self, arrays: Mapping[str, np.ndarray], document: dict[str, Any]) -> None:
        super().restore(arrays, document)
        for device, (driver, listed) in enumerate(zip(self.trainers.drivers, document["trainers"], strict=True)):
            state = (
                None
                if listed is None
                else {
                    name: np.frombuffer(arrays.get(f"trainer:{device}:{place}", b""), jnp.dtype(dtype)).reshape(shape)
                    for place, (name, shape, dtype) in enumerate(listed)
                }
            )
            try:
                self.trainers.call(device, "saved state", partial(driver.set_state, state))
            except TrainerFailed as error:
                raise InputError(f"{driver.title}: cannot go on from the checkpoint, since {error}") from error
