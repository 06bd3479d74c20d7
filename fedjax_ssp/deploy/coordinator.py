"""Sets up a run on the real clock."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.fleet.measured import Speeds
from fedjax_ssp.data.fleet.synthetic import synthetic_fleet
from fedjax_ssp.data.fleet.tables import Site, read_fleet
from fedjax_ssp.data.summaries import agree
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.pool import WorkerPool
from fedjax_ssp.deploy.scorer import DeviceScorer
from fedjax_ssp.deploy.worker import Worker
from fedjax_ssp.errors import InputError
from fedjax_ssp.net import ray_cluster
from fedjax_ssp.net.threads import ThreadTransport
from fedjax_ssp.net.transport import EndpointFactory, Transport
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.reuse import Reuse
from fedjax_ssp.run import Run
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.scoring.scorer import LocalScorer
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.defaults import spans_in_seconds
from fedjax_ssp.setup.experiment import Experiment, assemble, choose_method
from fedjax_ssp.setup.federation import Federation, resolve, with_hours
from fedjax_ssp.setup.fitting import Earlier, fitted, format_2_encoding
from fedjax_ssp.setup.user_code import UserCode

_WORKER_BYTES = {"ray": 400e6, "threads": 50e6}
_log = logging.getLogger(__name__)


@contextmanager
def with_imitated_devices(experiment: Experiment) -> Iterator["RealRun"]:
    with _workers(experiment.config, experiment.own, experiment.federation.names, None) as pool:
        yield RealRun(experiment, pool)


@contextmanager
def with_own_files(config: Config, sites: dict[str, Site], own: UserCode, earlier: Earlier) -> Iterator["RealRun"]:
    names = list(sites)
    if config.data.test:
        raise InputError("data.test: devices that keep their own files are scored on rows that they hold out")
    if config.data.devices not in (None, len(names)):
        raise InputError(f"data.devices: is {config.data.devices}, but {config.fleet.table} names {len(names)}")
    if config.privacy.level or config.privacy.secure_sum:
        key = "privacy.level" if config.privacy.level else "privacy.secure_sum"
        raise InputError(f"{key}: these devices keep no account and no mask. Use serve and join, or the simulator.")
    config = for_own_files(config, len(names), own, earlier)
    if all(site.imitated for site in sites.values()):
        fleet = read_fleet(Path(config.fleet.table or ""), names)[0]
    else:
        fleet = unmeasured_fleet(len(names))
    fleet = with_hours(fleet, config, names)
    with _workers(config, own, names, list(sites.values())) as pool:
        pool.earlier = saved = format_2_encoding(earlier)
        agreeing = functools.partial(agree, pool.survey(), config.data, None)
        dataset, data = fitted(agreeing, config, own, vars(saved) if saved else {})
        log_columns(data.encoding)
        yield RealRun(without_examples(Federation(config, names, fleet, data), dataset, own, earlier), pool, config)


def for_own_files(config: Config, devices: int, own: UserCode, earlier: Earlier) -> Config:
    config, pace = choose_method(config, own, earlier)
    if earlier and config.method.average == "auto":  # it was measured, and would not be the same again
        config = with_keys(config, {"method.average": earlier["keys"].get("method.average") or "auto"})
    if pace.needs_validation_set:
        raise InputError("method.judge: the server has no examples to judge on when the devices keep their own files")
    if config.faults.devices:
        _log.warning(
            "faults.devices: real devices will spoil their updates on purpose. Set it to 0 unless this is a test."
        )
    return with_keys(resolve(config, pace, devices, standardise=False), {"data.standardise": config.data.standardise})


def unmeasured_fleet(devices: int) -> Fleet:
    return synthetic_fleet(Config(fleet={"spread": 1}).fleet, devices)


def without_examples(federation: Federation, stand_in: Dataset, own: UserCode, earlier: Earlier) -> Experiment:
    experiment = assemble(federation, stand_in, own, Reuse(), earlier)
    if whole_set := experiment.task.objective.whole_set:
        raise InputError(f"model.metrics: {whole_set[0]} needs all test rows in one place, but the devices keep theirs")
    return experiment


@contextmanager
def _workers(
    config: Config, own: UserCode, names: Sequence[str | int], sites: list[Site] | None
) -> Iterator[WorkerPool]:
    each = _WORKER_BYTES[config.runtime.engine]
    if not config.runtime.address and len(names) * each > psutil.virtual_memory().total:
        raise InputError(
            f"data.devices: this machine lacks the memory for {len(names):,} workers of {each / 1e6:.0f} MB"
        )
    with ExitStack() as stack:
        # The start comes from the coordinator, so the user's parameters need not travel with the code.
        transport = _transport(config, functools.partial(Worker, config, own._replace(params=None)), sites, stack)
        stack.callback(transport.close)
        pool = WorkerPool(transport, names, sites)
        pool.start()
        for device in range(len(names)):
            stack.callback(pool.dismiss, device)
        yield pool


def _transport(config: Config, make_worker: EndpointFactory, sites: list[Site] | None, stack: ExitStack) -> Transport:
    if config.runtime.engine == "threads":
        return ThreadTransport(make_worker)
    stack.enter_context(ray_cluster.session(config.runtime.address))
    from fedjax_ssp.net.ray_actors import RayTransport  # needs Ray

    nodes = [site.node for site in sites] if sites and config.runtime.address else None
    if missing := ", ".join(sorted({node for node in nodes or () if not ray_cluster.find_node(node)})):
        present = ", ".join(ray_cluster.node_names())
        raise InputError(f"{config.fleet.table}: the cluster has no node {missing}, only {present}")
    return RayTransport(make_worker, nodes)


class RealRun(Run):
    def __init__(self, experiment: Experiment, pool: WorkerPool, as_given: Config | None = None) -> None:
        """The spans of time that `as_given` leaves open are set from the devices' measured speeds."""
        work, fleet = experiment.workload, experiment.federation.fleet

        pretrained = experiment.network.pretrained
        measured = pool.prepare(experiment.task, experiment.federation.data, pretrained and pretrained.digest)
        step_time = np.maximum(measured, np.array(work.step_time) * pool.imitates).tolist()
        imitated = (fleet.latency_seconds * NANOSECONDS * pool.imitates).tolist()
        self._speeds = Speeds(step_time, [pool.round_trip(at) / 2 + more for at, more in enumerate(imitated)])
        if not pool.imitates:
            experiment = replace(experiment, workload=replace(work, step_time=step_time).with_filled_round())
            if as_given:
                keys = spans_in_seconds(as_given, experiment.workload.slowest_job())
                keys |= {"eval.every": max(1, keys["eval.every"])} if as_given.eval.every is None else {}
                experiment = replace(
                    experiment, task=replace(experiment.task, config=with_keys(experiment.config, keys))
                )
        clock = self._make_clock(experiment, pool)
        scorer = (
            DeviceScorer(pool, clock, experiment.task)
            if pool.have_own_files
            else LocalScorer(experiment, clock.executor)
        )
        scorer.start({}, None)  # compiles
        scorer.finished(wait=True)
        super().__init__(experiment, clock, clock.executor, scorer)

    def _make_clock(self, experiment: Experiment, pool: WorkerPool) -> Dispatcher:
        return Dispatcher(experiment, pool, self._speeds)

    def summary(self, stopped_by: str, wall_seconds: float, last: Row) -> dict[str, Any]:
        return super().summary(stopped_by, wall_seconds, last) | {"step_seconds": self._speeds.step_seconds()}

    def more_files(self) -> dict[str, str]:
        sent = self.ledger.message_bytes
        names, sizes = list(map(str, self.experiment.federation.names)), self.experiment.workload.sizes
        table = self._speeds.table(
            {at: name for at, name in enumerate(names) if sizes[at]}, (sent.difference or sent.download, sent.upload)
        )
        return super().more_files() | {"measured_fleet.csv": table}
