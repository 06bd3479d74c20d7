"""The scores and the validation loss, as questions: each device tallies its held-out examples."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.models.objective import Measured, Objective, counted_labels
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.scoring.tally import Row, Tally, binned, checked_tally, figures, merged, tally_of

_WORST = 1e300  # JSON has no infinity


class LossSum(NamedTuple):
    validated: float  # labels
    summed_loss: float


class HeldOut:
    def __init__(self, objective: Objective, evaluate: Evaluator, labels: np.ndarray, curves: bool) -> None:
        """`curves` says whether every tally holds what the report draws, which takes a sort."""
        self._objective, self._evaluate, self._labels, self._curves = objective, evaluate, labels, curves
        self.measured = Measured({}, None, None)  # at the last call

    def tally(self, model: Variables) -> Tally:
        self.measured = measured = self._evaluate(model)
        return tally_of(self._objective, measured, self._labels, self._curves)

    def loss_sum(self, model: Variables) -> LossSum:
        weights = counted_labels(self._objective.encoding, self._labels)
        with np.errstate(invalid="ignore"):
            total = (self._evaluate(model).values["loss"].astype(float) * weights).sum()
        return LossSum(float(weights.sum()), float(total) if np.isfinite(total) else _WORST)


def _ask(holder: Holder, model: Variables) -> Tally:
    return holder.held_out.tally(model)


def _combine(tallies: Mapping[Any, Tally], objective: Objective) -> Row:
    return figures(objective, merged(list(tallies.values()))) if tallies else dict.fromkeys(objective.columns)


SCORES = Question("evaluate", _ask, _combine, lambda sent, objective: checked_tally(objective, sent), for_sites=binned)


def _read_loss(sent: Any, context: None) -> LossSum | None:
    if not isinstance(sent, dict) or sent.keys() != set(LossSum._fields):
        return None
    is_sound = all(type(number) is float and math.isfinite(number) for number in sent.values())
    return LossSum(**sent) if is_sound and sent["validated"] > 0 else None


def _mean_loss(sums: Mapping[Any, LossSum], context: None) -> float:
    return sum(one.summed_loss for one in sums.values()) / sum(one.validated for one in sums.values())


VALIDATION_LOSS = Question(
    "validate",
    lambda holder, model: holder.validation and holder.validation.loss_sum(model),
    _mean_loss,
    _read_loss,
    for_sites=lambda loss_sum: loss_sum,
)
