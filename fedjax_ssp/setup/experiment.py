"""The straight line from a config to a run: data, fleet, model, method, timing."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.core.method import sends_extra_work
from fedjax_ssp.core.shapes import Shapes, find_shapes, message_bytes
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.frames import Frames
from fedjax_ssp.data.sources import find_data
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.methods import METHODS
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.network import Network, with_values
from fedjax_ssp.reuse import Reuse
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.workload import Workload, make_workload
from fedjax_ssp.setup.conflicts import refuse_idle_guards
from fedjax_ssp.setup.defaults import spans_in_seconds, with_method_defaults
from fedjax_ssp.setup.federation import Federation, find_sites, make_federation
from fedjax_ssp.setup.fitting import Earlier, fitted, format_2_encoding
from fedjax_ssp.setup.limits import refuse_endless_logs
from fedjax_ssp.setup.objective import make_objective, with_scores
from fedjax_ssp.setup.optimizer import local_momentum, refuse_idle_optimizer
from fedjax_ssp.setup.own_share import share_out, tables_to_share
from fedjax_ssp.setup.privacy import budgets, refuse_coarse_rounding, spent_at_start, with_noised_counts
from fedjax_ssp.setup.privacy_conflicts import refuse_for_fleet_and_model
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.simulate.layout import devices_of_this_host
from fedjax_ssp.storage.saved_model import read_model
from fedjax_ssp.transforms.faults import choose_faulty
from fedjax_ssp.transforms.privacy.dp_sgd import sampling_of


@dataclass(frozen=True)
class Experiment:
    federation: Federation
    data_digest: Callable[[], str | None]  # None if this host has not read it all
    own: UserCode
    network: Network
    task: Task
    workload: Workload
    shapes: Shapes
    file_digests: list[str]

    @property
    def config(self) -> Config:
        return self.task.config

    def from_python(self) -> list[str]:
        given = [name for name, value in self.own._asdict().items() if value is not None]
        return ["data", *given] if self.federation.from_arrays else given

    @property
    def evaluated(self) -> Examples:
        data = self.federation.data
        return data.validation if data.validation and self.config.eval.split == "validation" else data.test


def prepare(
    config: Config,
    given: Dataset | Frames | None,
    own: UserCode,
    reuse: Reuse | None = None,
    earlier: Earlier = None,
    kept: dict[str, Any] | None = None,
) -> Experiment:
    """Calls that share `reuse` must have the same data and `own`. `kept` are fields that the encoding must have."""
    if find_sites(config):
        raise InputError("runtime.engine: only train reaches the devices' own files; simulate from measured_fleet.csv")
    config, pace = choose_method(config, own, earlier)
    saved, reuse = format_2_encoding(earlier), reuse or Reuse()
    if given is None and (files := tables_to_share(config, pace)):
        federation, stand_in = share_out(config, files, pace, own, saved)
        return assemble(federation, stand_in, own, reuse, earlier)
    dataset = find_data(given, config, saved)

    def build(fields: dict[str, Any]) -> tuple[Federation, FederatedData]:
        federation = make_federation(config, dataset, pace, own.has_loss(config), reuse, fields)
        return federation, federation.data

    with blaming("data.source: differs from the run's") if dataset.is_format_2 else nullcontext():
        federation, _ = fitted(build, config, own, kept or dataset.settled)
    return assemble(federation, dataset, own, reuse, earlier)


def choose_method(config: Config, own: UserCode, earlier: Earlier) -> tuple[Config, Pace]:
    own.refuse_wrong_types()
    config = with_method_defaults(config, own, earlier)
    pace = own.pace(config)
    own.refuse_conflicts(config)
    return with_keys(config, {"method.name": own.method_name()}) if own.method else config, pace


def assemble(federation: Federation, dataset: Dataset, own: UserCode, reuse: Reuse, earlier: Earlier) -> Experiment:
    config, data = federation.config, with_noised_counts(federation.config, federation.data)
    faulty = choose_faulty(config.faults, federation.names, config.seed)
    if faulty and config.faults.kind == "labels" and not data.encoding.classes:
        raise InputError("faults.kind: labels moves each label to the next class, but this data has no classes")
    format_1 = earlier is not None and earlier["format_version"] == 1
    network, task = make_task(config, data.encoding, own, format_1, faulty, reuse)
    sizes, spent = data.public_sizes.tolist(), spent_at_start(config, data.encoding.is_format_2)
    mechanisms, caps = budgets(config, sizes, spent)
    sampling = None if data.told_sizes is None else sampling_of(data.sizes, data.told_sizes, data.people)
    task = replace(task, mechanisms=mechanisms, spent_at_start=spent, sampling=sampling)
    with blaming("model: a training step fails with this model, loss, optimiser and method"):
        shapes = task.compiled("shapes", None, lambda: find_shapes(task, data.x, data.y))
        sent = task.compiled("bytes", None, lambda: message_bytes(task, shapes))
    workload = make_workload(config, task.pace, task.hold_timing(), federation.fleet, sizes, sent)
    workload = replace(workload, caps=caps)
    refuse_endless_logs(config, workload)
    refuse_coarse_rounding(task)
    refuse_idle_optimizer(task, min(filter(None, workload.steps), default=1))
    config = with_keys(config, spans_in_seconds(config, workload.slowest_job()))
    digest: Callable[[], str | None] = dataset.digest
    if jax.process_count() > 1 and dataset.digests:  # it only stands in for the hosts' files
        digest = type(None)
    elif jax.process_count() > 1:
        # Nothing may keep hold of the whole data set.
        data, digest = data.only(devices_of_this_host(workload.step_time)), partial(str, digest())
    federation, task = replace(federation, config=config, data=data), replace(task, config=config)
    return Experiment(federation, digest, own, network, task, workload, shapes, dataset.file_digests)


def make_task(
    config: Config, encoding: Encoding, own: UserCode, format_1: bool, faulty: tuple[int, ...], reuse: Reuse
) -> tuple[Network, Task]:
    """It needs no examples, so a real device builds the same task for itself."""
    key = (config.model.model_dump_json(), config.data.model_dump_json(), config.seed, repr(encoding))
    network = reuse("network", key, lambda: _started(build_network(config, encoding, own.model), config, own))
    objective = with_scores(reuse("objective", key, lambda: make_objective(config, encoding, network, own)), config)
    objective = replace(objective, encoding=replace(encoding, cutoff=objective.encoding.cutoff))
    objective = replace(objective, trains_in_bfloat16=config.local.precision == "bfloat16")
    task = Task(config, objective, network.start, own.method_factory(config), own.pace(config), own.optimizer)
    refuse_for_fleet_and_model(config, task.make_method(config.method), task.has_statistics)
    refuse_idle_guards(config, task.make_method(config.method))
    with blaming("optimizer: expected an optax optimiser, or a function from a learning rate to one"):
        task = replace(task, momentum=local_momentum(task), format_1_messages=format_1, faulty=faulty)
    if task.takes_extra_steps and config.method.name not in METHODS:
        with blaming("method: its send fails"):
            task = replace(task, sends_extra_work=sends_extra_work(task.method(), network.start.params))
    return network, replace(task, compiled=reuse("compiled", task.program_key(), Reuse))


def _started(network: Network, config: Config, own: UserCode) -> Network:
    if own.params is not None:
        return network._replace(start=with_values(network.start, own.params, "params"))
    if config.model.start_from:
        saved = read_model(Path(config.model.start_from))
        return network._replace(start=with_values(network.start, saved, "model.start_from"))
    return network
