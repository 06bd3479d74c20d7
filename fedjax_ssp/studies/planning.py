"""Timing alone: what a fleet would do under each threshold, with no training."""

import logging
from collections.abc import Sequence
from typing import Any

from fedjax_ssp.config import StopConfig, with_keys
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.federation import DEFAULT_UPDATES, resolve
from fedjax_ssp.simulate import moments
from fedjax_ssp.timing.ledger import Ledger
from fedjax_ssp.timing.pace import Pace
from fedjax_ssp.timing.schedule import Schedule
from fedjax_ssp.timing.workload import make_workload

_USUAL_THRESHOLDS = (1, 2, 3, 4, 8)
_log = logging.getLogger(__name__)


def plan(experiment: Experiment, thresholds: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """Return a row for each threshold; under a method with extra steps, also one in which held devices wait."""
    rows = _rows(experiment, thresholds)
    if experiment.config.stop.accuracy is not None:
        _log.warning("Nothing is trained, so these figures ignore stop.accuracy.")
    if deserted := sum(row["stopped_by"] == "deserted" for row in rows):
        _log.warning("%d of the %d rows end early, when the last device leaves for good.", deserted, len(rows))
    return rows


def _rows(experiment: Experiment, thresholds: Sequence[int] | None) -> list[dict[str, Any]]:
    config, pace, work = experiment.config, experiment.task.pace, experiment.workload
    if pace.threshold is None:
        return [_timing(experiment, config.method.name, pace)]
    rows = []
    for threshold in thresholds or sorted({*_USUAL_THRESHOLDS, pace.threshold}):
        if thresholds:
            resolve(
                with_keys(config, {"method.threshold": threshold}),
                pace._replace(threshold=threshold),
                len(work.sizes),
                False,
            )
        elif work.slots < len(work.sizes) and threshold >= (config.fleet.turn or 1):
            continue
        rows.append(_timing(experiment, config.method.name, pace._replace(threshold=threshold)))
        if pace.max_extra_steps:
            rows.append(_timing(experiment, "ssp", Pace(threshold=threshold)))
    return rows


def _timing(experiment: Experiment, name: str, pace: Pace) -> dict[str, Any]:
    config, sizes = experiment.config, experiment.workload.sizes
    work = make_workload(config, pace, experiment.federation.fleet, sizes, experiment.task.start.nbytes())
    schedule, ledger = Schedule(config, pace, work), Ledger(len(sizes), work.message_bytes)
    stop = config.stop if config.stop.time or config.stop.updates else StopConfig(updates=DEFAULT_UPDATES)
    for moment in moments(schedule, stop, every=None):
        ledger.record(moment.events)
    totals = ledger.totals(moment.time, schedule.unfinished(moment.time))
    return {"method": name, "threshold": pace.threshold, "stopped_by": moment.stop, **totals}
