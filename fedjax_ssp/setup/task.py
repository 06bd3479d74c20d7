"""From a config to a task: the model, its losses, the method with its transforms, and the local optimiser."""

from dataclasses import replace
from typing import Any

import jax

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import KEYS, Config, changed_keys, flatten
from fedjax_ssp.core.conflicts import Claim
from fedjax_ssp.core.fetching import Fetcher
from fedjax_ssp.core.method import Method, chain, sends_extra_work
from fedjax_ssp.core.shapes import Shapes, message_bytes
from fedjax_ssp.core.sharding import GivenSharding, Sharding
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.dataset import Reader
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.methods import METHODS
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.objective import Objective
from fedjax_ssp.privacy.secure_aggregation import masked_upload_bytes, refuse_coarse_rounding, sum_rule
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.setup.numbers import DeviceTables, numbers_of, traced_keys
from fedjax_ssp.setup.objective import make_objective, with_scores
from fedjax_ssp.setup.optimizer import LocalOptimizer
from fedjax_ssp.setup.transforms import TransformInputs, median_capacity, refuse_unworkable, transforms_of
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.saved_model import read_model


def make_task(
    config: Config,
    encoding: Encoding,
    user_code: UserCode,
    by_device: DeviceTables,
    cache: Cache,
    reader: Reader | None,
    weightless: bool = False,
) -> tuple[Network, Task[Objective]]:
    """Build the model and the task. This needs no examples, so a real device builds the same task for itself."""
    network, objective = _network_and_objective(config, encoding, user_code, cache, weightless)
    on_disk = cache("fetcher", None, lambda: Fetcher(reader) if reader else None)  # compiled programs hold it
    task = replace(task_for(config, objective, network.start, user_code, by_device), on_disk=on_disk)
    return network, checked_task(config, task, user_code, cache)


def checked_task(config: Config, task: Task[Objective], user_code: UserCode, cache: Cache) -> Task[Objective]:
    """Refuse the keys that cannot work with this model, and return the task with its compiled programs."""
    if task.has_statistics and config.local.micro_batch:
        raise InputError("local.micro_batch: would change what BatchNorm computes. Use GroupNorm or LayerNorm.")
    if task.has_statistics:
        user_code.refuse_conflicts(config, Claim("model", "a model with BatchNorm or the like", ["statistics"]))
    if config.method.fragments > (weights := sum(leaf.size for leaf in jax.tree.leaves(task.start.params))):
        raise InputError(f"method.fragments: is {config.method.fragments}, but the model shares only {weights} weights")
    refuse_unworkable(config, task.pace)
    refuse_coarse_rounding(config, task.pace, task.start.params, task.objective.encoding.rules)
    if task.takes_extra_steps and config.method.name not in METHODS:
        with as_input_error("method: its send fails"):
            task = replace(task, sends_extra_work=sends_extra_work(task.method, task.start.params, task.start.personal))
    return replace(task, compiled=cache("compiled", _program_key(config, task), Cache))


def _network_and_objective(
    config: Config, encoding: Encoding, user_code: UserCode, cache: Cache, weightless: bool
) -> tuple[Network, Objective]:
    """Build the model with its initial weights, and its losses and scores, or take them from the cache."""

    def build() -> Network:
        network = build_network(config, encoding, user_code.model, weightless)
        return _with_initial_weights(network, config, user_code, weightless)

    sections = config.model.model_dump_json(), config.data.model_dump_json()
    network_key = (*sections, config.seed, repr(encoding), config.local.precision, weightless)
    network = cache("network", network_key, build)
    objective_key = (*network_key, config.local.micro_batch, *config.eval.scores, config.stop.auc)
    objective = cache("objective", objective_key, lambda: make_objective(config, encoding, network, user_code))
    objective = with_scores(objective, config)
    encoding = encoding.with_fields(cutoff=objective.encoding.labels.cutoff)
    return network, replace(objective, encoding=encoding, trains_in_bfloat16=config.local.precision == "bfloat16")


