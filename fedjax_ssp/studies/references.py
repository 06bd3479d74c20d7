"""What joining is measured against: training on all the data in one place, and each site on its own."""

import bisect
import statistics
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import FleetConfig, StopConfig, to_toml, with_keys
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.fleet.synthetic import synthetic_fleet
from fedjax_ssp.run.loop import train_until_stop
from fedjax_ssp.run.state import Run, device_rows
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.scoring.best_model import BEST_MODEL_KEYS
from fedjax_ssp.scoring.tally import Row, Tally, figures, merged
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.setup.workload import make_workload
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, read_json, write_csv, write_json
from fedjax_ssp.storage.identity import refuse_differences

_MAX_SITES_ALONE = 200
_IDENTITY = "reference.json"


class Reference(NamedTuple):
    metrics: list[Row]
    summary: Row
    by_device: list[Row]


class _Solo(NamedTuple):
    """A run of one device."""

    rows: list[Row]
    tallies: list[Tally]  # one a row, if they were kept
    summary: Row
    by_device: dict[int, Row]
    saved: Any  # the tally of the model that it would save


def check(kind: str, experiment: Experiment, folder: RunFolder) -> None:
    if kind == "alone" and len(experiment.federation.names) > _MAX_SITES_ALONE:
        raise InputError(f"--methods: alone trains a model for each device, and takes at most {_MAX_SITES_ALONE}")
    if (saved := folder.path / _IDENTITY).exists():
        with blaming(f"{saved}: damaged"):
            refuse_differences(read_json(saved), describe(experiment), folder.path)
    else:
        folder.refuse_other_files()


def train_and_save(kind: str, experiment: Experiment, folder: RunFolder) -> None:
    """One that has its results under this very config is not trained again."""
    saved, config = folder.path / _IDENTITY, to_toml(experiment.config)
    if saved.exists() and folder.summary.exists() and read_json(saved).get("config") == config:
        return
    reference = train(kind, experiment)
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.summary.unlink(missing_ok=True)
    write_json(saved, describe(experiment) | {"config": config})
    write_csv(folder.metrics, reference.metrics)
    write_csv(folder.by_device, reference.by_device)
    write_json(folder.summary, reference.summary)


def train(kind: str, experiment: Experiment) -> Reference:
    """`experiment` is the federated one, under a method that adds each update to the model."""
    reference = _pooled(experiment) if kind == "pooled" else _alone(experiment)
    devices, data = len(experiment.federation.names), experiment.federation.data
    own = {"method": kind, "devices": devices, "slowest_quarter_accuracy": None, "test_examples": data.test_examples}
    return reference._replace(summary=reference.summary | own | {"format_version": FORMAT_VERSION})


def _pooled(experiment: Experiment) -> Reference:
    """On one device whose speed is the mean of the fleet's, weighted by their data."""
    data, step_seconds = experiment.federation.data, experiment.federation.fleet.step_seconds
    speed = np.average(1 / step_seconds, weights=data.sizes)
    everyone, stop = np.arange(len(data.sizes)), experiment.config.stop
    solo = _solo(experiment, everyone, 1 / speed, experiment.evaluated, stop, keep_tallies=False)
    return Reference(solo.rows, solo.summary, device_rows(experiment, [None] * len(data.sizes), solo.by_device))


