"""The global model's figures, from evaluations that are repeated only when it has changed."""

from typing import Any, Protocol

import numpy as np

from fedjax_ssp.executors.executor import Executor
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.setup.experiment import Experiment


class Scorer(Protocol):
    def means(self, version: Any) -> dict[str, float | None]:
        """The loss and each metric. `version` changes whenever the model does."""

    def slowest_quarter_accuracy(self) -> float | None:
        """At the last call of `means`."""


class LocalScorer:
    def __init__(self, experiment: Experiment, executor: Executor) -> None:
        self._evaluate = Evaluator(experiment.task, experiment.evaluated, executor.accelerators)
        self._experiment, self._executor = experiment, executor
        self._version: Any = None
        self._values: dict[str, np.ndarray] = {}

    def means(self, version: Any) -> dict[str, float | None]:
        if version != self._version or not self._values:
            self._version, self._values = version, self._evaluate(self._executor.model())
        with np.errstate(invalid="ignore"):
            return {name: float(values.mean()) for name, values in self._values.items()}

    def slowest_quarter_accuracy(self) -> float | None:
        """On those devices' held-out examples or, where the test set is common, on their mix of labels."""
        federation, examples = self._experiment.federation, self._experiment.evaluated
        order = np.argsort(federation.fleet.step_seconds, kind="stable")
        slowest, classes = order[-max(1, len(order) // 4) :], federation.data.encoding.classes
        if not classes or (examples.device is None and examples.y.ndim > 1):
            return None
        if examples.device is not None:
            weights = np.isin(examples.device, slowest).astype(float)
        else:
            mix = np.bincount(federation.data.labels_of(slowest), minlength=len(classes))
            weights = mix[examples.y] / np.bincount(examples.y)[examples.y]
        return float(np.average(self._values["accuracy"], weights=weights)) if weights.any() else None
