"""Measures a model on held-out examples, spread over the accelerators."""

from collections.abc import Sequence

import jax
import numpy as np

from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.executors.placement import AXIS, EVERYWHERE, SPLIT, Placement, round_up
from fedjax_ssp.executors.task import Task
from fedjax_ssp.models.network import Variables

_MAX_BATCH = 256


class Evaluator:
    def __init__(self, task: Task, examples: Examples, accelerators: Sequence[jax.Device]) -> None:
        placement = Placement(accelerators)
        objective = task.tuned_for(placement.platform).objective
        self._count = len(examples.x)
        each = round_up(-(-self._count // placement.count))
        batch = min(each, _MAX_BATCH)
        rows = -(-each // batch) * batch

        def place(array: np.ndarray) -> jax.Array:
            return placement.split(rows, array, lambda number: array[number * rows : (number + 1) * rows])

        def measure(variables: Variables, x: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
            batches = jax.tree.map(lambda array: array.reshape(-1, batch, *array.shape[1:]), (x, y))
            values = jax.lax.map(lambda pair: objective.measure(variables, *pair), batches)
            return jax.lax.all_gather(values, AXIS)

        self._examples = place(examples.x), place(examples.y)
        self._measure = task.compiled(
            "measure",
            (placement.mesh, batch),
            lambda: placement.program(measure, (EVERYWHERE, SPLIT, SPLIT), EVERYWHERE),
        )

    def __call__(self, variables: Variables) -> dict[str, np.ndarray]:
        """Return the loss and each metric of every example."""
        values = jax.device_get(self._measure(variables, *self._examples))
        return {name: array.reshape(-1)[: self._count].astype(float) for name, array in values.items()}
