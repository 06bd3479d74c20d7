"""The straight line from a config to a run: data, fleet, model, method, timing."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.core.shapes import Shapes, find_shapes
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.dataset import TOKEN_FORMS, Dataset, Examples
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.sources.text.corpus import with_task
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.features import FEATURES, Plans
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.objective import Objective
from fedjax_ssp.schedule.lifecycle import Lifecycle
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.setup.defaults import spans_in_seconds, with_method_defaults
from fedjax_ssp.setup.federation import Federation, find_sites, make_federation
from fedjax_ssp.setup.fitting import Earlier, fitted, older_encoding
from fedjax_ssp.setup.limits import refuse_endless_logs
from fedjax_ssp.setup.numbers import numbers_of
from fedjax_ssp.setup.optimizer import LocalOptimizer
from fedjax_ssp.setup.own_share import share_out, tables_to_share
from fedjax_ssp.setup.revisions import with_revisions
from fedjax_ssp.setup.task import make_task, sent_bytes, with_sharding
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.setup.workload import make_workload
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.simulate.layout import devices_of_this_host


@dataclass(frozen=True)
class Experiment:
    federation: Federation
    data_digest: Callable[[], str | None]  # None if this host has not read it all
    own: UserCode
    network: Network
    task: Task[Objective]
    workload: Workload
    shapes: Shapes
    file_digests: list[str]
    plans: Plans
    lines_left_out: dict[str, int]  # as in `Dataset`
    documents: int | None

    @property
    def config(self) -> Config:
        return self.federation.config

    def with_config(self, config: Config) -> "Experiment":
        """Only for keys that no compiled program holds."""
        task = replace(self.task, numbers=numbers_of(config, self.task.numbers.by_device))
        return replace(self, federation=replace(self.federation, config=config), task=task)

    def run_parts(self, clock: Lifecycle, executor: Executor) -> list[RunPart]:
        return [part for plan in self.plans.values() for part in plan.run_parts(clock, executor)]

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
    reuse: Cache | None = None,
    earlier: Earlier = None,
    kept: dict[str, Any] | None = None,
) -> Experiment:
    """Calls that share `reuse` must have the same data and `own`. `kept` are fields that the encoding must have."""
    if find_sites(config):
        raise InputError("runtime.engine: only train reaches the devices' own files; simulate from measured_fleet.csv")
    if given is None:
        config = with_task(config)
    elif isinstance(given, Dataset) and given.form in TOKEN_FORMS:
        config = with_keys(config, {"data.task": "next_token"})
    config, pace = choose_method(config, own, earlier)
    saved, reuse = older_encoding(earlier), reuse or Cache()
    if given is None and (files := tables_to_share(config, pace)):
        federation, stand_in = share_out(config, files, pace, own, saved)
        return assemble(federation, stand_in, own, reuse)
    dataset = find_data(given, config, saved)

    def build(fields: dict[str, Any]) -> tuple[Federation, FederatedData]:
        federation = make_federation(config, dataset, pace, own.has_loss(config), reuse, fields)
        return federation, federation.data

    with blaming("data.source: differs from the run's") if dataset.reads_literally else nullcontext():
        federation, _ = fitted(build, config, own, kept or dataset.settled)
    return assemble(federation, dataset, own, reuse)


def choose_method(config: Config, own: UserCode, earlier: Earlier) -> tuple[Config, Pace]:
    own.refuse_wrong_types()
    config = with_method_defaults(with_revisions(config, earlier), own, earlier)
    pace = own.pace(config)
    own.refuse_conflicts(config)
    for key in (key for key in ("family", "ridge", "reference", "missing_values") if getattr(config.model, key)):
        raise InputError(f"model.{key}: is for method.name = newton")
    return with_keys(config, {"method.name": own.method_name()}) if own.method else config, pace


def assemble(federation: Federation, dataset: Dataset, own: UserCode, reuse: Cache) -> Experiment:
    config, data = federation.config, federation.data
    for one in FEATURES:
        data = one.with_disclosed_sizes(config, data)
    plans = {one.name: one.plan(config, federation.names, data) for one in FEATURES}
    network, task = make_task(config, data.encoding, own, plans, reuse, data.reader)
    with blaming("model: a training step fails with this model, loss, optimiser and method"):
        shapes = task.compiled("shapes", None, lambda: find_shapes(task, data.x, data.y))
        sent = task.compiled("bytes", None, lambda: sent_bytes(config, task, shapes))

    if network.given_sharding and "accelerators_per_device" not in config.runtime.model_fields_set:
        config = with_keys(config, {"runtime.accelerators_per_device": network.given_sharding.mesh.size})
    if config.runtime.engine == "simulator":
        task = with_sharding(task, config, network)

    workload = make_workload(
        config, task.pace, task.extra_work.timing, federation.fleet, data.public_sizes.tolist(), sent
    )
    if capping := next((plan for plan in plans.values() if plan.caps), None):
        workload = replace(workload, caps=capping.caps, out_of_budget=capping.stop)
    if config.method.offer_every == "auto":
        workload = workload.with_fitted_extra_jobs()
        config = with_keys(config, {"method.offer_every": workload.hold.extra_job_steps})
    refuse_endless_logs(config, workload)
    fewest_steps = min(filter(None, workload.steps), default=1)
    LocalOptimizer(config.local, own.optimizer).refuse_idle(task.start.trained, fewest_steps)

    digest: Callable[[], str | None] = dataset.digest
    if jax.process_count() > 1 and dataset.files.stand_in_for:  # it only stands in for the hosts' files
        digest = type(None)
    elif jax.process_count() > 1:
        # Nothing may keep hold of the whole data set.
        data, digest = data.only(devices_of_this_host(workload.step_time)), partial(str, digest())
    federation = replace(federation, data=data)
    experiment = Experiment(
        federation,
        digest,
        own,
        network,
        task,
        workload,
        shapes,
        dataset.files.digests,
        plans,
        dataset.text.lines_left_out,
        dataset.text.documents,
    )
    return experiment.with_config(with_keys(config, spans_in_seconds(config, workload.slowest_job())))
