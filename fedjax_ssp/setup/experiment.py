"""Builds an experiment from a config, in this order: the method, the data, the fleet, the model and the timing."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import KEYS, Config, changed_keys, flatten, with_keys
from fedjax_ssp.core.shapes import Shapes, find_shapes
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.dataset import TOKEN_FORMS, Dataset, Examples
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.sources.text.corpus import with_task
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.objective import Objective
from fedjax_ssp.privacy.differential import Budgets, plan_budgets, with_noised_counts
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.setup.default_model import with_default_allowance, with_default_model, with_model_for_data
from fedjax_ssp.setup.defaults import spans_in_seconds, with_method_defaults
from fedjax_ssp.setup.faults import choose_faulty_devices
from fedjax_ssp.setup.federation import Federation, find_sites, make_federation, resolve
from fedjax_ssp.setup.fitting import Earlier, fitted, legacy_encoding
from fedjax_ssp.setup.host_tables import share_out, tables_to_share
from fedjax_ssp.setup.limits import refuse_endless_logs
from fedjax_ssp.setup.links import keys_for_links
from fedjax_ssp.setup.memory import fitted_to_memory, log_choices, require_fit, with_earlier_choices
from fedjax_ssp.setup.numbers import device_tables, numbers_of
from fedjax_ssp.setup.optimizer import LocalOptimizer
from fedjax_ssp.setup.revisions import with_revisions
from fedjax_ssp.setup.stop import with_earlier_stop
from fedjax_ssp.setup.task import make_task, sent_bytes, with_sharding
from fedjax_ssp.setup.trainer_keys import for_simulated_trainers, keys_for_trainers
from fedjax_ssp.setup.trainers import Trainers, require_metric, simulated_trainers, trainer_task
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.setup.workload import make_workload
from fedjax_ssp.simulate.choice import Simulation, memory_limit
from fedjax_ssp.simulate.layout import devices_of_this_host
from fedjax_ssp.trainers.jobs import TrainerProgram


@dataclass(frozen=True)
class Experiment:
    """All that is fixed before a run starts."""

    federation: Federation
    data_digest: Callable[[], str | None]  # None if this host has not read it all
    user_code: UserCode
    network: Network
    task: Task[Objective]
    workload: Workload
    shapes: Shapes
    file_digests: list[str]
    budgets: Budgets | None  # under differential privacy
    faulty_devices: list[int]
    lines_left_out: dict[str, int]  # as in `Dataset`
    documents: int | None
    trainers: Trainers | None = None  # the user's own, in place of a model and its examples

    @property
    def config(self) -> Config:
        return self.federation.config

    def with_config(self, config: Config) -> "Experiment":
        """Return the experiment under another config, which may differ only in keys that compile nothing anew."""
        task = replace(self.task, numbers=numbers_of(config, self.task.numbers.by_device))
        return replace(self, federation=replace(self.federation, config=config), task=task)

    def simulation(self) -> Simulation:
        if self.trainers:
            raise InputError("model.trainer: the memory that your own trainers need is not known")
        return Simulation(self.config, self.task, self.federation.data, self.shapes.stores, self.workload)

    def from_python(self) -> list[str]:
        """Return the names of the arguments that were given as Python objects, which `config.toml` cannot hold."""
        given = [name for name, value in self.user_code._asdict().items() if value is not None]
        return ["data", *given] if self.federation.from_arrays else given

    @property
    def evaluated(self) -> Examples:
        """The split that `eval.split` names."""
        data = self.federation.data
        return data.validation if data.validation and self.config.eval.split == "validation" else data.test


def prepare(
    config: Config,
    given: Dataset | Frames | None,
    user_code: UserCode,
    cache: Cache | None = None,
    earlier: Earlier = None,
    kept: dict[str, Any] | None = None,
    weightless: bool = False,
) -> Experiment:
    """Read the data and build the experiment.

    Args:
        given: Data from Python, in place of `data.source`.
        cache: What earlier calls have built. They must have had the same data and the same user's code.
        earlier: The `run.json` of the run that is being resumed.
        kept: Fields that the encoding must have.
        weightless: Whether the model needs only its shapes, since nothing will be trained.
    """
    if config.model.trainer or user_code.trainers is not None:
        return _with_trainers(config, given, user_code, earlier)
    if find_sites(config):
        raise InputError("runtime.engine: only train reaches the devices' own files; simulate from measured_fleet.csv")
    if given is None:
        config = with_task(config)
    elif isinstance(given, Dataset) and given.form in TOKEN_FORMS:
        config = with_keys(config, {"data.task": "next_token"})
    as_given = with_earlier_choices(config, earlier)
    config, pace = choose_method(as_given, user_code, earlier)
    saved = legacy_encoding(earlier)
    cache = cache or Cache()

    def finished(federation: Federation, dataset: Dataset) -> Experiment:
        experiment = assemble(federation, dataset, user_code, cache, weightless)
        if not earlier and (refitted := fitted_to_links(as_given, federation.config, experiment)):
            experiment = assemble(replace(federation, config=refitted), dataset, user_code, cache, weightless)
        return experiment if weightless or config.runtime.engine != "simulator" else _in_memory(experiment, earlier)

    if given is None and (files := tables_to_share(config, pace)):
        return finished(*share_out(config, files, pace, user_code, saved))
    dataset = find_data(given, config, saved)

    def build(fields: dict[str, Any]) -> tuple[Federation, FederatedData]:
        federation = make_federation(config, dataset, pace, user_code.has_loss(config), cache, fields)
        return federation, federation.data

    if not kept:
        kept = saved.fields() if saved and dataset.reads_literally else {}
    with as_input_error("data.source: differs from the run's") if dataset.reads_literally else nullcontext():
        federation, _ = fitted(build, config, user_code, kept)
    return finished(federation, dataset)


def _with_trainers(config: Config, given: Dataset | Frames | None, user_code: UserCode, earlier: Earlier) -> Experiment:
    """Make the user's own trainers, and build the experiment that simulates them."""
    as_given = for_simulated_trainers(config, given, user_code)
    config, _ = choose_method(as_given, user_code, earlier)
    fleet, names, trainers = simulated_trainers(config, user_code)
    as_given = with_keys(as_given, keys_for_trainers(as_given, config, user_code, trainers.described))
    config, pace = choose_method(as_given, user_code, earlier)
    federation = Federation(resolve(config, pace, len(names), is_table=False), names, fleet, trainers.data())
    experiment = assemble(federation, trainers.dataset(), user_code, Cache(), trainers=trainers)
    if not earlier and (refitted := fitted_to_links(as_given, federation.config, experiment)):
        return assemble(replace(federation, config=refitted), trainers.dataset(), user_code, Cache(), trainers=trainers)
    return experiment


