"""Evaluation by the devices, each on its own held-out examples, while the training goes on."""

import logging
from collections import deque
from typing import Any

from fedjax_ssp.core.task import Task
from fedjax_ssp.deploy.calls import Call
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.pool import WorkerPool
from fedjax_ssp.net import wire
from fedjax_ssp.scoring.scorer import OWN_ROWS, slowest_quarter_of
from fedjax_ssp.scoring.tally import Row, Tally, checked_tally, figures, merged

# Models must not pile up for a site that is cut off, or slow to evaluate. Further evaluations are left out.
_MAX_OPEN = 2
_log = logging.getLogger(__name__)


class DeviceScorer:
    """An evaluation counts the devices that answer in time."""

    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher, task: Task) -> None:
        self._pool, self._dispatcher = pool, dispatcher
        self._objective, self._seconds = task.objective, task.config.runtime.timeout
        self._open: deque[tuple[Row, list[Call]]] = deque()
        self._last: dict[int, Tally] = {}
        self._is_served = task.config.is_served
        self._tells_scores = task.config.privacy.level != "example"
        self._named: set[int | None] = set()  # in a warning

    def start(self, row: Row, version: Any) -> None:
        if self._is_served and len(self._open) >= _MAX_OPEN:
            return
        model, ask = wire.arrays(self._dispatcher.executor.model()._replace(frozen={})), self._pool.calls.ask
        self._open.append(
            (row, [ask(device, "evaluate", self._seconds, model=model) for device in self._pool.present()])
        )

    def finished(self, wait: bool) -> list[Row]:
        rows = []
        while self._open and (wait or all(call.is_over for call in self._open[0][1])):
            row, calls = self._open.popleft()
            self._pool.calls.wait_for(calls)
            tallies = {
                call.device: checked_tally(self._objective, call.answer["tally"]) for call in calls if call.answer
            }
            self._last = {device: tally for device, tally in tallies.items() if tally}
            for device in sorted(tallies.keys() - self._last.keys() - self._named) if self._tells_scores else ():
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
        if None not in self._named:
            self._named.add(None)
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
        return figures(self._objective, merged(tallies)) if tallies else dict.fromkeys(self._objective.columns)
