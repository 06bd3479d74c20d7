"""Makes the user's own trainers, and builds a task around their weights."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.dataset import Dataset, Examples, FileInfo
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs import plugins
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.objective import Objective
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.setup.federation import DEFAULT_DEVICES, make_fleet
from fedjax_ssp.setup.numbers import DeviceTables
from fedjax_ssp.setup.task import checked_task, task_for
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.simulate.trainer_executor import SimulatedTrainers
from fedjax_ssp.trainers.description import Description
from fedjax_ssp.trainers.driver import Driver, make_trainer
from fedjax_ssp.trainers.thread import TrainerThread
from fedjax_ssp.trainers.weights import FLOATS, TrainerModel, difference

# The engine never sees a trainer's examples. These stand in where it keeps their form.
_ENCODING = Encoding(None, (1,), ())
BLANK = Examples(np.zeros((1, 1), np.float32), np.zeros(1, np.float32))


@dataclass(frozen=True)
class Trainers:
    """The trainers with which a run starts. `drivers` and `thread` are only for those that are simulated."""

    model: TrainerModel
    described: Mapping[str, Description]  # by their titles
    drivers: Sequence[Driver] = ()
    thread: TrainerThread | None = None

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for description in self.described.values() for name in description.metrics))

    def dataset(self) -> Dataset:
        """Return a stand-in, whose digest follows the numbers of examples."""
        sizes = [f"{description.examples} " for description in self.described.values()]
        return Dataset(BLANK, origin="the trainers", files=FileInfo(stand_in_for=sizes))

    def data(self, sizes: Sequence[int] | None = None) -> FederatedData:
        """Return a stand-in. `sizes` is for a run with places for sites that have yet to come."""
        described = self.described.values()
        sizes = sizes or [description.examples for description in described]
        tested = sum(description.test_examples for description in described)
        rows = np.zeros(0, int)
        return FederatedData(
            *BLANK[:2], rows, np.array(sizes), BLANK, None, _ENCODING, False, sum(sizes) + tested, tested
        )

    def frozen_digest(self) -> str:
        """Return a hash of the frozen weights. Other numbers that are not federated may be counters, and change."""
        digest = hashlib.sha256()
        for weight in sorted(self.model.weights):
            if weight.role == "frozen" and weight.dtype in FLOATS:
                digest.update(self.model.first[weight.name].tobytes())
        return digest.hexdigest()

    def simulated(self, config: Config) -> SimulatedTrainers:
        assert self.thread
        return SimulatedTrainers(self.model, self.drivers, self.thread, config.runtime.timeout)


def simulated_trainers(config: Config, user_code: UserCode) -> tuple[Fleet, list[str] | list[int], Trainers]:
    """Return the fleet, its devices' names and their checked trainers. The first device gives the first weights."""
    given: Any = user_code.trainers
    key = "trainers"
    if given is None:
        given, key = plugins.load(config.model.trainer or "", "model.trainer"), "model.trainer"
    is_list: bool = isinstance(given, Sequence) and not isinstance(given, str) and key == "trainers"
    is_factory = isinstance(given, type) or (callable(given) and not hasattr(given, "get_weights"))
    if not (is_factory or (is_list and given)):
        raise InputError(f"{key}: expected a trainer for each device, or a function that makes one")
    fleet, names = make_fleet(config, None, key, len(given) if is_list else DEFAULT_DEVICES)
    if is_list and len(given) != len(names):
        source = "fleet.table" if config.fleet.table else "data.devices"
        raise InputError(f"{source}: has {len(names)} devices, but there are {len(given)} trainers")
    if is_list and len({*map(id, given)}) < len(given):
        raise InputError("trainers: each device needs a trainer of its own, but one is given twice")

    thread = TrainerThread()
    make: Callable[..., Any] = partial(make_trainer, given, key, devices=len(names), seed=config.seed)
    trainers = given if is_list else thread.call(lambda: [make(name) for name in names])
    drivers = [Driver(trainer, f"Trainer {name!r}") for name, trainer in zip(names, trainers, strict=True)]
    described = {driver.title: thread.call(driver.describe) for driver in drivers}
    weights = described[drivers[0].title].weights
    for title, description in described.items():
        if how := difference(description.weights, weights):
            raise InputError(f"{title}: its weights differ from the first trainer's: {how}")
    model = TrainerModel(weights, thread.call(drivers[0].copy_of_weights))
    if name := model.first_not_finite():
        raise InputError(f"{drivers[0].title}: its {name} is not finite")
    return fleet, names, Trainers(model, described, drivers, thread)


def trainer_task(
    config: Config, model: TrainerModel, metrics: Sequence[str], user_code: UserCode, by_device: DeviceTables
) -> tuple[Network, Task[Objective]]:
    """Return the task of trainers that have these metrics. It needs no trainer, so a coordinator builds it too."""
    scores = [name for name in metrics if name not in ("loss", "accuracy")]
    objective = Objective(_no_model, _ENCODING, _no_model, {}, scores=scores)
    task = task_for(config, objective, model.start, user_code, by_device, model.output_axes)
    task = replace(task, local=task.local._replace(rate=lambda numbers, updates: 1.0))  # rates are multiples of its own
    network = Network(model.start, _no_model, _no_model, of_trainer=model)
    return network, checked_task(config, task, user_code, Cache())


def require_metric(name: str, metrics: Sequence[str], key: str) -> None:
    """Refuse a key that waits for a metric which no trainer gives."""
    if name not in metrics:
        raise InputError(f"{key}: no trainer's evaluate returns {name!r}.{suggest(name, metrics)}")


def _no_model(*arguments: Any) -> NoReturn:
    raise InputError("model.trainer: this needs a Flax model, and only your own trainer can run its model")
