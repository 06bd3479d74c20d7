"""Evaluation by the devices, each on its own held-out examples, while the training goes on."""

from collections import deque
from typing import Any

import numpy as np

from fedjax_ssp.executors.task import Task
from fedjax_ssp.realtime.calls import Call
from fedjax_ssp.realtime.dispatcher import Dispatcher
from fedjax_ssp.realtime.pool import WorkerPool
from fedjax_ssp.scoring.scorer import OWN_ROWS, Row, slowest_quarter_of
from fedjax_ssp.transports import wire


class DeviceScorer:
    """An evaluation counts the devices that answer in time."""

    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher, task: Task) -> None:
        self._pool, self._dispatcher = pool, dispatcher
        self._measures, self._seconds = ["loss", *task.objective.metrics], task.config.runtime.timeout
        self._open: deque[tuple[Row, list[Call]]] = deque()
        self._last: list[Call] = []

    def start(self, row: Row, version: Any) -> None:
        model, ask = wire.arrays(self._dispatcher.executor.model()._replace(frozen={})), self._pool.calls.ask
        self._open.append(
            (row, [ask(device, "evaluate", self._seconds, model=model) for device in self._pool.present()])
        )

    def finished(self, wait: bool) -> list[Row]:
        rows = []
        while self._open and (wait or all(call.is_over for call in self._open[0][1])):
            row, self._last = self._open.popleft()
            self._pool.calls.wait_for(self._last)
            rows.append(row | self._means(self._last))
        return rows

    def slowest_quarter(self) -> tuple[float | None, str]:
        slowest = slowest_quarter_of(self._dispatcher.speeds.step_seconds())
        return self._means([call for call in self._last if call.device in slowest]).get("accuracy"), OWN_ROWS

    def _means(self, calls: list[Call]) -> Row:
        answers = [call.answer for call in calls if call.answer]
        weights = [self._pool.summaries[call.device].evaluated_examples for call in calls if call.answer]
        return {
            name: float(np.average([one[name] for one in answers], weights=weights)) if answers else None
            for name in self._measures
        }
