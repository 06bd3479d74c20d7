"""A run on the virtual clock."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import psutil

from fedjax_ssp.errors import InputError
from fedjax_ssp.executors.executor import Executor
from fedjax_ssp.executors.mesh import MeshExecutor
from fedjax_ssp.executors.serial import SerialExecutor
from fedjax_ssp.loop import Course
from fedjax_ssp.scoring.scorer import LocalScorer
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.simulate import Moment, Player, moments
from fedjax_ssp.timing.events import nanoseconds
from fedjax_ssp.timing.schedule import Schedule

_log = logging.getLogger(__name__)


def make_executor(experiment: Experiment) -> Executor:
    task, data, shapes = experiment.task, experiment.federation.data, experiment.shapes
    _announce_memory(experiment)
    if experiment.config.runtime.executor == "mesh":
        return MeshExecutor(task, data, shapes, experiment.workload, jax.devices())
    if jax.process_count() > 1:
        raise InputError("runtime.executor: serial runs in one process only")
    return SerialExecutor(task, data, shapes)


def _announce_memory(experiment: Experiment) -> None:
    def nbytes(shapes: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))

    shapes, work, name = experiment.shapes, experiment.workload, experiment.config.method.name
    devices = len(work.sizes)
    memory = nbytes(shapes.memory) * devices
    if memory:
        _log.info("%s keeps %.1f MiB of state for the %s devices.", name, memory / 2**20, f"{devices:,}")
    slots = nbytes((shapes.upload, shapes.kept, shapes.offer)) * min(devices, work.slots * jax.device_count())
    available = _available_bytes()
    if memory + slots > available:
        raise InputError(
            f"method.name: {name} needs {memory / 2**30:.1f} GiB for {devices:,} devices (data.devices) and "
            f"{slots / 2**30:.1f} GiB for those at work (fleet.concurrency), but there are {available / 2**30:.1f} GiB"
        )


def _available_bytes() -> int:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit * jax.device_count() if limit else psutil.virtual_memory().total * jax.process_count()


class Simulation(Course):
    def __init__(self, experiment: Experiment) -> None:
        executor = make_executor(experiment)
        self._schedule = Schedule(experiment.config, experiment.task.pace, experiment.workload)
        self._player = Player(executor, experiment.workload.sizes, self._schedule.due)
        super().__init__(experiment, executor, self._schedule, LocalScorer(experiment, executor))

    def _moments(self) -> Iterator[Moment]:
        for moment in moments(self._schedule, self.config.stop, nanoseconds(self.config.eval.every or 1), self.time):
            self._player.play(moment.events)
            yield moment
