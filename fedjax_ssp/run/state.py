"""A run in progress: its clock, executor and logs, its checkpointed state, and its result."""

import logging
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from fedjax_ssp.core.fetching import require_fetched
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.flow import flow_rows, ineligible_rows
from fedjax_ssp.data.survival import kaplan_meier
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.models.shapes import fitted_shapes
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.privacy import secure_aggregation
from fedjax_ssp.privacy.differential import ReportedEpsilons, epsilons_spent
from fedjax_ssp.run.method_metrics import MethodMetrics
from fedjax_ssp.run.part import RunPart
from fedjax_ssp.run.result import Result
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.schedule.lifecycle import Lifecycle, limit_reached
from fedjax_ssp.schedule.traffic import TrafficCounters
from fedjax_ssp.schedule.virtual_clock import VirtualClock
from fedjax_ssp.schedule.workload import steps_at_speed
from fedjax_ssp.scoring.best_model import BestModel
from fedjax_ssp.scoring.divergence import DivergenceWatch
from fedjax_ssp.scoring.scorer import LocalScorer, Scorer
from fedjax_ssp.scoring.tally import Row, closing_scores, curves
from fedjax_ssp.scoring.trainer_scorer import TrainerScorer
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.objective import FIXED_COLUMNS
from fedjax_ssp.setup.workload import job_steps
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.simulate.trainer_executor import TrainerExecutor
from fedjax_ssp.storage import unfinished_model
from fedjax_ssp.storage.event_log import EventLog
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder
from fedjax_ssp.storage.lost_jobs import LostJobs
from fedjax_ssp.storage.saved_model import try_saving
from fedjax_ssp.storage.writer import RunWriter

# Under this key a row carries its model through the scorer, which may answer late or leave the row out.
_MODEL = "\nmodel"
_log = logging.getLogger(__name__)


def device_rows(experiment: Experiment, steps: list[Any], figures: dict[int, Row]) -> list[Row]:
    """Return the rows of `by_device.csv`. A device with no test examples of its own has no scores."""
    federation = experiment.federation
    columns = dict.fromkeys(["loss", "accuracy", *experiment.task.objective.columns])
    devices = zip(federation.names, federation.data.public_sizes.tolist(), steps, strict=True)
    return [
        {"device": name, "examples": examples, "steps": steps_taken} | columns | figures.get(device, {})
        for device, (name, examples, steps_taken) in enumerate(devices)
    ]


class _Saved(NamedTuple):
    """The model that a run saves."""

    model: Variables | None  # None for the last one
    row: Row  # the last row of the metrics, with this model's scores
    summary: dict[str, Any]  # which model it is


C = TypeVar("C", bound=Lifecycle)


