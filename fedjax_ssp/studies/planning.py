"""Timing alone: what a fleet would do under each threshold, with no training."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedjax_ssp.config import StopConfig, with_keys
from fedjax_ssp.core.shapes import find_shapes
from fedjax_ssp.features.feature import Forecast
from fedjax_ssp.schedule.traffic import TrafficCounters
from fedjax_ssp.schedule.virtual_clock import VirtualClock
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.federation import DEFAULT_UPDATES, resolve
from fedjax_ssp.setup.task import sent_bytes, task_for
from fedjax_ssp.setup.workload import make_workload

_USUAL_THRESHOLDS = (1, 2, 3, 4, 8)
_log = logging.getLogger(__name__)


def plan(experiment: Experiment, thresholds: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """Return a row for each threshold; under a method with extra steps, also one in which held devices wait."""
    rows = _rows(experiment, thresholds)
    for goal in experiment.config.stop.goals():
        _log.warning("Nothing is trained, so these figures ignore stop.%s.", goal.score)
    if deserted := sum(row["stopped_by"] == "deserted" for row in rows):
        _log.warning("%d of the %d rows end early, when the last device leaves for good.", deserted, len(rows))
    return rows


def forecasts(experiment: Experiment) -> list[Forecast]:
    names, sizes = experiment.federation.names, experiment.workload.sizes
    return [one for own in experiment.plans.values() for one in own.forecasts(names, sizes)]


def _rows(experiment: Experiment, thresholds: Sequence[int] | None) -> list[dict[str, Any]]:
    config, work = experiment.config, experiment.workload
    pace, devices = work.pace, len(work.sizes)
    if pace.threshold is None:
        return [_timing(experiment, config.method.name, work)]
    workloads = {config.method.name: work}
    if pace.max_extra_steps:
        waiting = with_keys(config, {"method.name": "ssp", "method.offer_every": 0})
        own, given, data = experiment.own._replace(method=None), experiment.task, experiment.federation.data
        task = task_for(waiting, given.objective, given.start, own, given.numbers.by_device)
        sent = sent_bytes(waiting, task, find_shapes(task, data.x, data.y))
        plain = make_workload(config, task.pace, task.extra_work.timing, experiment.federation.fleet, work.sizes, sent)
        workloads["ssp"] = replace(plain, caps=work.caps, out_of_budget=work.out_of_budget)
    for threshold in thresholds or ():
        resolve(with_keys(config, {"method.threshold": threshold}), pace._replace(threshold=threshold), devices, False)
    usual = [
        one
        for one in sorted({*_USUAL_THRESHOLDS, pace.threshold})
        if work.slots == devices or one < (config.fleet.turn or 1)
    ]
    return [
        _timing(experiment, name, replace(each, pace=each.pace._replace(threshold=threshold)))
        for threshold in thresholds or usual
        for name, each in workloads.items()
    ]


def _timing(experiment: Experiment, name: str, work: Workload) -> dict[str, Any]:
    config = experiment.config
    schedule, ledger = VirtualClock(work), TrafficCounters(len(work.sizes), work.message_bytes)
    stop = config.stop if config.stop.time or config.stop.updates else StopConfig(updates=DEFAULT_UPDATES)
    for moment in schedule.moments(stop, every=None):
        ledger.record(moment.events)
    totals = ledger.totals(moment.time, schedule.unfinished(moment.time))
    return {"method": name, "threshold": work.pace.threshold, "stopped_by": moment.stop, **totals}
