"""Drives one run from its start or its checkpoint to its stop."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.executors.hosts import Interrupted, SaveTimer
from fedjax_ssp.executors.objective import Augmentation, Measure
from fedjax_ssp.executors.task import Optimizer
from fedjax_ssp.loop import Course
from fedjax_ssp.methods import MethodFactory
from fedjax_ssp.setup.experiment import Experiment, UserCode, prepare
from fedjax_ssp.setup.federation import find_sites
from fedjax_ssp.setup.idle_keys import warn_of_idle_keys
from fedjax_ssp.simulation import Simulation
from fedjax_ssp.storage.folder import FORMAT_VERSION
from fedjax_ssp.storage.saved_model import TrainedModel
from fedjax_ssp.storage.writer import RunWriter
from fedjax_ssp.timing.events import NANOSECONDS
from fedjax_ssp.transports import ray_cluster

# (how much of the way to the stop is done, or None if that is unknown; the newest row of metrics)
Progress = Callable[[float | None, dict[str, Any]], None]

_PROGRESS_SECONDS = 0.1


@dataclass(frozen=True)
class Result:
    """A finished run."""

    model: TrainedModel
    metrics: list[dict[str, Any]]  # the rows of metrics.csv
    summary: dict[str, Any]  # summary.json
    config: Config  # with every default filled in

    @property
    def params(self) -> dict[str, Any]:
        """The final global model's parameters, as a nested dict of arrays."""
        return self.model.params


def train(
    model: Any = None,
    data: Dataset | None = None,
    config: Config | None = None,
    *,
    out: str | Path | None = None,
    loss: Measure | None = None,
    optimizer: Optimizer | None = None,
    metrics: Mapping[str, Measure] | None = None,
    params: Any = None,
    augment: Augmentation | None = None,
    method: MethodFactory | None = None,
) -> Result:
    """Train a model over a fleet of devices, virtual or real.

    Args:
        model: A Flax NNX or Linen module, which is left unchanged. Default: what `config.model` names.
        data: From `from_arrays` or `load_data`. Default: what `config.data.source` names.
        config: Default: `Config()`.
        out: A run folder to write, or to continue. Without it, nothing is written.
        loss: `loss(outputs, labels)`, for each example or as their mean.
        optimizer: An optax optimiser, or a function from the scheduled learning rate to one.
        metrics: More functions like `loss`, by name.
        params: Parameters, or a dict of Flax collections, to start from.
        augment: `augment(key, example)`, applied to each training example.
        method: A function from `config.method` to a `Method`, in place of `method.name`.

    Raises:
        InputError: Before any training, if the config, the data and the model are wrong or do not fit.
        RunError: If the run cannot go on. What it had is saved in `out`.
    """
    if config is not None and not isinstance(config, Config):
        raise InputError(f"config: expected a fedjax_ssp.Config, but got {type(config).__name__}")
    own = UserCode(model, loss, optimizer, metrics, params, augment, method)
    return launch(Config() if config is None else config, data, own, None if out is None else Path(out))


def launch(
    config: Config, data: Dataset | None, own: UserCode, out: Path | None, progress: Progress | None = None
) -> Result:
    sites = find_sites(config)
    if sites is None:
        experiment = prepare(config, data, own)
        warn_of_idle_keys(experiment)
        return run(experiment, out, progress)
    if data is not None:
        raise InputError("data: the fleet table gives each device a file of its own, so pass no data")
    with ray_cluster.session(config.runtime.address):
        from fedjax_ssp.realtime.run import with_own_files  # needs Ray

        with with_own_files(config, sites, own) as course:
            return _drive(course, out, progress, report=True)


def run(experiment: Experiment, out: Path | None, progress: Progress | None = None, report: bool = True) -> Result:
    if experiment.config.runtime.engine == "simulator":
        return _drive(Simulation(experiment), out, progress, report)
    with ray_cluster.session(None):
        from fedjax_ssp.realtime.run import with_imitated_devices  # needs Ray

        with with_imitated_devices(experiment) as course:
            return _drive(course, out, progress, report)


def _drive(course: Course, out: Path | None, progress: Progress | None, report: bool) -> Result:
    started = time.monotonic()
    with ExitStack() as stack:
        writer = stack.enter_context(RunWriter(course, out)) if out else None
        _advance(course, writer, progress)
        saved = writer.save(wait=True) if writer else True
        result = _finish(course, time.monotonic() - started + (writer.earlier_seconds if writer else 0))
        if writer:
            writer.write_results(result.model, result.summary, report)
    if not saved:
        raise RunError(f"The last checkpoint could not be saved in {out}, though the model was.")
    _raise_if_stuck(course)
    return result


def _advance(course: Course, writer: RunWriter | None, progress: Progress | None) -> None:
    timer, shown = SaveTimer(course.config.checkpoint.every), 0.0
    with timer.catching_signals() if writer else ExitStack():
        for rows in course.advance():
            if progress and time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                progress(_fraction_done(course), course.journal.rows[-1] if course.journal.rows else {})
            if writer is None:
                continue
            for row in rows:
                writer.note(row)
            due, signal_number = timer.check()
            if signal_number:
                if not writer.save(wait=True):
                    raise RunError("Interrupted, and the checkpoint could not be saved.")
                raise Interrupted(signal_number)
            if due and not course.stop:
                writer.save(wait=False)
                timer.saved()


def _fraction_done(course: Course) -> float | None:
    stop = course.config.stop
    pairs = ((course.time / NANOSECONDS, stop.time), (course.ledger.updates, stop.updates))
    return max((done / limit for done, limit in pairs if limit), default=None)


def _finish(course: Course, wall_seconds: float) -> Result:
    experiment = course.experiment
    journal, data = course.journal, experiment.federation.data
    journal.settle(course.executor.reports())
    last = course.measure()
    if not journal.rows or journal.rows[-1]["time"] != last["time"]:
        journal.add_row(last)
    if journal.counts["refused_updates"] == journal.counts["arrivals"] > 0:
        course.stop = "diverged"
    summary = {
        "method": experiment.config.method.name,
        "stopped_by": course.stop,
        **last,
        "slowest_quarter_accuracy": course.scorer.slowest_quarter_accuracy(),
        **course.totals(),
        **{key: journal.counts[key] for key in ("comparisons", "replacements", "refused_updates")},
        "devices": len(data.sizes),
        "examples": data.examples,
        "test_examples": data.test_examples,
        "test_data": "held out of each device's examples" if data.test_is_held_out else "given",
        "accelerators": len(course.executor.accelerators),
        "wall_seconds": wall_seconds,
        "format_version": FORMAT_VERSION,
    }
    model = TrainedModel(experiment.network, jax.device_get(course.executor.model()), data.encoding)
    return Result(model, journal.rows, summary, experiment.config)


def _raise_if_stuck(course: Course) -> None:
    when = f"Stopped at {course.time / NANOSECONDS:g} seconds"
    if course.stop == "deserted":
        raise RunError(f"{when}: no device will ever be online again.")
    if course.stop == "diverged":
        names = ", ".join(map(repr, course.journal.refused_names()[:5]))
        raise RunError(
            f"{when}: every update is non-finite or malformed (devices {names}, ...). Try a lower local.learning_rate."
        )
