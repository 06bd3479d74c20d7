"""Builds and checks everything that a run needs, before anything is trained or written."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_ssp import plugins
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources import load_data
from fedjax_ssp.errors import InputError
from fedjax_ssp.executors import objective as measures
from fedjax_ssp.executors.layout import devices_of_this_host
from fedjax_ssp.executors.objective import Augmentation, Measure, Objective
from fedjax_ssp.executors.server import Shapes, find_shapes
from fedjax_ssp.executors.task import Optimizer, Task
from fedjax_ssp.kernels import augmentation
from fedjax_ssp.methods import MethodFactory, find_method
from fedjax_ssp.methods.method import Method
from fedjax_ssp.models.network import Network, with_values
from fedjax_ssp.reuse import Reuse
from fedjax_ssp.setup.federation import Federation, find_sites, make_federation
from fedjax_ssp.storage.saved_model import build_network, read_model
from fedjax_ssp.timing.events import NANOSECONDS
from fedjax_ssp.timing.pace import Pace
from fedjax_ssp.timing.workload import Workload, make_workload

FIXED_COLUMNS = ("time", "updates", "bytes_up", "bytes_down", "loss", "accuracy", "steps")
_AUGMENTATIONS = {"crop": augmentation.crop, "flip": augmentation.flip}


class UserCode(NamedTuple):
    """What the user gave from Python in place of config keys."""

    model: Any = None
    loss: Measure | None = None
    optimizer: Optimizer | None = None
    metrics: Mapping[str, Measure] | None = None
    params: Any = None
    augment: Augmentation | None = None
    method: MethodFactory | None = None


@dataclass(frozen=True)
class Experiment:
    federation: Federation
    data_digest: Callable[[], str]
    own: UserCode
    network: Network
    task: Task
    workload: Workload
    shapes: Shapes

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


def prepare(config: Config, dataset: Dataset | None, own: UserCode, reuse: Reuse | None = None) -> Experiment:
    """Calls that share `reuse` must have the same `dataset` and `own`."""
    if dataset is not None and not isinstance(dataset, Dataset):
        raise InputError(f"data: expected what from_arrays or load_data returns, but got {type(dataset).__name__}")
    if find_sites(config):
        raise InputError("runtime.engine: only train reaches the devices' own files; simulate from measured_fleet.csv")
    reuse, pace, dataset = reuse or Reuse(), find_pace(config, own), dataset or load_data(config)
    return assemble(
        make_federation(config, dataset, pace, bool(own.loss or config.model.loss), reuse), dataset, own, reuse
    )


def find_pace(config: Config, own: UserCode) -> Pace:
    method = (own.method or find_method(config.method.name))(config.method)
    if not isinstance(method, Method):
        raise InputError(f"method.name: {config.method.name} returns {type(method).__name__}, not a fedjax_ssp.Method")
    return method.pace


def assemble(federation: Federation, dataset: Dataset, own: UserCode, reuse: Reuse | None = None) -> Experiment:
    config, data, reuse = federation.config, federation.data, reuse or Reuse()
    make_method, pace = own.method or find_method(config.method.name), find_pace(config, own)
    loss = own.loss or (plugins.load(config.model.loss, "model.loss") if config.model.loss else None)
    key = (config.model.model_dump_json(), config.data.model_dump_json(), config.seed)
    network = reuse("network", key, lambda: _started(build_network(config, data.encoding, own.model), config, own))
    objective = _objective(config, data.encoding, network, loss, own)
    reuse("fit", key, lambda: _check_fit(objective, network, Examples(data.x[:2], data.y[:2]), loss is None))
    workload = make_workload(config, pace, federation.fleet, data.sizes.tolist(), network.start.nbytes())
    if config.eval.every is None:
        config = with_keys(config, {"eval.every": workload.slowest_job() / NANOSECONDS})
    if config.stop.accuracy is not None and "accuracy" not in objective.metrics:
        raise InputError("stop.accuracy: a regression has no accuracy")
    task = Task(config, objective, network.start, make_method, pace, own.optimizer)
    task = replace(task, compiled=reuse("compiled", task.program_key(), Reuse))
    task.optimizer(task.constants(), 0)
    with _blaming("model: a training step fails with this model, loss, optimiser and method"):
        shapes = task.compiled("shapes", None, lambda: find_shapes(task, data.x, data.y))
    digest: Callable[[], str] = dataset.digest
    if jax.process_count() > 1:
        # Nothing may keep hold of the whole data set.
        data, digest = data.only(devices_of_this_host(workload.step_time)), partial(str, digest())
    return Experiment(replace(federation, config=config, data=data), digest, own, network, task, workload, shapes)


@contextmanager
def _blaming(cause: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's own code can raise anything
        raise InputError(f"{cause}: {str(error).partition(chr(10))[0]}") from error


def _started(network: Network, config: Config, own: UserCode) -> Network:
    if own.params is not None:
        return network._replace(start=with_values(network.start, own.params, "params"))
    if config.model.start_from:
        saved = read_model(Path(config.model.start_from))
        return network._replace(start=with_values(network.start, saved, "model.start_from"))
    return network


def _objective(config: Config, encoding: Encoding, network: Network, loss: Measure | None, own: UserCode) -> Objective:
    metrics = {name.rpartition(":")[2]: plugins.load(name, "model.metrics") for name in config.model.metrics}
    metrics |= own.metrics or {}
    if taken := set(metrics) & set(FIXED_COLUMNS) - {"accuracy"}:
        raise InputError(f"model.metrics: the name {taken.pop()} is taken")
    if encoding.classes:
        metrics = {"accuracy": measures.accuracy} | metrics
    augmentations = [_augmentation(name, encoding) for name in config.data.augment]
    default_loss = measures.cross_entropy if encoding.classes else measures.squared_error
    own_augmentations = [own.augment] if own.augment else []
    return Objective(network.apply, encoding, loss or default_loss, metrics, augmentations + own_augmentations)


def _augmentation(name: str, encoding: Encoding) -> Augmentation:
    if ":" in name:
        return plugins.load(name, "data.augment")
    if name not in _AUGMENTATIONS:
        raise InputError(f"data.augment: {name!r} is not crop, flip or package.module:function")
    if len(encoding.input_shape) < 2:
        raise InputError(f"data.augment: {name} needs images, but an example has shape {encoding.input_shape}")
    return _AUGMENTATIONS[name]


def _check_fit(objective: Objective, network: Network, sample: Examples, built_in_loss: bool) -> None:
    encoding, labels = objective.encoding, sample.y.shape
    with _blaming(f"model: does not take examples of shape {sample.x.shape[1:]}"):
        outputs = jax.eval_shape(objective.outputs, network.start, sample.x)
    if built_in_loss:
        shape = getattr(outputs, "shape", None)
        if shape is None:
            raise InputError("model: must return one array, unless you give a loss of your own")
        if encoding.classes and (shape[:-1] != labels or shape[-1] < len(encoding.classes)):
            needed = (*labels[1:], len(encoding.classes))
            raise InputError(f"model: an output has shape {shape[1:]}, but the data's classes need {needed}")
        if not encoding.classes and np.prod(shape) != np.prod(labels):
            raise InputError(f"model: an output has shape {shape[1:]}, but a regression target has {labels[1:]}")
    with _blaming("model: the loss or a metric does not take the model's outputs and the labels"):
        jax.eval_shape(objective.measure, network.start, sample.x, sample.y)
    if not built_in_loss and encoding.classes and getattr(outputs, "shape", None) == (*labels, len(encoding.classes)):
        # In a batch of one, a loss that expects one-hot labels would broadcast the class's index without a word.
        examples = len(encoding.classes) + 1
        batch = (jax.ShapeDtypeStruct((examples, *one.shape[1:]), one.dtype) for one in (outputs, sample.y))
        with _blaming("model: the loss must take a batch of outputs and class indices, not one-hot labels"):
            jax.eval_shape(objective.loss, *batch)
