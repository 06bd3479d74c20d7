"""The global model's figures."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.executors.executor import Executor
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.setup.experiment import Experiment

Row = dict[str, Any]
OWN_ROWS, REWEIGHTED = "their own held-out examples", "the common test set, reweighted to their mix of labels"


class Scorer(Protocol):
    def start(self, row: Row, version: Any) -> None:
        """Evaluate the model as it stands, to fill in `row`. `version` changes whenever the model does."""

    def finished(self, wait: bool) -> list[Row]:
        """The rows that have been filled in since the last call, in order."""

    def slowest_quarter(self) -> tuple[float | None, str]:
        """The accuracy for the slowest devices at the last evaluation, and on what."""


def slowest_quarter_of(step_seconds: Any) -> np.ndarray:
    return np.argsort(step_seconds, kind="stable")[-max(1, len(step_seconds) // 4) :]


class LocalScorer:
    """Evaluates at once, on examples that the server holds."""

    def __init__(self, experiment: Experiment, executor: Executor) -> None:
        self._evaluate = Evaluator(experiment.task, experiment.evaluated, executor.accelerators)
        self._experiment, self._executor = experiment, executor
        self._version: Any = None
        self._values: dict[str, np.ndarray] = {}
        self._figures: Row = {}
        self._rows: list[Row] = []

    def start(self, row: Row, version: Any) -> None:
        if version != self._version or not self._values:
            self._version, (self._values, outputs) = version, self._evaluate(self._executor.model())
            objective, y = self._experiment.task.objective, self._experiment.evaluated.y
            with np.errstate(invalid="ignore"):
                self._figures = {name: float(values.mean()) for name, values in self._values.items()}
            for name in objective.whole_set:
                self._figures[name] = float(objective.metrics[name](*jax.tree.map(jnp.asarray, (outputs, y))))
        self._rows.append(row | self._figures)

    def finished(self, wait: bool) -> list[Row]:
        rows, self._rows = self._rows, []
        return rows

    def slowest_quarter(self) -> tuple[float | None, str]:
        federation, examples = self._experiment.federation, self._experiment.evaluated
        slowest, classes = slowest_quarter_of(federation.fleet.step_seconds), federation.data.encoding.classes
        if not classes or "accuracy" not in self._values or (examples.device is None and examples.y.ndim > 1):
            return None, OWN_ROWS
        if examples.device is not None:
            weights, basis = np.isin(examples.device, slowest).astype(float), OWN_ROWS
        else:
            mix = np.bincount(federation.data.labels_of(slowest), minlength=len(classes))
            weights, basis = mix[examples.y] / np.bincount(examples.y)[examples.y], REWEIGHTED
        return float(np.average(self._values["accuracy"], weights=weights)) if weights.any() else None, basis
