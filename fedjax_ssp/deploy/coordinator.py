"""The coordinator of a run on the real clock. It is given a pool of workers, and a way to take their updates in."""

import functools
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.core.conflicts import Claim
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.text.corpus import with_task
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.intake import Intake
from fedjax_ssp.deploy.measuring import Measured, measure
from fedjax_ssp.deploy.messages import Finish
from fedjax_ssp.deploy.pool import START_SECONDS, TrainingPool, WorkerPool
from fedjax_ssp.deploy.scorer import DeviceScorer, SiteTrainerScorer
from fedjax_ssp.deploy.worker import Worker, WorkerOptions
from fedjax_ssp.errors import InputError
from fedjax_ssp.fleet.measured import Speeds
from fedjax_ssp.fleet.synthetic import synthetic_fleet
from fedjax_ssp.fleet.tables import DeviceLocation, read_fleet
from fedjax_ssp.net import ray_cluster, wire
from fedjax_ssp.net.threads import ThreadTransport
from fedjax_ssp.net.transport import EndpointFactory, Transport
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.run.part import RunPart
from fedjax_ssp.run.state import Run
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.scoring.scorer import LocalScorer
from fedjax_ssp.setup.defaults import automatic_keys
from fedjax_ssp.setup.experiment import Experiment, assemble, choose_method
from fedjax_ssp.setup.faults import warn_about_real_devices
from fedjax_ssp.setup.federation import Federation, resolve, with_hours
from fedjax_ssp.setup.fitting import Earlier, fitted, legacy_encoding
from fedjax_ssp.setup.idle_data_keys import NOT_FOR_OWN_FILES, idle_data_keys
from fedjax_ssp.setup.idle_keys import idle_in_training, refuse_idle_keys, refuse_keys
from fedjax_ssp.setup.stop import with_default_stop
from fedjax_ssp.setup.trainers import Trainers
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.setup.validation import for_kind_of_data
from fedjax_ssp.storage.folder import RunFolder

_WORKER_BYTES = {"ray": 400e6, "threads": 50e6}
_OWN_FILES = Claim(
    "fleet.table",
    "a file for each device",
    rules_out={
        "accounts": "these keep none. Use serve and join, or the simulator",
        "server examples": "the devices keep their own files",
    },
)
_log = logging.getLogger(__name__)


@contextmanager
def with_imitated_devices(experiment: Experiment, out: Path | None) -> Iterator[Run]:
    """Yield a run whose devices get their examples from the coordinator, and keep to the simulated speeds."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(out).device_state if out else Path(scratch)
        with _workers(
            experiment.config, experiment.user_code, WorkerOptions(folder), experiment.federation.names, None
        ) as pool:
            yield coordinate(measure(experiment, pool), pool, Intake(), folder)


@contextmanager
def with_own_files(
    config: Config, sites: dict[str, DeviceLocation], user_code: UserCode, earlier: Earlier
) -> Iterator[Run]:
    """Yield a run whose devices each read the file that the fleet table names."""
    names = list(sites)
    refuse_keys(config, NOT_FOR_OWN_FILES, earlier)
    if config.data.devices not in (None, len(names)):
        raise InputError(f"data.devices: is {config.data.devices}, but {config.fleet.table} names {len(names)}")
    as_given, config = config, for_own_files(config, len(names), user_code, earlier)
    user_code.refuse_conflicts(config, _OWN_FILES)
    if all(site.imitated for site in sites.values()):
        fleet = read_fleet(Path(config.fleet.table or ""), names, skips_others=True)[0]
    else:
        refuse_keys(config, {"fleet.jitter": "these devices work at their own speeds"}, earlier)
        fleet = unmeasured_fleet(len(names))
    fleet = with_hours(fleet, config, names)
    for_one_file = with_keys(config, {"runtime.sites": []})
    saved = legacy_encoding(earlier)
    with _workers(for_one_file, user_code, WorkerOptions(), names, list(sites.values()), saved) as pool:
        agreeing = functools.partial(agree, pool.survey(), config.data, None)
        dataset, data = fitted(agreeing, config, user_code, saved.fields() if saved else {})
        data = replace(data, flows=dict(zip(names, data.flows.values(), strict=False)))  # by name, and not by file
        log_columns(data.encoding)
        experiment = without_examples(Federation(config, names, fleet, data), dataset, user_code)
        refuse_idle_keys(experiment, earlier)
        measured = measure(experiment, pool, config)
        if not earlier and (refitted := measured.config_for_links(as_given, config)):
            experiment = without_examples(Federation(refitted, names, fleet, data), dataset, user_code)
            measured = measure(experiment, pool, refitted)
        yield coordinate(measured, pool, Intake())


def for_own_files(config: Config, devices: int, user_code: UserCode, earlier: Earlier) -> Config:
    """Resolve the config of a run whose coordinator sees no data."""
    config, pace = choose_method(with_task(config, has_source=False), user_code, earlier)
    if earlier:  # these followed speeds and sizes that need not be the same again
        began_with = {key: earlier["keys"].get(key) for key in automatic_keys(config)}
        config = with_keys(config, {key: value for key, value in began_with.items() if value})
    warn_about_real_devices(config)
    refuse_keys(config, idle_in_training(config, user_code), earlier)
    return resolve(config, pace, devices, is_table=None)


def unmeasured_fleet(devices: int) -> Fleet:
    """Return a fleet of equal devices, which stands in until their speeds have been measured."""
    return synthetic_fleet(Config(fleet={"spread": 1}).fleet, devices)


def without_examples(
    federation: Federation, stand_in: Dataset, user_code: UserCode, trainers: Trainers | None = None
) -> Experiment:
    """Assemble an experiment from a data set that has the right shapes, but none of the devices' examples."""
    config = with_default_stop(for_kind_of_data(federation.config, stand_in.is_table), stand_in.is_table)
    federation = replace(federation, config=config, idle_data_keys=idle_data_keys(config, stand_in))
    experiment = assemble(federation, stand_in, user_code, Cache(), trainers=trainers)
    if whole_set := experiment.task.objective.whole_set:
        raise InputError(f"model.metrics: {whole_set[0]} needs all test rows in one place, but the devices keep theirs")
    return experiment


