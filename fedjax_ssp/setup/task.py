"""From a config to a task: the model, its losses, the method with its transforms, and the local optimiser."""

from dataclasses import replace
from pathlib import Path

import jax

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, MethodConfig, flatten
from fedjax_ssp.core.conflicts import Claim
from fedjax_ssp.core.fetching import Fetcher
from fedjax_ssp.core.method import Method, chain, sends_extra_work
from fedjax_ssp.core.shapes import Shapes, message_bytes
from fedjax_ssp.core.sharding import Given, Sharding
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.dataset import Reader
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.features import FEATURES, SWITCHES, TABLED_KEYS, Plans, Setting, refuse, transforms_of
from fedjax_ssp.methods import METHODS
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.objective import Objective
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.setup.numbers import numbers_of, rates_of, traced_keys
from fedjax_ssp.setup.objective import make_objective, with_scores
from fedjax_ssp.setup.optimizer import LocalOptimizer
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.saved_model import read_model

# The keys that no compiled program holds.
_FREE = ("fleet.", "stop.", "eval.", "checkpoint.", "compare.", "local.steps", "method.balance")


def make_task(
    config: Config,
    encoding: Encoding,
    own: UserCode,
    plans: Plans,
    reuse: Cache,
    reader: Reader | None,
) -> tuple[Network, Task[Objective]]:
    """It needs no examples, so a real device builds the same task for itself."""
    key = (
        config.model.model_dump_json(),
        config.data.model_dump_json(),
        config.seed,
        repr(encoding),
        config.local.precision,
    )
    network = reuse("network", key, lambda: _started(build_network(config, encoding, own.model), config, own))
    objective = with_scores(
        reuse(
            "objective",
            (*key, config.local.micro_batch, *config.eval.scores, config.stop.auc),
            lambda: make_objective(config, encoding, network, own),
        ),
        config,
    )
    objective = replace(objective, encoding=replace(encoding, cutoff=objective.encoding.labels.cutoff))
    objective = replace(objective, trains_in_bfloat16=config.local.precision == "bfloat16")

    by_device = {name: table for plan in plans.values() for name, table in plan.tables.items()}
    on_disk = reuse("fetcher", None, lambda: Fetcher(reader) if reader else None)  # compiled programs hold it
    task = replace(task_for(config, objective, network.start, own, by_device), on_disk=on_disk)
    if task.has_statistics and config.local.micro_batch:
        raise InputError("local.micro_batch: would change what BatchNorm computes. Use GroupNorm or LayerNorm.")
    if task.has_statistics:
        own.refuse_conflicts(config, Claim("model", "a model with BatchNorm or the like", ["statistics"]))
    refuse(config, task.pace, Setting(config.method, task.start.params, rules=encoding.rules))
    if task.takes_extra_steps and config.method.name not in METHODS:
        with blaming("method: its send fails"):
            task = replace(task, sends_extra_work=sends_extra_work(task.method, network.start.params))
    return network, replace(task, compiled=reuse("compiled", _program_key(config, task), Cache))


def task_for(config: Config, objective: Objective, start: Variables, own: UserCode, by_device: dict) -> Task[Objective]:
    factory, pace, encoding = own.method_factory(config), own.pace(config), objective.encoding

    def make_method(constants: Constants) -> Method:
        keys, tables = traced_keys(config.method, constants.numbers), constants.numbers.by_device
        setting = Setting(keys, start.params, constants.seed, tables, len(encoding.classes or ()), encoding.rules)
        return chain(factory(keys), *transforms_of(config, pace, setting))

    numbers = numbers_of(config, by_device)
    with blaming("optimizer: expected an optax optimiser, or a function from a learning rate to one"):
        optimizer = LocalOptimizer(config.local, own.optimizer, encoding.rules)
        local = optimizer.local(numbers, start.trained)
    return Task(objective, start, make_method, pace, local, config.data.devices or 1, config.seed, numbers)


def sent_bytes(config: Config, task: Task, shapes: Shapes) -> MessageBytes:
    sent = message_bytes(task, shapes)
    for one in FEATURES:
        sent = one.message_bytes(config, sent, shapes)
    return sent


def _program_key(config: Config, task: Task[Objective]) -> str:
    """On one data set, tasks with the same key compile to the same programs."""
    encoding = task.objective.encoding
    free = [*_FREE, *TABLED_KEYS, *(f"method.{name}" for name in rates_of(config.method))]
    free += [] if config.local.schedule else ["local.learning_rate"]
    # The user's own code may bake in anything that it is given.
    free += [] if ":" in config.model.name else ["seed"]
    if ":" not in config.method.name:
        free += [f"method.{name}" for name in ("threshold", "max_extra_steps", "step_range", *SWITCHES)]
    keys = {key: value for key, value in flatten(config).items() if not key.startswith(tuple(free))}
    scaling = encoding.finishes_pixels and encoding.arrays.mean, encoding.labels.mean, encoding.labels.deviation
    # Another seed holds out other rows, and may so meet other categories and counts.
    from_rows = [column.width for column in encoding.tabular.columns or ()], encoding.labels.class_weights
    switches = (
        [getattr(config.method, name) != getattr(MethodConfig(), name) for name in SWITCHES],
        list(task.numbers.by_device),
    )
    kinds = task.takes_extra_steps, [one.compiled_in(config, task.pace) for one in FEATURES]
    return repr((keys, kinds, switches, encoding.classes, encoding.rules, scaling, from_rows))


def _started(network: Network, config: Config, own: UserCode) -> Network:
    start = network.start
    if own.params is not None:
        start = with_values(start, own.params, "params")
    elif config.model.start_from:
        start = with_values(start, read_model(Path(config.model.start_from)), "model.start_from")
    given = Given.of(start.collections()["params"])
    # Each group of accelerators takes its copy from the host.
    return network._replace(start=jax.device_get(start) if given else start, given_sharding=given)


def with_sharding(task: Task[Objective], config: Config, network: Network, device: int = 0) -> Task[Objective]:
    """For a device that runs on this machine."""
    if (size := config.runtime.accelerators_per_device) == 1:
        return task
    groups = Sharding.groups(size, network.given_sharding)
    return replace(task, sharding=groups[device % len(groups)])