def fitted_to_links(as_given: Config, config: Config, experiment: Experiment) -> Config | None:
    """Return `config` with the keys that the experiment's links call for, and the defaults that follow from those.

    `config` is the one from which the experiment was assembled. Return None if the links change nothing.
    """
    user_code = experiment.user_code
    keys = keys_for_links(as_given, config, user_code, experiment.workload, experiment.federation.fleet)
    if not keys:
        return None
    before, after = (flatten(choose_method(with_keys(as_given, more), user_code, None)[0]) for more in ({}, keys))
    changed = {key: value for key, value in after.items() if value != before[key]}
    return with_model_for_data(with_keys(config, changed), is_table=None)


def _in_memory(experiment: Experiment, earlier: Earlier) -> Experiment:
    """Return the experiment fitted into the accelerators' memory. A resumed run stays as it began."""
    if not memory_limit(experiment.config, jax.devices()):
        return experiment
    asked = experiment.simulation()
    chosen = asked if earlier else fitted_to_memory(asked, experiment.network)
    require_fit(chosen, is_resumed=bool(earlier))
    log_choices(asked.config, chosen.config)
    return replace(experiment, federation=replace(experiment.federation, config=chosen.config), task=chosen.task)


def choose_method(config: Config, user_code: UserCode, earlier: Earlier) -> tuple[Config, Pace]:
    """Return the config with its method's defaults filled in, and the method's pace. Refuses keys that conflict."""
    user_code.refuse_wrong_types()
    config = with_default_model(with_earlier_stop(with_revisions(config, earlier), earlier), user_code, earlier)
    config = with_default_allowance(with_method_defaults(config, user_code, earlier), config, earlier)
    pace = user_code.pace(config)
    user_code.refuse_conflicts(config)
    for key, value in changed_keys(config).items():
        if value and KEYS[key].newton_only:
            remedy = ". Train without it, and then give it to evaluate." if key == "eval.threshold" else ""
            raise InputError(f"{key}: is for method.name = newton{remedy}")
    if user_code.method:
        config = with_keys(config, {"method.name": user_code.method_name()})
    return config, pace


