"""Measures a model on held-out examples, spread over the accelerators."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fedjax_ssp.core.fetching import Fetcher, require_fetched
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.encoding import in_parts
from fedjax_ssp.data.hashing import scrambled
from fedjax_ssp.models.objective import Measured
from fedjax_ssp.models.ties import example_hashes, first_equal_examples, tied
from fedjax_ssp.simulate.executor import Accelerator
from fedjax_ssp.simulate.placement import AXIS, EVERYWHERE, SPLIT, Placement, round_up


class Evaluator:
    """Call it with a model, to get the loss and the outputs for each of a fixed set of examples."""

    def __init__(
        self,
        task: Task,
        examples: Examples,
        accelerators: Sequence[Accelerator],
        owners: np.ndarray | None = None,
        strata: Sequence[np.ndarray] = (),
    ) -> None:
        """Place the examples on the accelerators.

        With `owners`, each device has personal weights, and an example is scored with those of its owner. With
        `strata`, which are sets of rows, a loss that compares examples does so within each set.
        """
        placement = Placement(accelerators[:1] if task.sharding else accelerators)
        objective = task.tuned_for(placement.platform).objective
        count, groups = len(examples.x), placement.count if owners is None else len(np.unique(owners))
        batch = min(round_up(-(-count // groups)), objective.evaluation_batch)
        arrays: tuple = examples.x, examples.y
        self._inputs = examples.x
        self._owners = owners
        self._batch = batch
        self._ranks_guesses = bool(objective.encoding.labels.time_column)
        self._places: Any = slice(count)
        self._objective = objective
        self._labels = examples.y
        self._strata = strata
        if owners is not None:
            self._places, sources = _batched_by_owner(owners, batch)
            arrays = tuple(array[sources] for array in (*arrays, owners))
        rows = -(-round_up(-(-len(arrays[0]) // placement.count)) // batch) * batch

        def measure_batch(variables: Variables, x: jax.Array, y: jax.Array, owner: Any = None) -> Measured:
            if owner is not None:
                variables = variables.with_personal_row(owner[0])
            return objective.measure(variables, *(task.on_disk.split(x, y) if task.on_disk else (x, y)))

        def measure(variables: Variables, arrays: tuple) -> Any:
            batches = jax.tree.map(lambda array: array.reshape(-1, batch, *array.shape[1:]), arrays)
            measured = jax.lax.map(lambda parts: measure_batch(variables, *parts), batches)
            if task.sharding:  # all of its accelerators work on each batch
                return jax.tree.map(lambda leaf: leaf[None], measured)
            return jax.lax.all_gather(measured, AXIS)

        self._placement = placement
        self._arrays = arrays
        self._rows = rows  # on each accelerator
        self._on_disk = task.on_disk
        self._resident = None if task.on_disk else self._placed(0, rows)
        self._measure = task.compiled(
            "measure",
            (placement.mesh, batch, tuple(objective.scores)),
            lambda: task.jit(measure) if task.sharding else placement.program(measure, (EVERYWHERE, SPLIT), EVERYWHERE),
        )

    def __call__(self, variables: Variables) -> Measured:
        if self._resident:
            measured = jax.device_get(self._measure(variables, self._resident))
        else:
            measured = self._measured_from_disk(variables)
        require_fetched(self._on_disk, measured)
        measured = jax.tree.map(lambda array: array.reshape(-1, *array.shape[3:])[self._places], measured)
        if measured.outputs is not None or self._ranks_guesses:
            guesses, outputs = tied((measured.guesses, measured.outputs), self._first_equal)
            measured = measured._replace(guesses=guesses, outputs=outputs)
        return self._completed(measured)

    def _placed(self, first: int, count: int) -> tuple[jax.Array, ...]:
        """Return `count` of each accelerator's rows of the arrays, from its row `first` on."""

        def place(array: np.ndarray, on_disk: Fetcher | None = None) -> jax.Array:
            def part(number: int) -> np.ndarray:
                rows = array[number * self._rows + first :][:count]
                return on_disk.read(rows) if on_disk else rows

            return self._placement.split(count, on_disk.read(array[:0]) if on_disk else array, part)

        return place(self._arrays[0], self._on_disk), *map(place, self._arrays[1:])

    def _measured_from_disk(self, variables: Variables) -> Measured:
        """Measure a batch on each accelerator at a time, and read the next ones meanwhile."""
        parts: list[Measured] = []
        for first in range(0, self._rows, self._batch):
            parts.append(self._measure(variables, self._placed(first, self._batch)))
            if len(parts) > 1:
                parts[-2] = jax.device_get(parts[-2])
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *parts)

    def _completed(self, measured: Measured) -> Measured:
        """Add the losses that compare examples with each other, as Cox's does."""
        if not self._strata:
            return self._objective.completed(measured, self._labels)
        parts = [self._objective.completed(rows_of(measured, rows), self._labels[rows]) for rows in self._strata]
        places = np.argsort(np.concatenate(self._strata))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[places], *parts)

    @cached_property
    def _first_equal(self) -> np.ndarray:
        """For each example, the first that has the same inputs and meets the same model."""
        read = self._on_disk.read if self._on_disk else np.asarray
        hashes = np.concatenate([example_hashes(read(batch)) for batch in in_parts(self._inputs, self._batch)])
        return first_equal_examples(hashes if self._owners is None else scrambled(hashes, self._owners))


def rows_of(measured: Measured, rows: np.ndarray) -> Measured:
    """Return the measurements of some of the examples."""
    return jax.tree.map(lambda leaf: leaf[rows], measured)


def _batched_by_owner(owners: np.ndarray, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Lay out the examples so that no batch mixes two owners.

    Return each example's place, and the example in each place. A batch's first place is never padding.
    """
    order = np.argsort(owners, kind="stable")
    counts = np.unique(owners, return_counts=True)[1]
    padding = -counts % batch
    places = np.empty(len(owners), int)
    places[order] = np.arange(len(owners)) + np.repeat(np.cumsum(padding) - padding, counts)
    sources = np.zeros(len(owners) + padding.sum(), int)
    sources[places] = np.arange(len(owners))
    return places, sources
