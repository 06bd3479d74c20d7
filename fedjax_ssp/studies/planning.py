"""What a fleet would do under each threshold, and the memory that simulating it would need, with no training."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedjax_ssp.config import StopConfig, with_keys
from fedjax_ssp.core.shapes import find_shapes
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.schedule.traffic import TrafficCounters
from fedjax_ssp.schedule.virtual_clock import VirtualClock
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.federation import resolve
from fedjax_ssp.setup.memory import fitted_to_memory, too_large
from fedjax_ssp.setup.stop import DEFAULT_UPDATES
from fedjax_ssp.setup.task import sent_bytes, task_for
from fedjax_ssp.setup.workload import make_workload
from fedjax_ssp.trainers.jobs import TrainerProgram

_USUAL_THRESHOLDS = (1, 2, 3, 4, 8)
_LARGE_MODEL = 10**7  # bytes
_log = logging.getLogger(__name__)


def plan(experiment: Experiment, thresholds: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """Return a row for each threshold. A method with extra steps is shown beside SSP, whose devices wait."""
    rows = _rows(experiment, thresholds)
    for goal in experiment.config.stop.goals():
        _log.warning("Nothing is trained, so these figures ignore stop.%s.", goal.score)
    if experiment.config.stop.patience:
        _log.warning("Nothing is trained, so these figures ignore stop.patience, which may end the run far sooner.")
    if deserted := sum(row["stopped_by"] == "deserted" for row in rows):
        _log.warning("%d of the %d rows end early, when the last device leaves for good.", deserted, len(rows))
    return rows


def memory(experiment: Experiment) -> dict[str, Any]:
    """Return the bytes that a simulation needs on its fullest accelerator, and the choices by which it would fit."""
    if nbytes(experiment.task.start) > _LARGE_MODEL:
        _log.info("Compiling the run's programs, to find their memory. That can take minutes.")
    simulation = fitted_to_memory(experiment.simulation(), experiment.network)
    config, found, limit = simulation.config, simulation.footprint(), simulation.memory_limit()
    if limit and found.total > limit:
        _log.warning("%s", too_large(simulation, found, limit))
    sizes = found.stored._asdict() | {"job": found.job, "server_step": found.server_step, "total": found.total}
    choices = {"executor": config.runtime.executor, "lanes": found.lanes, "micro_batch": config.local.micro_batch}
    machine = {"accelerators": len(simulation.accelerators), "kind": simulation.accelerators[0].device_kind}
    return sizes | {"limit": limit, "on_host": found.on_host} | choices | machine


def budget_rows(experiment: Experiment) -> list[dict[str, Any]]:
    """Return what each device's privacy budget pays for. There are no rows without differential privacy."""
    if not (budgets := experiment.budgets):
        return []
    names, sizes = experiment.federation.names, experiment.workload.sizes
    return [
        {"device": name, "examples": size, "noise": mechanism.noise, "steps": cap}
        for name, size, mechanism, cap in zip(names, sizes, budgets.mechanisms, budgets.caps or (), strict=False)
    ]


def _rows(experiment: Experiment, thresholds: Sequence[int] | None) -> list[dict[str, Any]]:
    config, work = experiment.config, experiment.workload
    pace = work.pace
    devices = len(work.sizes)
    if pace.threshold is None:
        return [_timing(experiment, config.method.name, work)]
    workloads = {config.method.name: work}
    if pace.max_extra_steps:
        workloads["ssp"] = _workload_of_ssp(experiment)
    for threshold in thresholds or ():  # refuses a threshold that a device's turn would never reach
        resolve(with_keys(config, {"method.threshold": threshold}), pace._replace(threshold=threshold), devices, False)
    if not thresholds:
        usual = sorted({*_USUAL_THRESHOLDS, pace.threshold})
        thresholds = [threshold for threshold in usual if work.slots == devices or threshold < (config.fleet.turn or 1)]
    return [
        _timing(experiment, name, replace(workload, pace=workload.pace._replace(threshold=threshold)))
        for threshold in thresholds
        for name, workload in workloads.items()
    ]


def _workload_of_ssp(experiment: Experiment) -> Workload:
    """Return the experiment's workload under plain SSP, in which a device waits at the gate."""
    config, federation, task, work = experiment.config, experiment.federation, experiment.task, experiment.workload
    ssp_config = with_keys(config, {"method.name": "ssp", "method.offer_every": 0, "method.steer": False})
    user_code = experiment.user_code._replace(method=None)
    ssp = task_for(ssp_config, task.objective, task.start, user_code, task.numbers.by_device)
    program = TrainerProgram if experiment.trainers else None
    sent = sent_bytes(ssp_config, ssp, find_shapes(ssp, federation.data.x, federation.data.y, program))
    return make_workload(config, ssp.pace, ssp.extra_work.timing, federation.fleet, work.sizes, sent, work.caps)


def _timing(experiment: Experiment, name: str, work: Workload) -> dict[str, Any]:
    """Run the clock alone, and return the row of its totals."""
    config = experiment.config
    clock = VirtualClock(work)
    traffic = TrafficCounters(len(work.sizes), work.message_bytes)
    stop = config.stop if config.stop.time or config.stop.updates else StopConfig(updates=DEFAULT_UPDATES)
    for moment in clock.moments(stop, every=None):
        traffic.record(moment.events)
    totals = traffic.totals(moment.time, clock.unfinished(moment.time))
    return {"method": name, "threshold": work.pace.threshold, "stopped_by": moment.stop, **totals}
