"""Evaluation by the devices, each on its own test split, while the training goes on."""

import logging
import math
from collections import deque
from typing import Any

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.messages import AboutModel, Answered, Evaluate, Validate
from fedjax_ssp.deploy.pool import TrainingPool
from fedjax_ssp.disclosure.limits import EVALUATIONS
from fedjax_ssp.net import wire
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.scoring.question import SCORES, VALIDATION_LOSS, LossSum
from fedjax_ssp.scoring.scorer import OWN_ROWS, Validating, slowest_quarter_of
from fedjax_ssp.scoring.tally import Row, Tally, merged
from fedjax_ssp.scoring.trainer_scorer import TrainerScores
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.trainers.description import read_scores

# Models must not pile up for a site that is cut off, or slow to evaluate. Further evaluations are left out.
_MAX_OPEN = 2
_SLACK = 3  # times the usual length of what a trainer must do before it answers
_log = logging.getLogger(__name__)


class DeviceScorer:
    """Pools the scores of the devices that answer in time."""

    def __init__(self, pool: TrainingPool, dispatcher: Dispatcher, experiment: Experiment) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._objective = experiment.task.objective
        self._seconds = experiment.config.runtime.timeout
        self._open: deque[tuple[Row, list[Call[Answered]]]] = deque()
        self._last: dict[int, Tally] = {}
        self._is_served = experiment.config.is_served
        self._named: set[int] = set()  # in a warning
        self._has_warned_of_one_class = False
        self._without_scores: set[int] = set()  # at the last evaluation
        self._is_private = experiment.config.privacy.level == "example"
        self._left = EVALUATIONS
        self._to_skip = 0

    def start(self, row: Row, version: Any, model: Variables | None = None) -> None:
        if self._to_skip:
            self._to_skip -= 1
        elif not (self._is_served and len(self._open) >= _MAX_OPEN):
            self._open.append((row, self._ask(Evaluate, model or self._dispatcher.executor.model())))
            # A site answers only so many. Past half of them, they become ever rarer, so that the last model gets one.
            self._to_skip = max(0, int((EVALUATIONS / 2 / max(self._left, 1)) ** 2) - 1)

    def validate(self, model: Variables) -> Validating:
        calls = self._ask(Validate, model)

        def answers(wait: bool) -> dict[int, LossSum] | None:
            if not (wait or all(call.is_over for call in calls)):
                return None
            self._pool.calls.wait_for(calls)
            sums = {call.device: VALIDATION_LOSS.read(call.answer.answer, None) for call in calls if call.answer}
            return {device: loss for device, loss in sums.items() if loss}

        return answers

    def _ask(self, order: type[AboutModel], model: Variables) -> list[Call[Answered]]:
        arrays = wire.arrays(model.shared_part())
        executor = self._dispatcher.executor
        return [
            self._pool.calls.ask(device, order(arrays, executor.acknowledgement(device)), self._seconds)
            for device in self._pool.ready()
        ]

    def finished(self, wait: bool) -> list[Row]:
        rows = []
        if wait:  # the next evaluation is of a model that may be saved
            self._to_skip = 0
        while self._open and (wait or all(call.is_over for call in self._open[0][1])):
            row, calls = self._open.popleft()
            self._pool.calls.wait_for(calls)
            sent = {call.device: call.answer.answer for call in calls if call.answer}
            left = [call.answer.left for call in calls if call.answer]
            self._left = min((count for count in left if count is not None), default=self._left)
            rows.append(row | self._pooled(sent))
        return rows

    def _pooled(self, sent: dict[int, Any]) -> Row:
        """Keep the devices' answers to one evaluation, and return their pooled figures."""
        tallies = {
            device: SCORES.read(fields, self._objective) for device, fields in sent.items() if fields is not None
        }
        self._last = {device: tally for device, tally in tallies.items() if tally}
        self._note_malformed(tallies.keys() - self._last.keys())
        self._note_without_scores(sent)
        has_overflowed = tallies and not self._last  # which is divergence, and no lack of scores
        return self._pooled_figures() | ({"loss": math.nan} if has_overflowed else {})

    def _note_malformed(self, devices: set[int]) -> None:
        for device in sorted(devices - self._named):
            self._named.add(device)
            _log.warning(
                "%s is left out of the scores: its own are not finite, or malformed.", self._pool.describe(device)
            )

    def _note_without_scores(self, sent: dict[int, Any]) -> None:
        silent = {device for device, answer in sent.items() if answer is None and not self._is_private}
        self._without_scores = silent | {device for device, tally in self._last.items() if len(tally.withheld)}
        for device in sorted(self._without_scores - self._named):
            self._named.add(device)
            if device in silent:
                problem = f"sends no score, since {self._why_silent()}"
            else:
                problem = (
                    "is in the loss but not in every score, since too few people in its test split have some outcome"
                )
            _log.warning("%s %s.", self._pool.describe(device), problem)

    def _why_silent(self) -> str:
        return "its test split is too small or it has sent all that it approved"

    def without_scores(self) -> list[str]:
        """Return the sites that withheld some scores at the last evaluation, or all."""
        return [str(self._pool.records[device].name) for device in sorted(self._without_scores)]

    def _pooled_figures(self) -> Row:
        found = self._figures(list(self._last.values()))
        tally = self.tally()
        if not (tally and self._objective.encoding.outputs == 2 and len({*tally.confusion[:, 0]}) == 1):
            return found
        if not self._has_warned_of_one_class:
            self._has_warned_of_one_class = True
            _log.warning("The test splits have only one class, so there is no score but the loss.")
        return dict.fromkeys(found) | {"loss": found["loss"]}

    def slowest_quarter(self) -> tuple[float | None, str]:
        slowest = slowest_quarter_of(self._dispatcher.speeds.step_seconds())
        return self._figures([self._last[device] for device in slowest if device in self._last]).get(
            "accuracy"
        ), OWN_ROWS

    def tally(self) -> Tally | None:
        return merged(list(self._last.values())) if self._last else None

    def by_device(self) -> dict[int, Row]:
        return {device: self._figures([tally]) for device, tally in self._last.items()}

    def _figures(self, tallies: list[Tally]) -> Row:
        return SCORES.combine(dict(enumerate(tallies)), self._objective)