def assemble(
    federation: Federation,
    dataset: Dataset,
    user_code: UserCode,
    cache: Cache,
    weightless: bool = False,
    trainers: Trainers | None = None,
) -> Experiment:
    """Build the model, the method and the timing for data that has been dealt out to the devices."""
    config = federation.config
    data = with_noised_counts(config, federation.data)
    budgets = plan_budgets(config, data)
    faulty_devices = choose_faulty_devices(config, federation.names)
    tables = device_tables(config, budgets, faulty_devices)
    if trainers:
        for goal in config.stop.goals():
            require_metric(goal.score, trainers.metrics, config.stop.key_of(goal.score))
        network, task = trainer_task(config, trainers.model, trainers.metrics, user_code, tables)
    else:
        network, task = make_task(config, data.encoding, user_code, tables, cache, data.reader, weightless)
    program = TrainerProgram if trainers else None
    with as_input_error("model: a training step fails with this model, loss, optimiser and method"):
        shapes = task.compiled("shapes", None, lambda: find_shapes(task, data.x, data.y, program))
        sent = task.compiled("bytes", None, lambda: sent_bytes(config, task, shapes))

    if network.given_sharding and "accelerators_per_device" not in config.runtime.model_fields_set:
        config = with_keys(config, {"runtime.accelerators_per_device": network.given_sharding.mesh.size})
    if config.runtime.engine == "simulator":
        task = with_sharding(task, config, network)

    sizes = data.public_sizes.tolist()
    caps = budgets.caps if budgets else None
    workload = make_workload(config, task.pace, task.extra_work.timing, federation.fleet, sizes, sent, caps)
    if config.method.offer_every == "auto":
        workload = workload.with_fitted_extra_jobs()
        config = with_keys(config, {"method.offer_every": workload.hold.extra_job_steps})
    refuse_endless_logs(config, workload)
    fewest_steps = min(filter(None, workload.steps), default=1)
    LocalOptimizer(config.local, user_code.optimizer).refuse_idle(task.start.trained, fewest_steps)

    digest: Callable[[], str | None] = dataset.digest
    if jax.process_count() > 1 and dataset.files.stand_in_for:  # the data set only stands in for the hosts' files
        digest = _unknown_digest
    elif jax.process_count() > 1:
        # Nothing may keep hold of the whole data set.
        data = data.only(devices_of_this_host(workload.step_time))
        digest = partial(str, digest())
        federation = replace(federation, site_refusals=partial(list, federation.site_refusals()))
    federation = replace(federation, data=data)
    experiment = Experiment(
        federation,
        digest,
        user_code,
        network,
        task,
        workload,
        shapes,
        dataset.files.digests,
        budgets,
        faulty_devices,
        dataset.text.lines_left_out,
        dataset.text.documents,
        trainers,
    )
    return experiment.with_config(with_keys(config, spans_in_seconds(config, workload.slowest_job())))


def _unknown_digest() -> None:
    """Stand in for the digest of data that this host has read only in part."""
