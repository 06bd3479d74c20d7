"""Measures how long a local step really takes on this machine."""

import statistics
import time

import jax

from fedjax_ssp.core.device import Job
from fedjax_ssp.core.method import Receipt
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.simulate.choice import mesh_executor
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.simulate.serial import SerialExecutor

_SHORTEST_JOB_SECONDS = 0.3
_REPEATS = 5


def measure_step_seconds(experiment: Experiment) -> float:
    """Return the seconds of one local step: the median over long jobs on one device's accelerators, once compiled."""
    data = experiment.federation.data
    runtime = experiment.config.runtime.model_copy(update={"block_width": 1})  # a real device runs one job at a time
    task = experiment.task
    stores = experiment.shapes.stores
    executor: Executor = (
        SerialExecutor(task, data, stores)
        if task.sharding
        else mesh_executor(runtime, task, data, stores, experiment.workload, jax.local_devices()[:1])
    )
    device = int(data.sizes.argmax())

    def seconds(steps: int) -> float:
        started = time.perf_counter()
        executor.start(Job(device, 0, steps, 0, 0, 1.0), due=0)
        executor.receive(device, Receipt(1.0, 1.0, 0, 0, 1))
        executor.reports()
        return time.perf_counter() - started

    steps = 1
    while min(seconds(steps), seconds(steps)) < _SHORTEST_JOB_SECONDS:  # the first may compile
        steps *= 2
    return statistics.median(seconds(steps) for _ in range(_REPEATS)) / steps
