"""Detects that a run has diverged, and keeps a copy of its last sound model. A model is sound if its loss is."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.simulate.executor import Executor, find_arrays, name_arrays

_LARGEST_RISE = 0.5  # as a share of the first loss
# A rise is noise if it is below this margin, or within so many standard errors of a mean loss. Both are in nats, or
# in variances of a standardised target.
_MARGIN, _STANDARD_ERRORS = 0.1, 2
_MOST_OVERFITTING = 10  # times the highest sound loss
# Copies must not pile up for a site that is slow to answer. A later model is then not a candidate.
_MAX_OPEN = 4


class ModelCopy(NamedTuple):
    """The model as it stood at one time."""

    model: Variables  # on the host, without its frozen weights
    time: int
    updates: int


def loss_limit(first: float, examples: int, unit: float) -> float:
    """Return the highest sound loss for a run that began at `first`, where a loss is a mean over `examples`."""
    noise = unit * max(_MARGIN, _STANDARD_ERRORS / math.sqrt(examples))
    return first + max(_LARGEST_RISE * abs(first), noise)


class DivergenceWatch:
    """Judges each row of the metrics by its held-out loss or, in a run that has none, by its training loss."""

    def __init__(self, experiment: Experiment, executor: Executor) -> None:
        self._experiment = experiment
        self._executor = executor
        self._start = ModelCopy(experiment.task.start.shared_part(), 0, 0)
        self._sound = self._start
        self._open: list[ModelCopy] = []  # the models whose evaluations have not come in
        self._newest: tuple[Any, ModelCopy] | None = None  # with its version
        self._previous = self._start  # the model of the row before
        self._first: dict[str, float] = {}  # of `loss` and `train_loss`, the first finite value
        # A private model must not depend on the devices' losses, so a private run falls back on its start.
        self._may_choose = not experiment.config.privacy.level

    def evaluating(self, time: int, updates: int, version: Any) -> None:
        """Copy the model whose evaluation is starting. `version` changes whenever the model does."""
        if not self._may_choose or len(self._open) >= _MAX_OPEN:
            return
        if self._newest is None or self._newest[0] != version:
            self._newest = version, self._snapshot(time, updates)
        self._open.append(self._newest[1]._replace(time=time, updates=updates))

    def _snapshot(self, time: int, updates: int) -> ModelCopy:
        # A copy, since the executor will write over its own arrays.
        return ModelCopy(jax.tree.map(np.array, self._executor.model().shared_part()), time, updates)

    def evaluated(self, row: Row) -> None:
        """Keep this row's model if it is sound."""
        self._note_first_losses(row)
        scored = [snapshot for snapshot in self._open if snapshot.time / NANOSECONDS == row["time"]]
        self._open = [snapshot for snapshot in self._open if snapshot.time / NANOSECONDS > row["time"]]
        if not scored:
            return
        column = self._column
        if row[column] is not None and self._is_sound(column, row[column]):
            # A training loss was taken on the way to this row's model, so it vouches only for the one before.
            self._sound = scored[0] if column == "loss" else self._previous
        self._previous = scored[0]

    def _note_first_losses(self, row: Row) -> None:
        for column in ("loss", "train_loss"):
            if row.get(column) is not None and math.isfinite(row[column]):
                self._first.setdefault(column, row[column])

    def continue_after(self, rows: Sequence[Row]) -> None:
        """Take the first losses from the rows that a continued run has already."""
        for row in rows:
            self._note_first_losses(row)

    @property
    def _column(self) -> str:
        return "loss" if "loss" in self._first else "train_loss"

    def _limit(self, column: str) -> float:
        """Return the highest sound value of `loss` or `train_loss`."""
        if column not in self._first:
            return math.inf
        experiment = self._experiment
        examples = experiment.federation.data.test_examples if column == "loss" else experiment.config.local.batch_size
        objective = experiment.task.objective
        if column == "loss":
            unit = float(np.mean(np.square(objective.encoding.labels.deviation)))
        else:
            unit = objective.training_loss_unit
        return loss_limit(self._first[column], max(examples, 1), unit)

    def _is_sound(self, column: str, loss: float) -> bool:
        limit = self._limit(column)
        if not self._experiment.task.objective.encoding.rules.is_current:
            limit = _MOST_OVERFITTING * abs(limit)
        return math.isfinite(loss) and loss <= limit

    def is_sound(self, row: Row) -> bool:
        """Return whether the test loss of this row, if it has one, is sound."""
        return row["loss"] is None or self._is_sound("loss", row["loss"])

    def is_hopeless(self, row: Row) -> bool:
        """Return whether a test loss that was finite no longer is, so that the run should stop at once."""
        return "loss" in self._first and row.get("loss") is not None and not math.isfinite(row["loss"])

    def has_overfitted(self, row: Row) -> bool:
        """Return whether overfitting can explain this row's test loss, since the training loss has fallen."""
        if "loss" not in self._first or row["loss"] is None:
            return False
        # Under class weights the training loss starts higher than the held-out loss, at that of guessing.
        classes = self._experiment.task.objective.encoding.classes
        guessing = math.log(len(classes)) if classes else -math.inf
        has_fallen = row.get("train_loss") is None or row["train_loss"] <= max(self._first["loss"], guessing)
        return has_fallen and row["loss"] <= _MOST_OVERFITTING * self._limit("loss")

    def problem(self, rows: Sequence[Row]) -> str | None:
        """Say why a run that ends with these rows has diverged, or return None if it has not."""
        column = "loss" if any(row["loss"] is not None for row in rows) else "train_loss"
        name = "loss" if column == "loss" else "training loss"
        last = next((row[column] for row in reversed(rows) if row.get(column) is not None), None)
        if last is None:  # as at private sites, which send no loss
            weights = jax.tree.leaves(self._executor.model().params)
            return None if all(np.isfinite(leaf).all() for leaf in weights) else "its weights are not finite"
        if self._is_sound(column, last):
            return None
        if not math.isfinite(last):
            return f"its {name} is not finite"
        return f"its {name} rose from {self._first[column]:.4g} to {last:.4g}"

    def fallbacks(self) -> list[ModelCopy]:
        """Return the models to save in place of a diverged one, in order of preference."""
        # Personal weights cannot be taken back, so the start would score no better than the last sound model.
        if self._sound.time == 0 or self._experiment.task.start.has_personal_weights:
            return [self._sound]
        return [self._sound, self._start]

    def state(self) -> tuple[dict[str, Any], list[int]]:
        """Return the last sound model for a checkpoint: its named arrays, and its time and updates."""
        sound = self._sound
        return name_arrays("sound", sound.model if sound.time else None), [sound.time, sound.updates]

    def restore(self, arrays: Mapping[str, np.ndarray], saved: list[int] | None, time: int, updates: int) -> None:
        """Restore the last sound model. If an older checkpoint has none, use its own model, at `time` and `updates`."""
        if saved is None and self._may_choose:
            self._sound = self._snapshot(time, updates)
        elif saved and saved[0]:
            self._sound = ModelCopy(find_arrays("sound", self._start.model, arrays), *saved)
        self._previous = self._sound
