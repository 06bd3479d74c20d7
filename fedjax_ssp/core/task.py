"""All that decides a run's arithmetic. `setup/task.py` makes it from a config."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np
import optax

from fedjax_ssp.cache import Cache
from fedjax_ssp.core.fetching import Fetcher
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.seams import ExtraWork
from fedjax_ssp.core.sharding import Sharding
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.schedule.pace import Pace


class Losses(Protocol):
    def training_loss(self, variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, PyTree]:
        """Return the model's new running statistics too."""

    def evaluation_loss(self, variables: Variables, batch: Batch) -> jax.Array: ...

    def weight(self, batch: Batch) -> jax.Array: ...

    def features(self, x: jax.Array) -> jax.Array:
        """Stored inputs, with no code left that stands for several. The losses take either."""

    def tuned_for(self, platform: str) -> Self: ...


L = TypeVar("L", bound=Losses)


class Constants(NamedTuple):
    """Arguments of the compiled programs and not part of them, so that other seeds and rates reuse the programs."""

    seed: Any
    frozen: PyTree
    numbers: PyTree  # from which the method and the optimiser are made


class Local(NamedTuple):
    """How a device trains."""

    # (numbers, the updates applied at the download, the share of the job that is done) -> the optimiser of a step
    optimizer: Callable[[PyTree, Any, Any], optax.GradientTransformation]
    batch_size: int
    whole_passes: bool = False
    keeps_optimizer: bool = False  # its state lasts from job to job
    momentum: float = 0.0
    micro_batch: int | None = None

    def effective_steps(self, steps: Any) -> Any:
        """As many plain steps as would go as far as these do with momentum."""
        momentum = self.momentum
        if self.keeps_optimizer:  # it has built up in the jobs before
            return steps / (1 - momentum)
        return (steps - momentum * (1 - momentum ** (1.0 * steps)) / (1 - momentum)) / (1 - momentum)


@dataclass(frozen=True)
class Task(Generic[L]):
    objective: L
    start: Variables
    make_method: Callable[[Constants], Method]  # with all its transforms
    pace: Pace
    local: Local
    devices: int
    seed: int
    numbers: Any
    sends_extra_work: bool = True  # whether the method's `send` does that itself
    on_disk: Fetcher | None = None  # where the examples are, if the programs are given only their places
    sharding: Sharding | None = None  # over the accelerators of one device, if it has several
    compiled: Cache = field(default_factory=Cache)  # shared by the tasks that compile to the same programs

    def constants(self) -> Constants:
        return Constants(np.uint32(self.seed), self.start.frozen, self.numbers)

    @cached_property
    def method(self) -> Method:
        """For the host to look at. A program makes its own, from traced constants."""
        return self.make_method(self.constants())

    @property
    def extra_work(self) -> ExtraWork:
        assert self.method.extra_work
        return self.method.extra_work

    @property
    def weighs_arrivals(self) -> bool:
        return any(one.weigh for one in self.method.transforms)

    @property
    def has_statistics(self) -> bool:
        return bool(jax.tree.leaves(self.start.stats))

    @property
    def takes_extra_steps(self) -> bool:
        return self.pace.max_extra_steps > 0

    @property
    def saves_up_extra_work(self) -> bool:
        return self.takes_extra_steps and not self.extra_work.timing.extra_job_steps

    def batch_size(self, examples: int) -> int:
        """A mask cannot hide padding from BatchNorm, so there a small device gets a batch of its own size."""
        return min(examples, self.local.batch_size) if self.has_statistics else self.local.batch_size

    def jit(self, function: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Any:
        """For the accelerators of one device, as is `put`."""
        return (self.sharding.jit if self.sharding else jax.jit)(function, static_argnums=static_argnums)

    def put(self, tree: PyTree) -> PyTree:
        return self.sharding.put(tree) if self.sharding else jax.device_put(tree)

    def tuned_for(self, platform: str) -> "Task[L]":
        return replace(self, objective=self.objective.tuned_for(platform))