def task_for(
    config: Config,
    objective: Objective,
    start: Variables,
    user_code: UserCode,
    by_device: DeviceTables,
    output_axes: Any = None,
) -> Task[Objective]:
    """Join a model that has been built with the config's method, transforms and local optimiser."""
    factory = user_code.method_factory(config)
    pace = user_code.pace(config)
    encoding = objective.encoding
    classes = len(encoding.classes or ())
    numbers = numbers_of(config, by_device)
    with as_input_error("optimizer: expected an optax optimiser, or a function from a learning rate to one"):
        optimizer = LocalOptimizer(config.local, user_code.optimizer, encoding.rules)
        local = optimizer.local(numbers, start.trained)

    def make_method(constants: Constants) -> Method:
        keys = traced_keys(config.method, constants.numbers)
        tables = constants.numbers.by_device
        inputs = TransformInputs(
            keys, start.params, constants.seed, tables, classes, encoding.rules, local.highest_rate, output_axes
        )
        return chain(factory(keys), *transforms_of(config, pace, inputs))

    return Task(objective, start, make_method, pace, local, config.data.devices or 1, config.seed, numbers)


def sent_bytes(config: Config, task: Task, shapes: Shapes) -> MessageBytes:
    """Return the size of each kind of message."""
    sent = message_bytes(task, shapes)
    return sent._replace(upload=masked_upload_bytes(shapes)) if config.privacy.secure_sum else sent


def _program_key(config: Config, task: Task[Objective]) -> str:
    """Return a key that two tasks on one data set share only if they compile to the same programs."""
    encoding = task.objective.encoding
    scaling = encoding.finishes_pixels and encoding.arrays.mean, encoding.labels.mean, encoding.labels.deviation
    # Another seed puts other rows in the test split, and so may meet other categories and counts.
    from_rows = [column.width for column in encoding.tabular.columns or ()], encoding.labels.class_weights
    # These follow from keys that are not constants themselves, such as `fleet.concurrency`.
    sizes = median_capacity(config, task.pace), sum_rule(config, task.pace, config.data.devices or 1)
    parts = task.takes_extra_steps, list(task.numbers.by_device)
    return repr((_compiled_values(config), sizes, parts, encoding.classes, encoding.rules, scaling, from_rows))


def _compiled_values(config: Config) -> dict[str, Any]:
    """Return what the compiled programs hold of each key: its value, or for a switch whether it is on."""
    has_users_method = ":" in config.method.name
    changed = changed_keys(config)
    values = {}
    for name, value in flatten(config).items():
        key = KEYS[name]
        if key.compiled == "constant" or (key.compiled == "in user's method" and has_users_method):
            values[name] = value
        elif key.is_switch:
            values[name] = "on" if name in changed else "off"
    if not config.local.schedule:  # only a schedule holds the rate, which is otherwise an argument
        values["local.learning_rate"] = config.local.learning_rate == "auto"
    if ":" not in config.model.name:  # only the user's own model may hold the seed
        del values["seed"]
    return values


def _with_initial_weights(network: Network, config: Config, user_code: UserCode, weightless: bool) -> Network:
    start = network.start
    if user_code.params is not None:
        start = with_values(start, user_code.params, "params")
    elif config.model.start_from and not weightless:
        start = with_values(start, read_model(config.model.start_from), "model.start_from")
    given = GivenSharding.of(start.collections()["params"])
    # Each group of accelerators takes its copy from the host.
    return network._replace(start=jax.device_get(start) if given else start, given_sharding=given)


def with_sharding(task: Task[Objective], config: Config, network: Network, device: int = 0) -> Task[Objective]:
    """Return the task with the group of accelerators over which a device on this machine is sharded."""
    offloads = config.runtime.executor == "offload" and config.runtime.engine == "simulator"
    if offloads and jax.process_count() > 1:
        raise InputError("runtime.executor: offload runs in one process only")
    if (size := config.runtime.accelerators_per_device) == 1 and not offloads:
        return task
    groups = Sharding.groups(size, network.given_sharding)
    return replace(task, sharding=groups[device % len(groups)])
