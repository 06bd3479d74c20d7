"""A run in progress: its parts, how far it has come, and what it comes to."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from fedjax_ssp.config import Config, PrivacyConfig
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.schedule.ledger import Ledger
from fedjax_ssp.schedule.lifecycle import Lifecycle, limit_reached
from fedjax_ssp.schedule.virtual_clock import Schedule
from fedjax_ssp.scoring.scorer import LocalScorer, Scorer
from fedjax_ssp.scoring.tally import Row, curves
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.objective import FIXED_COLUMNS
from fedjax_ssp.simulate.choice import make_executor
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder
from fedjax_ssp.storage.journal import Journal
from fedjax_ssp.storage.saved_model import try_saving
from fedjax_ssp.storage.writer import RunWriter
from fedjax_ssp.transforms.privacy.accounting import epsilon_of
from fedjax_ssp.transforms.secure_aggregation import integer_sum_in


@dataclass(frozen=True)
class Result:
    """A finished run."""

    model: TrainedModel
    metrics: list[dict[str, Any]]  # the rows of metrics.csv
    summary: dict[str, Any]  # summary.json
    config: Config  # with every default filled in
    by_device: list[dict[str, Any]] = field(default_factory=list)  # the rows of by_device.csv
    _curves: dict[str, Any] = field(default_factory=dict, repr=False)  # for `figures`, as is the folder
    _folder: Path | None = field(default=None, repr=False)

    @property
    def params(self) -> dict[str, Any]:
        """The final global model's parameters, as a nested dict of arrays."""
        return self.model.params


def device_rows(experiment: Experiment, steps: list[Any], figures: dict[int, Row]) -> list[Row]:
    """The rows of `by_device.csv`. A device with no test rows of its own has no figures."""
    federation, columns = experiment.federation, dict.fromkeys(["loss", "accuracy", *experiment.task.objective.columns])
    devices = zip(federation.names, federation.data.public_sizes.tolist(), steps, strict=True)
    return [
        {"device": name, "examples": examples, "steps": own_steps} | columns | figures.get(device, {})
        for device, (name, examples, own_steps) in enumerate(devices)
    ]


