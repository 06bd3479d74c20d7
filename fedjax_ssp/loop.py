"""A run in progress, on either clock: its records, its stop and its saved state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from fedjax_ssp.errors import InputError
from fedjax_ssp.executors.executor import Executor
from fedjax_ssp.scoring.scorer import Scorer
from fedjax_ssp.setup.experiment import FIXED_COLUMNS, Experiment
from fedjax_ssp.simulate import Moment, limit_reached
from fedjax_ssp.storage.journal import Journal
from fedjax_ssp.timing.events import NANOSECONDS, Event
from fedjax_ssp.timing.ledger import Ledger

Row = dict[str, Any]

_MAX_WAITING_EVENTS = 8192


class Clockwork(Protocol):
    """What drives the coordinator: the schedule, or the dispatcher of a real run."""

    def unfinished(self, time: int) -> Iterable[Event]: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Course(ABC):
    def __init__(self, experiment: Experiment, executor: Executor, clockwork: Clockwork, scorer: Scorer) -> None:
        self.experiment, self.config = experiment, experiment.config
        self.executor, self.scorer, self._clockwork = executor, scorer, clockwork
        work, task = experiment.workload, experiment.task
        self.time = -1
        self.stop: str | None = None
        self.ledger = Ledger(len(work.sizes), work.message_bytes)
        columns = list(dict.fromkeys([*FIXED_COLUMNS, *task.objective.metrics]))
        self.journal = Journal(experiment.federation.names, columns, task.pace.judge)
        self._updates_before = 0  # at the moment before the present one
        self._accuracy: float | None = None  # if an evaluation came in at the present moment

    @abstractmethod
    def _moments(self) -> Iterator[Moment]:
        """From now to the stop, each already played on the executor."""

    def _evaluations(self, moment: Moment) -> list[Row]:
        """The rows that are finished at this moment."""
        return [self.measure()] if moment.evaluate else []

    def advance(self) -> Iterator[list[Row]]:
        """Run to the stop. Yield after each moment, with its new rows of metrics."""
        if self.time >= 0 and self._check_stop(limit_reached(self.config.stop, self.time, self.ledger.updates)):
            return
        for moment in self._moments():
            if moment.time > self.time:
                self.time, self._updates_before, self._accuracy = moment.time, self.ledger.updates, None
            self.ledger.record(moment.events)
            self.journal.waiting += moment.events
            if moment.evaluate or len(self.journal.waiting) > _MAX_WAITING_EVENTS:
                self.journal.settle(self.executor.reports())
            rows = self._evaluations(moment)
            for row in rows:
                self.journal.add_row(row)
                self._accuracy = max(self._accuracy or 0.0, row["accuracy"] or 0.0)
            self._check_stop(moment.stop)
            yield rows
            if self.stop:
                return

    def _check_stop(self, reason: str | None) -> bool:
        if self._accuracy is not None:
            if self.config.stop.accuracy is not None and self._accuracy >= self.config.stop.accuracy:
                reason = "accuracy"
            elif self.journal.all_refused(self.experiment.workload.remaining(self.time)):
                reason = "diverged"
        self.stop = reason
        return reason is not None

    def _counters(self) -> Row:
        """A row that still lacks its scores."""
        ledger = self.ledger
        traffic = {"updates": ledger.updates, "bytes_up": ledger.bytes_up, "bytes_down": ledger.bytes_down}
        steps = ledger.steps + ledger.extra_steps
        return {"time": self.time / NANOSECONDS, **traffic, "loss": None, "accuracy": None, "steps": steps}

    def measure(self) -> Row:
        return self._counters() | self.scorer.means((self.ledger.updates, self.journal.counts["replacements"]))

    def totals(self) -> dict[str, Any]:
        return self.ledger.totals(self.time, self._clockwork.unfinished(self.time))

    def extra_files(self) -> dict[str, str]:
        return {}

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self.journal.settle(self.executor.reports())
        arrays, executor = self.executor.state()
        return arrays, {
            "time": self.time,
            "updates_before": self._updates_before,
            "accuracy": self._accuracy,
            "executor": executor,
            "schedule": self._clockwork.state(),
            "ledger": self.ledger.state(),
            "journal": self.journal.state(),
        }

    def restore(self, arrays: dict[str, Any], document: dict[str, Any]) -> None:
        self.time, self._updates_before, self._accuracy = (
            document[key] for key in ("time", "updates_before", "accuracy")
        )
        if passed := limit_reached(self.config.stop, self.time - 1, self._updates_before):
            raise InputError(
                f"stop.{passed}: the run is past that already, at {self.time / NANOSECONDS:g} s and "
                f"{document['ledger']['updates']} updates. Give a later stop, or another --out."
            )
        self.executor.restore(arrays, document["executor"])
        self._clockwork.restore(document["schedule"])
        self.ledger.restore(document["ledger"])
        self.journal.restore(document["journal"])
