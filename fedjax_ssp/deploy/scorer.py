"""Evaluation by the devices, each on its own held-out examples, while the training goes on."""

import logging
from collections import deque
from functools import partial
from typing import Any

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.pool import WorkerPool
from fedjax_ssp.net import wire
from fedjax_ssp.question import Question
from fedjax_ssp.scoring.question import SCORES, VALIDATION_LOSS, LossSum
from fedjax_ssp.scoring.scorer import OWN_ROWS, Validating, slowest_quarter_of
from fedjax_ssp.scoring.tally import Row, Tally, merged
from fedjax_ssp.setup.experiment import Experiment

# Models must not pile up for a site that is cut off, or slow to evaluate. Further evaluations are left out.
_MAX_OPEN = 2
_log = logging.getLogger(__name__)


class DeviceScorer:
    """An evaluation counts the devices that answer in time."""

    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher, experiment: Experiment) -> None:
        self._pool, self._dispatcher = pool, dispatcher
        self._objective, self._seconds = experiment.task.objective, experiment.config.runtime.timeout
        self._open: deque[tuple[Row, list[Call]]] = deque()
        self._last: dict[int, Tally] = {}
        self._is_served = experiment.config.is_served
        self._named: set[int] = set()  # in a warning
        self._has_warned_of_one_class = False

    def start(self, row: Row, version: Any, model: Variables | None = None) -> None:
        if not (self._is_served and len(self._open) >= _MAX_OPEN):
            self._open.append((row, self._ask(SCORES, model or self._dispatcher.executor.model())))

    def validate(self, model: Variables) -> Validating:
        calls = self._ask(VALIDATION_LOSS, model)

        def answers(wait: bool) -> dict[int, LossSum] | None:
            if not (wait or all(call.is_over for call in calls)):
                return None
            self._pool.calls.wait_for(calls)
            sums = {call.device: VALIDATION_LOSS.read(call.answer["answer"], None) for call in calls if call.answer}
            return {device: one for device, one in sums.items() if one}

        return answers

    def _ask(self, question: Question, model: Variables) -> list[Call]:
        ask = partial(
            self._pool.calls.ask, kind=question.name, seconds=self._seconds, model=wire.arrays(model.changing())
        )
        return [ask(device, standing=self._dispatcher.executor.standing(device)) for device in self._pool.present()]

    def finished(self, wait: bool) -> list[Row]:
        rows = []
        while self._open and (wait or all(call.is_over for call in self._open[0][1])):
            row, calls = self._open.popleft()
            self._pool.calls.wait_for(calls)
            sent = {call.device: call.answer["answer"] for call in calls if call.answer}
            tallies = {device: SCORES.read(one, self._objective) for device, one in sent.items() if one is not None}
            self._last = {device: tally for device, tally in tallies.items() if tally}
            for device in sorted(tallies.keys() - self._last.keys() - self._named):
                self._named.add(device)
                _log.warning(
                    "%s is left out of the scores: its own are not finite, or malformed.", self._pool.describe(device)
                )
            rows.append(row | self._whole_figures())
        return rows

    def _whole_figures(self) -> Row:
        found, tally = self._figures(list(self._last.values())), self.tally()
        if not (tally and self._objective.encoding.outputs == 2 and len({*tally.confusion[:, 0]}) == 1):
            return found
        if not self._has_warned_of_one_class:
            self._has_warned_of_one_class = True
            _log.warning("The held-out rows have one class alone, so there is no score but the loss.")
        return dict.fromkeys(found) | {"loss": found["loss"]}

    def slowest_quarter(self) -> tuple[float | None, str]:
        slowest = slowest_quarter_of(self._dispatcher.speeds.step_seconds())
        return self._figures([self._last[at] for at in slowest if at in self._last]).get("accuracy"), OWN_ROWS

    def tally(self) -> Tally | None:
        return merged(list(self._last.values())) if self._last else None

    def by_device(self) -> dict[int, Row]:
        return {device: self._figures([tally]) for device, tally in self._last.items()}

    def _figures(self, tallies: list[Tally]) -> Row:
        return SCORES.combine(dict(enumerate(tallies)), self._objective)