def _alone(experiment: Experiment) -> Reference:
    """Each site's model is scored on its own test rows or, where the sites have none, on the common ones."""
    federation, objective, stop = experiment.federation, experiment.task.objective, experiment.config.stop
    solos = _each_alone(experiment)
    times = {device: [row["time"] for row in solo.rows] for device, solo in solos.items()}

    def place(device: int, time: float) -> int:
        """A site that has stopped stays as it was."""
        return max(0, bisect.bisect(times[device], time) - 1)

    def together(time: float) -> Row:
        latest = [(solo, place(device, time)) for device, solo in solos.items()]
        rows = [solo.rows[at] for solo, at in latest]
        totals = {name: sum(row[name] for row in rows) for name in ("updates", "steps")}
        means = {name: statistics.fmean(row[name] for row in rows) for name in objective.whole_set}
        losses = [row["train_loss"] for row in rows if row["train_loss"] is not None]
        return (
            rows[0]
            | {"train_loss": statistics.fmean(losses) if losses else None}
            | {"time": time}
            | totals
            | means
            | figures(objective, merged([one.tallies[at] for one, at in latest]))
        )

    metrics, summary = [], max(solos.values(), key=lambda solo: solo.summary["time"]).summary
    for time in sorted(set().union(*times.values())):
        metrics.append(together(time))
        if met := [goal.score for goal in stop.goals() if goal.is_met(metrics[-1])]:
            summary = summary | {"stopped_by": met[0]}
            break
    last = {device: solo.rows[place(device, metrics[-1]["time"])] for device, solo in solos.items()}
    steps = [last[device]["steps"] if device in last else 0 for device in range(len(federation.names))]
    summary = {key: value for key, value in summary.items() if key not in BEST_MODEL_KEYS} | metrics[-1]
    if experiment.config.eval.keep == "best":
        last = {device: solo.summary for device, solo in solos.items()}
        summary |= {name: statistics.fmean(row[name] for row in last.values()) for name in objective.whole_set}
        summary |= figures(objective, merged([solo.saved for solo in solos.values()]))
    finals = {device: {name: row[name] for name in objective.columns} for device, row in last.items()}
    return Reference(metrics, summary, device_rows(experiment, steps, finals))


def _each_alone(experiment: Experiment) -> dict[int, _Solo]:
    """A target is for all the sites together, so one that meets it early trains on for as long as the last one."""
    examples, stop, speeds = experiment.evaluated, experiment.config.stop, experiment.federation.fleet.step_seconds

    def own_rows(device: int) -> Examples:
        owners = examples.device
        return examples if owners is None or owners.max() < 0 else examples.take(np.flatnonzero(owners == device))

    def solo(device: int, stop: StopConfig) -> _Solo:
        return _solo(experiment, np.array([device]), speeds[device], own_rows(device), stop, keep_tallies=True)

    solos = {device: solo(device, stop) for device in range(len(speeds)) if len(own_rows(device).y)}
    end = max(one.summary["time"] for one in solos.values())
    for device, one in solos.items():
        if one.summary["time"] < end and any(goal.is_met(row) for goal in stop.goals() for row in one.rows):
            solos[device] = solo(device, StopConfig(time=end, updates=stop.updates))
    return solos


def _solo(
    experiment: Experiment,
    devices: np.ndarray,
    step_seconds: float,
    evaluated: Examples,
    stop: StopConfig,
    keep_tallies: bool,
) -> _Solo:
    """Train on these devices' rows in one place, where nothing travels."""
    data, task, config = experiment.federation.data, experiment.task, experiment.config
    rows = data.rows_of(devices)
    validation = data.validation
    if validation and len(devices) == 1:
        validation = validation.take(np.flatnonzero(validation.device == devices[0]))
    if not (validation and len(validation.y)):
        config, validation = with_keys(config, {"eval.keep": "last"}), None
    data = replace(data, rows=rows, sizes=np.array([len(rows)]), told_sizes=None, test=evaluated, validation=validation)
    keys = FleetConfig(slowest_step_seconds=step_seconds, spread=1, concurrency=1, turn=1)
    config, fleet = config.model_copy(update={"fleet": keys, "stop": stop}), synthetic_fleet(keys, 1)
    run = Run.simulated(
        replace(
            experiment.with_config(config),
            federation=replace(
                experiment.federation, config=config, names=experiment.federation.names[:1], fleet=fleet, data=data
            ),
            workload=make_workload(
                config, task.pace, task.extra_work.timing, fleet, data.public_sizes.tolist(), MessageBytes(0, 0, 0)
            ),
        )
    )
    tallies: list[Any] = []

    def observe(new_rows: list[Row]) -> bool:
        tallies.extend(run.scorer.tally() for _ in new_rows if keep_tallies)
        return False

    stopped_by = train_until_stop(run, None, observe)
    run.evaluate_last()
    observe(run.journal.rows[len(tallies) :])
    result = run.finish(stopped_by, wall_seconds=0.0)
    summary = {key: value for key, value in result.summary.items() if key != "wall_seconds"}
    return _Solo(result.metrics, tallies, summary, run.scorer.by_device(), run.scorer.tally())
