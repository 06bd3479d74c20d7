"""A run on real processes and the real clock."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.summaries import agree
from fedjax_ssp.errors import InputError
from fedjax_ssp.executors.local_server import LocalServer
from fedjax_ssp.fleet.measured import Speeds
from fedjax_ssp.fleet.synthetic import synthetic_fleet
from fedjax_ssp.fleet.tables import Site, read_fleet
from fedjax_ssp.loop import Course, Row
from fedjax_ssp.realtime.dispatcher import Dispatcher
from fedjax_ssp.realtime.pool import WorkerPool
from fedjax_ssp.realtime.scorer import DeviceScorer, Poll
from fedjax_ssp.scoring.scorer import LocalScorer
from fedjax_ssp.setup.experiment import Experiment, UserCode, assemble, find_pace
from fedjax_ssp.setup.federation import Federation, resolve, with_hours
from fedjax_ssp.simulate import Moment, Player, limit_reached
from fedjax_ssp.timing.events import NANOSECONDS, nanoseconds
from fedjax_ssp.timing.fleet import Fleet

MEASURED_FLEET = "measured_fleet.csv"
# Signals, time-outs and evaluations are noticed at least this often.
_LONGEST_WAIT = NANOSECONDS // 20
_log = logging.getLogger(__name__)


@contextmanager
def with_imitated_devices(experiment: Experiment) -> Iterator["RealRun"]:
    with WorkerPool(experiment.config, experiment.federation.names, None, own_loss=False) as pool:
        yield RealRun(experiment, pool)


@contextmanager
def with_own_files(config: Config, sites: dict[str, Site], own: UserCode) -> Iterator["RealRun"]:
    pace, names = find_pace(config, own), list(sites)
    if pace.judge == "server":
        raise InputError("method.judge: the server has no examples to judge on when the devices keep their own files")
    if config.data.devices not in (None, len(names)):
        raise InputError(f"data.devices: is {config.data.devices}, but {config.fleet.table} names {len(names)}")
    standardise = config.data.standardise
    config = resolve(config, pace, len(names), standardise=False)
    config = with_keys(config, {"data.standardise": standardise})
    fleet = with_hours(_fleet(config, sites), config, names)
    with WorkerPool(config, names, list(sites.values()), own_loss=bool(own.loss or config.model.loss)) as pool:
        dataset, data = agree(pool.survey(), config.data)
        yield RealRun(assemble(Federation(config, names, fleet, data), dataset, own), pool, config.eval.every is None)


def _fleet(config: Config, sites: dict[str, Site]) -> Fleet:
    if all(site.imitated for site in sites.values()):
        return read_fleet(Path(config.fleet.table or ""), list(sites))[0]
    return synthetic_fleet(Config(fleet={"spread": 1}).fleet, len(sites))  # the speeds are yet to be measured


class RealRun(Course):
    def __init__(self, experiment: Experiment, pool: WorkerPool, measure_grid: bool = False) -> None:
        task, work, data = experiment.task, experiment.workload, experiment.federation.data
        _log.info("Starting %d devices.", len(work.sizes))
        server = LocalServer(task, experiment.shapes, data.validation)
        server.rehearse()
        pool.train_with(task, experiment.shapes, data)
        step_time = np.maximum(pool.step_time, np.array(work.step_time) * pool.imitates).tolist()
        imitated = experiment.federation.fleet.latency_seconds * NANOSECONDS * pool.imitates
        self._speeds = Speeds(step_time, [pool.round_trip(at) / 2 + more for at, more in enumerate(imitated.tolist())])
        if not pool.imitates:
            experiment = _with_measured_speeds(experiment, step_time, measure_grid)
        player = Player(server, work.sizes, lambda _: 0)
        self._dispatcher = Dispatcher(
            experiment.config, task.pace, experiment.workload, pool, server, self._speeds, player.play
        )
        self._polls: deque[tuple[Row, Poll]] = deque()
        self._on_devices = DeviceScorer(pool, server, self._dispatcher, task) if pool.sites else None
        super().__init__(experiment, server, self._dispatcher, self._on_devices or LocalScorer(experiment, server))
        self.scorer.means(None)  # compiles

    def _moments(self) -> Iterator[Moment]:
        stop, every = self.config.stop, nanoseconds(self.config.eval.every or 1)
        limit = nanoseconds(stop.time) if stop.time else float("inf")
        while True:
            due = (self.time // every + 1) * every
            events = self._dispatcher.step(int(min(due, limit, self.time + _LONGEST_WAIT)))
            now = self._dispatcher.now
            reason = limit_reached(stop, now, self._dispatcher.coordinator.updates)
            yield Moment(now, events, now >= due, reason or ("deserted" if self._dispatcher.deserted else None))

    def _evaluations(self, moment: Moment) -> list[Row]:
        if not self._on_devices:
            return super()._evaluations(moment)
        if moment.evaluate:
            self._polls.append((self._counters(), self._on_devices.ask()))
        rows = []
        while self._polls and self._polls[0][1].is_over(wait=moment.stop is not None):
            row, poll = self._polls.popleft()
            rows.append(row | poll.means())
        return rows

    def totals(self) -> dict[str, Any]:
        return super().totals() | {"step_seconds": self._speeds.step_seconds()}

    def extra_files(self) -> dict[str, str]:
        return {MEASURED_FLEET: self._speeds.table(self.experiment.federation.names, self.ledger.message_bytes)}


def _with_measured_speeds(experiment: Experiment, step_time: list[int], measure_grid: bool) -> Experiment:
    work = replace(experiment.workload, step_time=step_time)
    work, task = work.with_filled_round() if experiment.task.pace.fill_round else work, experiment.task
    if measure_grid:
        task = replace(task, config=with_keys(task.config, {"eval.every": max(1, work.slowest_job() / NANOSECONDS)}))
    return replace(experiment, workload=work, task=task)
