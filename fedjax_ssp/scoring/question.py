"""The test scores and the validation loss, as questions that each device answers from its own examples."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.models.objective import Measured, Objective, counted_labels
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.scoring.tally import Row, Tally, checked_tally, figures, merged, tally_of

_WORST = 1e300  # JSON has no infinity


class LossSum(NamedTuple):
    """A model's loss on one device's validation examples."""

    validated: float  # labels
    summed_loss: float


def loss_sum_of(measured: Measured, weights: np.ndarray) -> LossSum:
    with np.errstate(invalid="ignore"):
        total = (measured.values["loss"].astype(float) * weights).sum()
    return LossSum(float(weights.sum()), float(total) if np.isfinite(total) else _WORST)


class HeldOut:
    """Examples that are not trained on, ready to score a model."""

    def __init__(
        self, objective: Objective, evaluate: Evaluator, labels: np.ndarray, curves: bool, ids: np.ndarray | None = None
    ) -> None:
        """With `curves`, each tally holds what the report draws, which takes a sort. `ids` are the rows' people."""
        self._objective = objective
        self._curves = curves
        self.evaluate = evaluate
        self.labels = labels
        self.ids = ids
        self.measured = Measured({}, None, None)  # at the last call

    def tally(self, model: Variables) -> Tally:
        self.measured = measured = self.evaluate(model)
        return tally_of(self._objective, measured, self.labels, self._curves)

    def loss_sum(self, model: Variables) -> LossSum:
        return loss_sum_of(self.evaluate(model), counted_labels(self._objective.encoding, self.labels))


def _ask(holder: Holder, model: Variables) -> Tally:
    return holder.held_out.tally(model)


def _combine(tallies: Mapping[Any, Tally], objective: Objective) -> Row:
    return figures(objective, merged(list(tallies.values()))) if tallies else dict.fromkeys(objective.columns)


SCORES = Question("evaluate", _ask, _combine, lambda sent, objective: checked_tally(objective, sent))


def _read_loss(sent: Any, context: None) -> LossSum | None:
    """Return the `LossSum` that a device has sent, or None if it is malformed."""
    if not isinstance(sent, dict) or sent.keys() != set(LossSum._fields):
        return None
    is_sound = all(type(number) is float and math.isfinite(number) for number in sent.values())
    return LossSum(**sent) if is_sound and sent["validated"] > 0 else None


def _mean_loss(sums: Mapping[Any, LossSum], context: None) -> float:
    return sum(part.summed_loss for part in sums.values()) / sum(part.validated for part in sums.values())


VALIDATION_LOSS = Question(
    "validate",
    lambda holder, model: holder.validation and holder.validation.loss_sum(model),
    _mean_loss,
    _read_loss,
)
