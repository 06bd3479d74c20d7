"""The scores, as a question: each device tallies its held-out examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.models.objective import Measured, Objective
from fedjax_ssp.question import Holder, Question
from fedjax_ssp.scoring.evaluator import Evaluator
from fedjax_ssp.scoring.tally import Row, Tally, binned, checked_tally, figures, merged, tally_of


class HeldOut:
    def __init__(self, objective: Objective, evaluate: Evaluator, labels: np.ndarray, curves: bool) -> None:
        """`curves` says whether every tally holds what the report draws, which takes a sort."""
        self._objective, self._evaluate, self._labels, self._curves = objective, evaluate, labels, curves
        self.measured = Measured({}, None, None)  # at the last call

    def tally(self, model: Variables) -> Tally:
        self.measured = measured = self._evaluate(model)
        return tally_of(self._objective, measured, self._labels, self._curves)


def _ask(holder: Holder, model: Variables) -> Tally:
    return holder.held_out.tally(model)


def _combine(tallies: Mapping[Any, Tally], objective: Objective) -> Row:
    return figures(objective, merged(list(tallies.values()))) if tallies else dict.fromkeys(objective.columns)


SCORES = Question("evaluate", _ask, _combine, lambda sent, objective: checked_tally(objective, sent), for_sites=binned)