@contextmanager
def _workers(
    config: Config,
    user_code: UserCode,
    options: WorkerOptions,
    names: Sequence[str | int],
    sites: list[DeviceLocation] | None,
    earlier: Encoding | None = None,
) -> Iterator[WorkerPool]:
    each = _WORKER_BYTES[config.runtime.engine]
    if not config.runtime.address and len(names) * each > psutil.virtual_memory().total:
        raise InputError(
            f"data.devices: this machine lacks the memory for {len(names):,} workers of {each / 1e6:.0f} MB"
        )
    with ExitStack() as stack:
        # The start comes from the coordinator, so the user's parameters need not travel with the code.
        transport = _transport(
            config, functools.partial(Worker, config, user_code._replace(params=None), options), sites, stack
        )
        stack.callback(transport.close)
        pool = WorkerPool(transport, names, sites, earlier)
        pool.start()
        for device in range(len(names)):
            stack.callback(pool.dismiss, device)
        yield pool


def _transport(
    config: Config, make_worker: EndpointFactory, sites: list[DeviceLocation] | None, stack: ExitStack
) -> Transport:
    if config.runtime.engine == "threads":
        return ThreadTransport(make_worker)
    stack.enter_context(ray_cluster.session(config.runtime.address))
    from fedjax_ssp.net.ray_actors import RayTransport  # needs Ray

    nodes = [site.node for site in sites] if sites and config.runtime.address else None
    if missing := ", ".join(sorted({node for node in nodes or () if not ray_cluster.find_node(node)})):
        present = ", ".join(ray_cluster.node_names())
        raise InputError(f"{config.fleet.table}: the cluster has no node {missing}, only {present}")
    return RayTransport(make_worker, nodes)


def coordinate(
    measured: Measured,
    pool: TrainingPool,
    intake: Intake,
    folder: Path | None = None,
    pauses_after_commits: bool = False,
) -> Run[Dispatcher]:
    """Return the run of devices that are ready."""
    experiment, speeds, _ = measured
    clock = Dispatcher(experiment, pool, speeds, intake, folder, pauses_after_commits)
    on_devices = SiteTrainerScorer if experiment.trainers else DeviceScorer
    scorer = on_devices(pool, clock, experiment) if pool.have_own_files else LocalScorer(experiment, clock.executor)
    scorer.start({}, None)  # compiles
    scorer.finished(wait=True)
    run = Run(experiment, clock, clock.executor, scorer)
    run.parts.append(_MeasuredSpeeds(experiment, speeds))
    if isinstance(pool, WorkerPool) and pool.have_own_files and experiment.task.start.has_personal_weights:
        run.parts.append(_OwnModels(pool, clock))
    return run


class _MeasuredSpeeds(RunPart):
    def __init__(self, experiment: Experiment, speeds: Speeds) -> None:
        self._experiment = experiment
        self._speeds = speeds

    def summary(self, time: int) -> dict[str, Any]:
        return {"step_seconds": self._speeds.step_seconds()}

    def files(self) -> dict[str, str]:
        work = self._experiment.workload
        sent = work.message_bytes
        names = {
            device: str(name) for device, name in enumerate(self._experiment.federation.names) if work.sizes[device]
        }
        return {"measured_fleet.csv": self._speeds.table(names, (sent.difference or sent.download, sent.upload))}


class _OwnModels(RunPart):
    """A device with a file of its own sends no weights that are its alone, so each keeps a whole model."""

    def __init__(self, pool: WorkerPool, clock: Dispatcher) -> None:
        self._pool = pool
        self._executor = clock.executor
        self._paths: dict[str, str] = {}

    def finish(self) -> None:
        pool = self._pool
        model = wire.arrays(self._executor.model().shared_part())
        for device, record in enumerate(pool.records):
            if not pool.is_ready(device):
                _log.warning("%s is away, and keeps no model. The same command asks it again.", pool.describe(device))
                continue
            name = str(record.name)
            call = pool.calls.ask(device, Finish(model, self._executor.acknowledgement(device), name), START_SECONDS)
            pool.calls.wait_for([call])
            if call.answer:
                self._paths[name] = call.answer.path
                _log.info("%s keeps its own model in %s.", pool.describe(device), call.answer.path)
            elif call.failure:
                _log.warning("%s could not keep its own model: %s", pool.describe(device), call.failure.cause)

    def summary(self, time: int) -> dict[str, Any]:
        return {"own_models": self._paths}