class Run:
    def __init__(self, experiment: Experiment, clock: Lifecycle, executor: Executor, scorer: Scorer) -> None:
        self.experiment, self.config = experiment, experiment.config
        self.clock, self.executor, self.scorer = clock, executor, scorer
        work, task = experiment.workload, experiment.task
        self.population_shares = experiment.federation.data.shares()
        self.ledger = Ledger(len(work.sizes), work.message_bytes)
        columns = list(dict.fromkeys([*FIXED_COLUMNS, *task.objective.columns]))
        self.journal = Journal(experiment.federation.names, columns, task.extra_work().compares_losses)
        self.time = -1
        self.newest_rows: list[Row] = []  # the evaluations that came in at this very time
        self._updates_before = 0  # at the time before this one

    @staticmethod
    def simulated(experiment: Experiment) -> "Run":
        executor = make_executor(
            experiment.task, experiment.federation.data, experiment.shapes.stores, experiment.workload
        )
        return Run(
            experiment, Schedule(experiment.config, experiment.workload), executor, LocalScorer(experiment, executor)
        )

    def move_to(self, time: int) -> None:
        if time > self.time:
            self.time, self._updates_before, self.newest_rows = time, self.ledger.updates, []

    def write_events(self) -> None:
        self.journal.settle(self.executor.reports())

    def start_evaluation(self) -> None:
        ledger = self.ledger
        traffic = {"updates": ledger.updates, "bytes_up": ledger.bytes_up, "bytes_down": ledger.bytes_down}
        steps = ledger.steps + ledger.extra_steps
        row = {"time": self.time / NANOSECONDS, **traffic, "loss": None, "accuracy": None, "steps": steps}
        self.scorer.start(row, version=(self.clock.coordinator.version, ledger.offers))

    def add_row(self, row: Row) -> None:
        self.journal.add_row(row)
        self.newest_rows.append(row)

    def settle(self, writer: RunWriter | None) -> None:
        """Called at the start, and once each moment's events have been played."""

    def finish(self, stopped_by: str, wall_seconds: float) -> Result:
        experiment, journal, objective = self.experiment, self.journal, self.experiment.task.objective
        self.write_events()
        self.scorer.finished(wait=True)
        self.start_evaluation()
        last = self.scorer.finished(wait=True)[-1]
        if not journal.rows or journal.rows[-1]["time"] != last["time"]:
            journal.add_row(last)
        if journal.counts["refused_updates"] == journal.counts["arrivals"] > 0:
            stopped_by = "diverged"
        if self.has_outgrown_range():
            stopped_by = "secure_range"
        final = jax.device_get(self.executor.model()._replace(frozen=experiment.task.start.frozen))
        model = TrainedModel(experiment.network, final, objective.encoding)
        summary = self.summary(stopped_by, wall_seconds, last)
        return Result(model, journal.rows, summary, self.config, self.by_device(), self.curves())

    def summary(self, stopped_by: str, wall_seconds: float, last: Row) -> dict[str, Any]:
        """`last` is the newest row of the metrics."""
        experiment, counts, data = self.experiment, self.journal.counts, self.experiment.federation.data
        slowest_quarter, its_data = self.scorer.slowest_quarter()
        return {
            "method": self.config.method.name,
            "stopped_by": stopped_by,
            "trainable_parameters": sum(leaf.size for leaf in jax.tree.leaves(experiment.task.start.params)),
            "scores": list(experiment.task.objective.scores),
            **last,
            "slowest_quarter_accuracy": slowest_quarter,
            "slowest_quarter_data": its_data,
            **self.ledger.totals(self.time, self.clock.unfinished(self.time)),
            **{key: counts[key] for key in ("comparisons", "replacements", "refused_updates", "clipped_updates")},
            **self._privacy_summary(),
            "faulty_devices": [experiment.federation.names[device] for device in experiment.task.faulty],
            "devices": len(data.sizes),
            "examples": data.examples,
            "test_examples": data.test_examples,
            "unlabelled_rows": data.unlabelled,
            "group_column": data.encoding.group_column,
            "positive_class": data.encoding.positive_class,
            "test_data": "held out of each device's examples" if data.test_is_held_out else "given",
            "accelerators": len(self.executor.accelerators),
            "wall_seconds": wall_seconds,
            "format_version": FORMAT_VERSION,
        }

    def by_device(self) -> list[Row]:
        rows = device_rows(self.experiment, self.ledger.steps_by_device(), self.scorer.by_device())
        if self.config.privacy.level is None:
            return rows
        return [row | {"epsilon": epsilon} for row, epsilon in zip(rows, self.epsilons(), strict=True)]

    def epsilons(self) -> list[float]:
        spent, delta = self.experiment.task.spent_at_start, self.config.privacy.delta
        cost = functools.cache(lambda mechanism, steps: epsilon_of({**spent, mechanism: steps}, delta))
        return [*map(cost, self.experiment.task.mechanisms, self.clock.spent_by(self.time))]

    def _privacy_summary(self) -> dict[str, Any]:
        privacy, found = self.config.privacy, dict[str, Any]()
        if privacy.level:
            found |= {"privacy_level": privacy.level, "epsilon": max(self.epsilons()), "delta": privacy.delta}
        if privacy.secure_sum:
            found |= {"secure_sum": privacy.secure_sum, "values_cut": self._values_cut()}
        return found

    def _values_cut(self) -> int:
        return int(integer_sum_in(self.executor.aggregator_state()).values_cut.max())

    def has_outgrown_range(self) -> bool:
        """Whether secure sums have cut values. A range below the default asks for that."""
        privacy = self.config.privacy
        return bool(privacy.secure_sum and privacy.secure_range >= PrivacyConfig().secure_range and self._values_cut())

    def curves(self) -> dict[str, Any]:
        tally = self.scorer.tally()
        return curves(tally, self.experiment.task.objective.encoding.classes) if tally else {}

    def more_files(self) -> dict[str, str]:
        return {}

    def try_saving(self, folder: RunFolder) -> None:
        task = self.experiment.task
        try_saving(folder, task.start.collections(), task.objective.encoding)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Named arrays and a JSON document."""
        self.write_events()
        arrays, executor = self.executor.state()
        return arrays, {
            "time": self.time,
            "updates_before": self._updates_before,
            "newest_rows": list(self.newest_rows),
            "executor": executor,
            "schedule": self.clock.state(),
            "ledger": self.ledger.state(),
            "journal": self.journal.state(),
        }

    def restore(self, arrays: dict[str, Any], document: dict[str, Any]) -> None:
        self.time, self._updates_before = document["time"], document["updates_before"]
        if document["format_version"] == 1:
            document["newest_rows"] = [] if document["accuracy"] is None else [{"accuracy": document["accuracy"]}]
        self.newest_rows = document["newest_rows"]
        if passed := limit_reached(self.config.stop, self.time - 1, self._updates_before):
            raise InputError(
                f"stop.{passed}: the run is past that already, at {self.time / NANOSECONDS:g} s and "
                f"{document['ledger']['updates']} updates. Give a later stop, or another --out."
            )
        self.executor.restore(arrays, document["executor"])
        self.clock.restore(document["schedule"])
        self.ledger.restore(document["ledger"])
        self.journal.restore(document["journal"])