class Run(Generic[C]):
    """All that changes during a run. `loop.train_until_stop` drives it."""

    def __init__(self, experiment: Experiment, clock: C, executor: Executor, scorer: Scorer) -> None:
        self.experiment = experiment
        self.config = experiment.config
        self.clock = clock
        self.executor = executor
        self.scorer = scorer
        work, task = experiment.workload, experiment.task
        self.population_shares = experiment.federation.data.shares()
        self.traffic = TrafficCounters(len(work.sizes), work.message_bytes)
        columns = list(dict.fromkeys([*FIXED_COLUMNS, *task.objective.columns, "train_loss"]))
        self._method_metrics = MethodMetrics(experiment, executor, taken=columns)
        columns += self._method_metrics.columns
        self.event_log = EventLog(experiment.federation.names, columns, task.extra_work.compares_losses)
        if experiment.trainers:
            self.event_log.lost = LostJobs(experiment.federation.names)
        self.parts: list[RunPart] = []
        self._site_accounts: ReportedEpsilons | None = None
        self.best = BestModel(executor, scorer, task.start) if self.config.eval.keep == "best" else None
        self.watch = DivergenceWatch(experiment, executor)
        self.divergence: str | None = None  # once it is finished: what went wrong with the loss, if anything did
        self.time = -1
        self.newest_rows: list[Row] = []  # the evaluations that came in at this very time
        self._updates_before = 0  # at the previous moment
        # For a callback that takes the model: that of each new row, by its time. The callback's caller takes them out.
        self.scored_models: dict[float, TrainedModel] | None = None

    @staticmethod
    def simulated(experiment: Experiment) -> "Run":
        """Return a run of the experiment on the virtual clock."""
        if trainers := experiment.trainers:
            own = TrainerExecutor(experiment.task, experiment.shapes.stores, trainers.simulated(experiment.config))
            return Run(experiment, VirtualClock(experiment.workload), own, TrainerScorer(experiment, own))
        executor = experiment.simulation().executor()
        return Run(experiment, VirtualClock(experiment.workload), executor, LocalScorer(experiment, executor))

    def use_site_accounts(self, accounts: ReportedEpsilons) -> None:
        """Report the epsilons that real sites give, in place of computing them from the clock."""
        self._site_accounts = accounts

    def _epsilons(self) -> list[float]:
        """Return the epsilon that each device has spent under differential privacy."""
        if self._site_accounts:
            return self._site_accounts.epsilons()
        assert self.experiment.budgets
        return epsilons_spent(self.config.privacy, self.experiment.budgets, self.clock.spent_by(self.time))

    def admit_late(self, device: int, examples: int, step_time: int) -> None:
        """Give a site that has joined after the start its size, its share and the steps of its jobs."""
        work = self.experiment.workload
        data = self.experiment.federation.data
        work.sizes[device] = examples
        data.sizes[device] = examples
        work.steps[device] = job_steps(self.config.local, examples)
        if work.pace.steps_by_speed:
            work.steps[device] = steps_at_speed(work.steps[device], step_time, min(work.step_time))
        self.population_shares[:] = data.shares()

    def move_to(self, time: int) -> None:
        if time > self.time:
            self.time = time
            self._updates_before = self.traffic.updates
            self.newest_rows = []

    def write_events(self) -> None:
        """Complete the waiting events with the executor's reports, and log them."""
        self.event_log.settle(self.executor.reports())

    def start_evaluation(self) -> None:
        """Start to score the global model. The row of metrics comes back from `scorer.finished`."""
        traffic = self.traffic
        totals = {"updates": traffic.updates, "bytes_up": traffic.bytes_up, "bytes_down": traffic.bytes_down}
        steps = traffic.steps + traffic.extra_steps
        row: Row = {"time": self.time / NANOSECONDS, **totals, "loss": None, "accuracy": None, "steps": steps}
        train_loss = self.event_log.train_loss()
        row["train_loss"] = train_loss and train_loss * self.experiment.task.objective.training_loss_unit
        row |= self._method_metrics.read(traffic.updates)
        if self.scored_models is not None:
            copy = jax.tree.map(np.array, self.executor.model().shared_part())  # the executor will write over its own
            row[_MODEL] = self._trained(copy)._of_unfinished_run(traffic.updates)
        version = self.clock.scheduler.version, traffic.offers
        self.scorer.start(row, version)
        self.watch.evaluating(self.time, traffic.updates, version)

    def finished_evaluations(self, wait: bool) -> list[Row]:
        """Return the rows of metrics that the scorer has filled in since the last call."""
        rows = self.scorer.finished(wait)
        if self.scored_models is not None:
            self.scored_models |= {row["time"]: row.pop(_MODEL) for row in rows}
        return rows

    def add_row(self, row: Row) -> None:
        self.watch.evaluated(row)
        self.event_log.add_row(row)
        self.newest_rows.append(row)

    def settle(self, writer: RunWriter | None) -> None:
        """Do what is due at the start of the run, and after the events of each moment have been played."""
        for part in self.parts:
            part.settle(writer)
        if self.best:
            self.best.consider(self.time, self.traffic.updates)

    def failure(self) -> str | None:
        """Return "secure_range" if secure aggregation has clipped values by accident, which spoils the model."""
        return "secure_range" if secure_aggregation.has_overflowed(self.config.privacy, self.executor) else None

    def explain_stop(self, stopped_by: str, when: str) -> None:
        """Raise a `RunError`, or warn, if a sum could not be completed. Call it once the results are saved."""
        privacy, senders = self.config.privacy, self.clock.scheduler.unapplied
        if stopped_by == "too_few":
            key = "privacy.secure_sum" if len(set(senders)) < privacy.secure_sum else "method.buffer"
            dropped = f"so the open group of {len(senders)} updates is dropped"
            raise RunError(f"{when}: too few devices are left for {key}, {dropped}.")
        if stopped_by == "secure_range":
            raise RunError(
                f"{when}: updates have values beyond privacy.secure_range, {privacy.secure_range:g}, and cutting "
                "them has spoilt the model. Raise that key, set data.standardise, or lower local.learning_rate."
            )
        if stopped_by == "privacy" and senders:
            _log.warning(
                "Too few devices have budget left to close the last sum, so its %d updates are dropped.", len(senders)
            )

    def evaluate_last(self) -> Row:
        """Score the last model. A stop between two evaluations gets its own row of metrics."""
        self.write_events()
        self.scorer.finished(wait=True)
        self.start_evaluation()
        last = self.finished_evaluations(wait=True)[-1]
        if not self.event_log.rows or self.event_log.rows[-1]["time"] != last["time"]:
            self.event_log.add_row(last)
        return last

    def finish(self, stopped_by: str, wall_seconds: float) -> Result:
        """Choose the model to save, and return it with the run's figures."""
        event_log, objective = self.event_log, self.experiment.task.objective
        for part in self.parts:
            part.finish()
        saved = self._choose_model(self.evaluate_last())
        if self.divergence or event_log.refused_every_update:
            stopped_by = "diverged"
        model = self._trained(saved.model or self.executor.model())
        summary = self.summary(self.failure() or stopped_by, wall_seconds, saved.row) | saved.summary
        if "auc" in objective.scores and (tally := self.scorer.tally()):
            summary = closing_scores(tally, objective.encoding) | summary
        return Result(
            model, event_log.rows, summary, self.config, self.by_device(), _curves=self.curves() | fitted_shapes(model)
        )

    def _trained(self, shared: Variables) -> TrainedModel:
        """Return the model with these shared weights, and with the devices' personal weights as they stand now."""
        experiment, task = self.experiment, self.experiment.task
        whole = jax.device_get(task.start.with_shared_part(shared))
        if task.sharding and experiment.network.given_sharding:
            whole = task.put(whole)
        model = TrainedModel(experiment.network, whole, task.objective.encoding, self.config)
        if whole.personal is None:
            return model
        names = [str(name) for name in experiment.federation.names]
        return model._with_personal_weights(names, self.executor.personal_weights())

    def _choose_model(self, last: Row) -> _Saved:
        """Choose the best model, the last one or, if the run has diverged, the last sound one. Sets `divergence`."""
        watch = self.watch
        watch.evaluated(last)
        hopeless = [row for row in self.newest_rows if watch.is_hopeless(row)]
        self.divergence = watch.problem(hopeless or [*self.event_log.rows, last])
        saved = _Saved(None, last, {})
        if self.best and (best := self.best.chosen()):
            saved = _Saved(best, self._scores_of(best, last, "best"), self.best.summary())
            if watch.is_sound(saved.row):
                # Overfitting is no failure here: keeping the best model is the remedy for it.
                if watch.has_overfitted(last) and not (hopeless or self.event_log.refused_names()):
                    self.divergence = None
                return saved
            self.divergence = self.divergence or watch.problem([saved.row])
        if not self.divergence:
            return saved
        for model, time, updates in watch.fallbacks():
            model = self.experiment.task.start.with_shared_part(model)
            when = {"kept_time": time / NANOSECONDS, "kept_updates": updates}
            saved = _Saved(model, self._scores_of(model, last, time), when)
            if watch.is_sound(saved.row):
                break
        return saved

    def _scores_of(self, model: Variables, last: Row, name: Any) -> Row:
        self.scorer.start(last, version=("kept", name), model=model)
        return self.scorer.finished(wait=True)[-1]

    def summary(self, stopped_by: str, wall_seconds: float, last: Row) -> dict[str, Any]:
        """Return the content of `summary.json`. `last` is the newest row of metrics, with the saved model's scores."""
        experiment, counts, data = self.experiment, self.event_log.counts, self.experiment.federation.data
        slowest_quarter, slowest_quarter_data = self.scorer.slowest_quarter()
        trained = jax.tree.leaves(experiment.task.start.trained)
        given = "given" if experiment.task.start.personal is None else "given, and dealt out to the devices"
        summary = {
            "method": self.config.method.name,
            "stopped_by": stopped_by,
            "trainable_parameters": sum(leaf.size for leaf in trained),
            "scores": list(experiment.task.objective.scores),
            # A method may give a number any name, even one that means something else here.
            **{name: value for name, value in last.items() if name not in self._method_metrics.own_columns},
            "slowest_quarter_accuracy": slowest_quarter,
            "slowest_quarter_data": slowest_quarter_data,
            **self.traffic.totals(self.time, self.clock.unfinished(self.time)),
            **{key: count for key, count in counts.items() if key != "arrivals"},
            "devices": len(data.sizes),
            "examples": data.examples,
            "test_examples": data.test_examples,
            "unlabelled_rows": data.unlabelled,
            "group_column": data.encoding.tabular.group_column,
            "positive_class": data.encoding.positive_class,
            "test_data": "held out of each device's examples" if data.test_is_held_out else given,
            "accelerators": len(self.executor.accelerators),
            "wall_seconds": wall_seconds,
            "format_version": FORMAT_VERSION,
        }
        if experiment.trainers:
            summary["own_trainers"] = True
        if self.event_log.lost:
            summary |= self.event_log.lost.summary(self.population_shares)
        privacy = self.config.privacy
        if privacy.secure_sum:
            summary |= {"secure_sum": privacy.secure_sum, "values_cut": secure_aggregation.values_cut(self.executor)}
        if privacy.level:
            epsilon = max(self._epsilons())
            summary |= {"privacy_level": privacy.level, "epsilon": epsilon, "delta": privacy.delta}
        summary["faulty_devices"] = [experiment.federation.names[device] for device in experiment.faulty_devices]
        for part in self.parts:
            summary |= part.summary(self.time)
        # After the parts, since a served run also counts the rows of the sites that came late.
        left_out = ineligible_rows(data.flows, self.config.data.where)
        left_out |= {data.encoding.lack_of_label: summary["unlabelled_rows"]} | experiment.lines_left_out
        used = summary["examples"]
        if experiment.documents is not None:  # the examples are windows, which cut across the lines of a file
            summary["documents"] = used = experiment.documents
        summary["rows_read"] = used + sum(left_out.values())
        summary["rows_left_out"] = {reason: count for reason, count in left_out.items() if count}
        return summary

    def by_device(self) -> list[Row]:
        steps = self.traffic.steps_by_device()
        if lost := self.event_log.lost:
            steps = [taken and taken - lost.steps(device) for device, taken in enumerate(steps)]
        rows = device_rows(self.experiment, steps, self.scorer.by_device())
        if not self.config.privacy.level:
            return rows
        return [row | {"epsilon": epsilon} for row, epsilon in zip(rows, self._epsilons(), strict=True)]

    def curves(self) -> dict[str, Any]:
        """Return the curves of the last evaluation, such as the ROC curve, for `curves.json`."""
        tally, tables = self.scorer.tally(), self.experiment.federation.data.life_tables
        found = curves(tally, self.experiment.task.objective.encoding) if tally else {}
        flows = self.experiment.federation.data.flows
        if flows and self.config.privacy.level != "example":  # where only a noised count of people is known
            found["flow"] = flow_rows(flows)
        return found | ({"kaplan_meier": {"all": kaplan_meier(tables)}} if tables else {})

    def try_saving(self, folder: RunFolder) -> None:
        """Check that the model can be saved, before any time is spent on training it."""
        task = self.experiment.task
        if not self.experiment.trainers:  # whose model is one plain file
            try_saving(folder, task.start.collections(), task.objective.encoding)

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what a checkpoint holds: named arrays, and a JSON document."""
        self.write_events()
        arrays, executor = self.executor.state()
        computed = [array for array in arrays.values() if isinstance(array, jax.Array)]
        require_fetched(self.experiment.task.on_disk, computed)
        document = self._site_accounts.state() if self._site_accounts else {}
        if self.best:
            more_arrays, document["best_model"] = self.best.state()
            arrays |= more_arrays
        more_arrays, document["sound_model"] = self.watch.state()
        arrays |= more_arrays | self._model_for_checkpoint()
        return arrays, document | {
            "time": self.time,
            "updates_before": self._updates_before,
            "newest_rows": list(self.newest_rows),
            "executor": executor,
            "schedule": self.clock.state(),
            "ledger": self.traffic.state(),
            "journal": self.event_log.state(),
        }

    def _model_for_checkpoint(self) -> dict[str, Any]:
        """Return the arrays of the best model so far, if the run keeps that, and else those of the current one."""
        start = self.experiment.task.start.without_pretrained()
        unchanged = jax.device_get(start._replace(params={}, stats={}))
        model = unchanged.with_shared_part((self.best and self.best.so_far()) or self.executor.model())
        personal = self.executor.personal_weights() if start.has_personal_weights else None
        return unfinished_model.for_checkpoint(model, personal)

    def restore(self, arrays: dict[str, Any], document: dict[str, Any]) -> None:
        """Continue from what `state` returned."""
        self.time = document["time"]
        self._updates_before = document["updates_before"]
        self.newest_rows = document["newest_rows"]
        if passed := limit_reached(self.config.stop, self.time - 1, self._updates_before):
            raise InputError(
                f"stop.{passed}: the run is past that already, at {self.time / NANOSECONDS:g} s and "
                f"{document['ledger']['updates']} updates. Give a later stop, or another --out."
            )
        self.executor.restore(arrays, document["executor"])
        self.clock.restore(document["schedule"])
        self.traffic.restore(document["ledger"])
        self.event_log.restore(document["journal"])
        if self._site_accounts:
            self._site_accounts.restore(document)
        if self.best:
            self.best.restore(arrays, document["best_model"])
        self.watch.restore(arrays, document.get("sound_model"), self.time, self.traffic.updates)