class SiteTrainerScorer(DeviceScorer):
    """Pools the metrics of the sites' own trainers."""

    def __init__(self, pool: TrainingPool, dispatcher: Dispatcher, experiment: Experiment) -> None:
        super().__init__(pool, dispatcher, experiment)
        assert experiment.trainers
        self._scores = TrainerScores(experiment, pool.describe)
        self._has_metrics = bool(experiment.trainers.metrics)
        # A trainer finishes its job before it evaluates.
        evaluating = max(trainer.evaluation_seconds for trainer in experiment.trainers.described.values())
        self._seconds += _SLACK * (evaluating + experiment.workload.slowest_job() / NANOSECONDS)

    def _ask(self, order: type[AboutModel], model: Variables) -> list[Call[Answered]]:
        return super()._ask(order, model) if self._has_metrics else []

    def _pooled(self, sent: dict[int, Any]) -> Row:
        read = {device: read_scores(fields) for device, fields in sent.items() if fields is not None}
        scores = {device: found for device, found in read.items() if found}
        self._note_malformed(read.keys() - scores.keys())
        self._note_without_scores(sent)
        return self._scores.note(scores)

    def _why_silent(self) -> str:
        return "its trainer gives none, has too few test examples, or has sent all that the site approved"

    def slowest_quarter(self) -> tuple[float | None, str]:
        return self._scores.slowest_quarter(self._dispatcher.speeds.step_seconds())

    def by_device(self) -> dict[int, Row]:
        return self._scores.by_device()
