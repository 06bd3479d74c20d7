"""Evaluation by the devices, each on its own held-out examples, while the training goes on."""

from collections import deque
from typing import Any

from fedjax_ssp.executors.task import Task
from fedjax_ssp.realtime.calls import Call
from fedjax_ssp.realtime.dispatcher import Dispatcher
from fedjax_ssp.realtime.pool import WorkerPool
from fedjax_ssp.scoring.scorer import OWN_ROWS, slowest_quarter_of
from fedjax_ssp.scoring.tally import Row, Tally, figures, merged
from fedjax_ssp.transports import wire


class DeviceScorer:
    """An evaluation counts the devices that answer in time."""

    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher, task: Task) -> None:
        self._pool, self._dispatcher = pool, dispatcher
        self._objective, self._seconds = task.objective, task.config.runtime.timeout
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
            rows.append(row | self._figures(self._last))
        return rows

    def slowest_quarter(self) -> tuple[float | None, str]:
        slowest = slowest_quarter_of(self._dispatcher.speeds.step_seconds())
        return self._figures([call for call in self._last if call.device in slowest]).get("accuracy"), OWN_ROWS

    def tally(self) -> Tally | None:
        return _tally(self._last)

    def by_device(self) -> dict[int, Row]:
        return {call.device: self._figures([call]) for call in self._last if call.answer}

    def _figures(self, calls: list[Call]) -> Row:
        tally = _tally(calls)
        return dict.fromkeys(self._objective.columns) if tally is None else figures(self._objective, tally)


def _tally(calls: list[Call]) -> Tally | None:
    tallies = [Tally(**call.answer) for call in calls if call.answer]
    return merged(tallies) if tallies else None
