"""A simulated run in progress: its schedule, its executor and its records."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import psutil

from fedjax_ssp.errors import InputError
from fedjax_ssp.execution.executor import Executor
from fedjax_ssp.execution.mesh import MeshExecutor
from fedjax_ssp.execution.serial import SerialExecutor
from fedjax_ssp.runs.experiment import FIXED_COLUMNS, Experiment
from fedjax_ssp.runs.journal import Journal
from fedjax_ssp.runs.scores import Scorer
from fedjax_ssp.simulate import Player, limit_reached, moments
from fedjax_ssp.timing.events import NANOSECONDS, nanoseconds
from fedjax_ssp.timing.ledger import Ledger
from fedjax_ssp.timing.schedule import Schedule

_MAX_WAITING_EVENTS = 8192
_log = logging.getLogger(__name__)


def make_executor(experiment: Experiment) -> Executor:
    recipe, data, shapes = experiment.recipe, experiment.setting.data, experiment.shapes
    _announce_memory(experiment)
    if experiment.config.runtime.executor == "mesh":
        return MeshExecutor(recipe, data, shapes, experiment.workload, jax.devices())
    if jax.process_count() > 1:
        raise InputError("runtime.executor: serial runs in one process only")
    return SerialExecutor(recipe, data, shapes)


def _announce_memory(experiment: Experiment) -> None:
    def nbytes(shapes: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))

    shapes, work, name = experiment.shapes, experiment.workload, experiment.config.method.name
    devices = len(work.sizes)
    memory = nbytes(shapes.memory) * devices
    if memory:
        _log.info("%s keeps %.1f MiB of state for the %s devices.", name, memory / 2**20, f"{devices:,}")
    slots = nbytes((shapes.upload, shapes.kept, shapes.offer)) * min(devices, work.places * jax.device_count())
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    available = limit * jax.device_count() if limit else psutil.virtual_memory().total * jax.process_count()
    if memory + slots > available:
        raise InputError(
            f"method.name: {name} needs {memory / 2**30:.1f} GiB for {devices:,} devices (data.devices) and "
            f"{slots / 2**30:.1f} GiB for those at work (fleet.concurrency), but there are {available / 2**30:.1f} GiB"
        )


class Simulation:
    def __init__(self, experiment: Experiment) -> None:
        self.config = config = experiment.config
        work, recipe = experiment.workload, experiment.recipe
        self.time = -1
        self.stop: str | None = None
        self.executor = make_executor(experiment)
        self.ledger = Ledger(len(work.sizes), work.message_bytes)
        self.scorer = Scorer(experiment, self.executor)
        columns = list(dict.fromkeys([*FIXED_COLUMNS, *recipe.objective.metrics]))
        self.journal = Journal(experiment.setting.names, columns, recipe.pace.judge)
        self._schedule = Schedule(config, recipe.pace, work)
        self._player = Player(self.executor, work.sizes, self._schedule.due)
        self._updates_before = 0  # at the moment before the present one
        self._accuracy: float | None = None  # if it was evaluated at the present moment

    def advance(self) -> Iterator[dict[str, Any] | None]:
        """Run to the stop. Yield after each moment, with the row of its evaluation if it had one."""
        if self.time >= 0 and self._check_stop(limit_reached(self.config.stop, self.time, self.ledger.updates)):
            return
        every = nanoseconds(self.config.eval.every or 1)
        for moment in moments(self._schedule, self.config.stop, every, self.time):
            if moment.time > self.time:
                self.time, self._updates_before, self._accuracy = moment.time, self.ledger.updates, None
            self._player.play(moment.events)
            self.ledger.record(moment.events)
            self.journal.waiting += moment.events
            if moment.evaluate or len(self.journal.waiting) > _MAX_WAITING_EVENTS:
                self.journal.settle(self.executor.reports())
            row = self.measure() if moment.evaluate else None
            if row:
                self.journal.add_row(row)
                self._accuracy = row["accuracy"] or 0.0
            self._check_stop(moment.stop)
            yield row
            if self.stop:
                return

    def _check_stop(self, reason: str | None) -> bool:
        if self._accuracy is not None:
            if self.config.stop.accuracy is not None and self._accuracy >= self.config.stop.accuracy:
                reason = "accuracy"
            elif self.journal.all_refused(len(self._schedule.coordinator.gate.clocks)):
                reason = "diverged"
        self.stop = reason
        return reason is not None

    def measure(self) -> dict[str, Any]:
        ledger = self.ledger
        traffic = {"updates": ledger.updates, "bytes_up": ledger.bytes_up, "bytes_down": ledger.bytes_down}
        scores = self.scorer.means((ledger.updates, self.journal.counts["replacements"]))
        return {
            "time": self.time / NANOSECONDS,
            **traffic,
            "loss": None,
            **scores,
            "steps": ledger.steps + ledger.extra_steps,
        }

    def totals(self) -> dict[str, Any]:
        return self.ledger.totals(self.time, self._schedule.unfinished(self.time))

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self.journal.settle(self.executor.reports())
        arrays, executor = self.executor.state()
        return arrays, {
            "time": self.time,
            "updates_before": self._updates_before,
            "accuracy": self._accuracy,
            "executor": executor,
            "schedule": self._schedule.state(),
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
        self._schedule.restore(document["schedule"])
        self.ledger.restore(document["ledger"])
        self.journal.restore(document["journal"])
