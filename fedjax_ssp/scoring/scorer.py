"""Evaluates the global model during training, and fills in the rows of the metrics."""

import contextlib
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.models.objective import Measured, counted_labels
from fedjax_ssp.question import Holder
from fedjax_ssp.scoring.bases import OWN_ROWS, REWEIGHTED
from fedjax_ssp.scoring.dealing import dealt_out
from fedjax_ssp.scoring.evaluator import Evaluator, rows_of
from fedjax_ssp.scoring.question import SCORES, VALIDATION_LOSS, HeldOut, LossSum
from fedjax_ssp.scoring.tally import Row, Tally, figures, figures_by_device, merged, tally_of
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.simulate.executor import Executor

_MAX_CALLS_OF_OWN_METRICS = 200
# (whether to wait) -> the loss of each holder that answered, or None while some still may
Validating = Callable[[bool], dict[int, LossSum] | None]


class Scorer(Protocol):
    """Evaluates a run's model. `LocalScorer` does so at once, and real devices answer later."""

    def start(self, row: Row, version: Any, model: Variables | None = None) -> None:
        """Begin to evaluate `model`, or else the current one, to fill in `row`. `version` changes with the model."""

    def validate(self, model: Variables) -> Validating:
        """Begin to take the model's loss on the validation examples."""

    def finished(self, wait: bool) -> list[Row]:
        """Return the rows that have been filled in since the last call, in order."""

    def slowest_quarter(self) -> tuple[float | None, str]:
        """Return the last accuracy for the slowest quarter of the devices, and on which examples it was taken."""

    def tally(self) -> Tally | None:
        """Return the tally of the last evaluation."""

    def by_device(self) -> dict[int, Row]:
        """Return the last evaluation's scores for each device that has test rows of its own."""


def slowest_quarter_of(step_seconds: Any) -> np.ndarray:
    """Return the indices of the slowest quarter of the devices."""
    return np.argsort(step_seconds, kind="stable")[-max(1, len(step_seconds) // 4) :]


def _strata(experiment: Experiment, examples: Examples) -> list[np.ndarray]:
    """Return the rows of each site, for survival at named sites. Cox's likelihood never crosses a site."""
    federation, devices = experiment.federation, examples.device
    are_named = isinstance(federation.names[0], str)
    if devices is None or not (federation.data.encoding.labels.time_column and are_named):
        return []
    order = np.argsort(devices, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(devices[order])) + 1)


class LocalScorer:
    """Evaluates at once, on examples that the server holds."""

    def __init__(self, experiment: Experiment, executor: Executor) -> None:
        self._experiment = experiment
        self._executor = executor
        self._objective = experiment.task.objective
        self._examples = experiment.evaluated
        self._has_personal_weights = experiment.task.start.has_personal_weights
        self._strata = _strata(experiment, self._examples)
        data, owners = experiment.federation.data, None
        if self._has_personal_weights:
            owners = dealt_out(self._examples, data, experiment.config.seed)
            self._examples = self._examples._replace(device=owners)
            owners = np.minimum(owners, len(data.sizes) - 1)  # a pooled run has one device for all
        evaluate = Evaluator(experiment.task, self._examples, executor.accelerators, owners, self._strata)
        self._held_out = HeldOut(self._objective, evaluate, self._examples.y, curves=False)
        self._version: Any = None
        self._figures: Row = {}
        self._rows: list[Row] = []

    @property
    def _measured(self) -> Measured:
        return self._held_out.measured

    @cached_property
    def _validation(self) -> Holder:
        examples = self._experiment.federation.data.validation
        assert examples
        strata = _strata(self._experiment, examples)
        evaluate = Evaluator(self._experiment.task, examples, self._executor.accelerators, strata=strata)
        return Holder(validation=HeldOut(self._objective, evaluate, examples.y, curves=False))

    def validate(self, model: Variables) -> Validating:
        loss = VALIDATION_LOSS.ask(self._validation, model)
        return lambda wait: {0: loss} if loss.validated else {}

    def start(self, row: Row, version: Any, model: Variables | None = None) -> None:
        if version != self._version or self._has_personal_weights or not self._figures:
            self._version = version
            model = model or self._executor.model()
            if self._has_personal_weights:
                model = model._replace(personal=self._executor.personal_weights())
            # One holder stands for all the devices, so that their examples go through the model together.
            self._figures = SCORES.ask_all({"all": Holder(held_out=self._held_out)}, model, self._objective)
            if self._strata:
                self._figures |= figures(self._objective, self.tally())
            self._figures |= self._whole_set_metrics(slice(None))
        self._rows.append(row | self._figures)

    def _whole_set_metrics(self, rows: Any) -> Row:
        """Return those of the user's metrics that need all the rows at once."""
        objective = self._objective
        if not objective.whole_set:
            return {}
        outputs, y = jax.tree.map(lambda leaf: jnp.asarray(leaf[rows]), (self._measured.outputs, self._examples.y))
        labels = objective.encoding.finish_labels(y)
        return {name: float(objective.metrics[name](outputs, labels)) for name in objective.whole_set}

    def tally(self) -> Tally:
        objective, measured, y = self._objective, self._measured, self._examples.y
        if self._strata:
            return merged([tally_of(objective, rows_of(measured, rows), y[rows]) for rows in self._strata])
        return tally_of(objective, measured, y, curves=True)

    def by_device(self) -> dict[int, Row]:
        y, owners = self._examples.y, self._examples.device
        found = {} if owners is None else figures_by_device(self._objective, self._measured, y, owners)
        if not self._objective.whole_set:
            return found
        for device in list(found)[:_MAX_CALLS_OF_OWN_METRICS]:
            # A metric that suits the whole set may fail on a few rows, as an AUC does on one class.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                found[device] |= self._whole_set_metrics(owners == device)
        return found

    def finished(self, wait: bool) -> list[Row]:
        rows, self._rows = self._rows, []
        return rows

    def slowest_quarter(self) -> tuple[float | None, str]:
        federation, examples = self._experiment.federation, self._examples
        slowest, classes = slowest_quarter_of(federation.fleet.step_seconds), federation.data.encoding.classes
        accuracy = self._measured.values.get("accuracy")
        if not classes or accuracy is None or (examples.device is None and examples.y.ndim > 1):
            return None, OWN_ROWS
        if examples.device is not None:
            weights = np.isin(examples.device, slowest) * counted_labels(federation.data.encoding, examples.y)
            basis = OWN_ROWS
        else:
            mix = np.bincount(federation.data.labels_of(slowest), minlength=len(classes))
            weights = mix[examples.y] / np.bincount(examples.y)[examples.y]
            basis = REWEIGHTED
        return float(np.average(accuracy.astype(float), weights=weights)) if weights.any() else None, basis
