"""Evaluation by the user's own trainers, in the simulator."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.scoring.bases import OWN_ROWS
from fedjax_ssp.scoring.scorer import Validating, slowest_quarter_of
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.simulate.trainer_executor import TrainerExecutor
from fedjax_ssp.trainers.description import Scores, pooled

_log = logging.getLogger(__name__)


class TrainerScores:
    """The trainers' scores at the last evaluation. `title` names a device in warnings."""

    def __init__(self, experiment: Experiment, title: Callable[[int], str]) -> None:
        self._columns = list(dict.fromkeys(["loss", "accuracy", *experiment.task.objective.columns]))
        self._title = title
        self._last: Mapping[int, Scores] = {}
        self._warned: set[tuple[int, str]] = set()

    def note(self, scores: Mapping[int, Scores]) -> Row:
        """Keep an evaluation's scores, and return them pooled."""
        self._last = scores
        for device, own in scores.items():
            for name, value in list(own.metrics.items())[: len(self._columns) + 1]:
                if (value is None or name not in self._columns) and len(self._warned) < 100:
                    self._warn(device, name, "is not finite" if name in self._columns else "came after the start")
        return pooled(list(scores.values()), self._columns)

    def _warn(self, device: int, name: str, why: str) -> None:
        if (device, name) not in self._warned:
            self._warned.add((device, name))
            _log.warning("%s: its metric %.70r %s, and is left out.", self._title(device), name, why)

    def by_device(self) -> dict[int, Row]:
        return {device: {name: own.metrics.get(name) for name in self._columns} for device, own in self._last.items()}

    def slowest_quarter(self, step_seconds: Sequence[float]) -> tuple[float | None, str]:
        slowest = [self._last[device] for device in slowest_quarter_of(step_seconds) if device in self._last]
        return pooled(slowest, ["accuracy"])["accuracy"], OWN_ROWS


class TrainerScorer:
    """Has each trainer evaluate at once."""

    def __init__(self, experiment: Experiment, executor: TrainerExecutor) -> None:
        self._executor = executor
        self._step_seconds = experiment.federation.fleet.step_seconds.tolist()
        self._scores = TrainerScores(experiment, lambda device: executor.trainers.drivers[device].title)
        self._version: Any = None
        self._figures: Row = {}
        self._rows: list[Row] = []

    def start(self, row: Row, version: Any, model: Variables | None = None) -> None:
        if version != self._version or not self._figures:
            self._version = version
            self._figures = self._scores.note(self._executor.trainers.evaluate(model or self._executor.model()))
        self._rows.append(row | self._figures)

    def validate(self, model: Variables) -> Validating:
        """A trainer has no validation examples, so none answers."""
        return lambda wait: {}

    def finished(self, wait: bool) -> list[Row]:
        rows, self._rows = self._rows, []
        return rows

    def slowest_quarter(self) -> tuple[float | None, str]:
        return self._scores.slowest_quarter(self._step_seconds)

    def tally(self) -> None:
        """A trainer gives means, and nothing from which to draw a curve."""

    def by_device(self) -> dict[int, Row]:
        return self._scores.by_device()
