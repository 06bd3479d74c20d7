"""Measures a model on held-out examples, spread over the accelerators."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fedjax_ssp.core.task import Task
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.models.network import Variables
from fedjax_ssp.models.objective import Measured
from fedjax_ssp.simulate.executor import Accelerator
from fedjax_ssp.simulate.placement import AXIS, EVERYWHERE, SPLIT, Placement, round_up


class Evaluator:
    def __init__(self, task: Task, examples: Examples, accelerators: Sequence[Accelerator]) -> None:
        placement = Placement(accelerators)
        objective = task.tuned_for(placement.platform).objective
        self._count = len(examples.x)
        each = round_up(-(-self._count // placement.count))
        batch = min(each, objective.evaluation_batch)
        rows = -(-each // batch) * batch

        def place(array: np.ndarray) -> jax.Array:
            return placement.split(rows, array, lambda number: array[number * rows : (number + 1) * rows])

        def measure(variables: Variables, x: jax.Array, y: jax.Array) -> Any:
            batches = jax.tree.map(lambda array: array.reshape(-1, batch, *array.shape[1:]), (x, y))
            values = jax.lax.map(lambda pair: objective.measure(variables, *pair), batches)
            return jax.lax.all_gather(values, AXIS)

        self._examples = place(examples.x), place(examples.y)
        self._measure = task.compiled(
            "measure",
            (placement.mesh, batch, tuple(objective.scores)),
            lambda: placement.program(measure, (EVERYWHERE, SPLIT, SPLIT), EVERYWHERE),
        )

    def __call__(self, variables: Variables) -> Measured:
        measured = jax.device_get(self._measure(variables, *self._examples))
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[3:])[: self._count], measured)
