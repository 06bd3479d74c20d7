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
from fedjax_ssp.errors import RunError
from fedjax_ssp.execution.objective import Augmentation, Measure
from fedjax_ssp.execution.recipe import Optimizer
from fedjax_ssp.methods import MethodFactory
from fedjax_ssp.runs.experiment import Experiment, Own, prepare
from fedjax_ssp.runs.folder import FORMAT_VERSION
from fedjax_ssp.runs.hosts import Alarm, Interrupted
from fedjax_ssp.runs.keeper import Keeper
from fedjax_ssp.runs.simulation import Simulation
from fedjax_ssp.runs.trained import TrainedModel
from fedjax_ssp.timing.events import NANOSECONDS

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
    """Train a model over a fleet of virtual devices.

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
    own = Own(model, loss, optimizer, metrics, params, augment, method)
    return run(prepare(Config() if config is None else config, data, own), None if out is None else Path(out))


def run(experiment: Experiment, out: Path | None, progress: Progress | None = None, report: bool = True) -> Result:
    started = time.monotonic()
    simulation = Simulation(experiment)
    with ExitStack() as stack:
        keeper = stack.enter_context(Keeper(experiment, simulation, out)) if out else None
        _advance(simulation, keeper, progress)
        saved = keeper.save(wait=True) if keeper else True
        result = _finish(experiment, simulation, time.monotonic() - started + (keeper.earlier_seconds if keeper else 0))
        if keeper:
            keeper.write_results(result.model, result.summary, report)
    if not saved:
        raise RunError(f"The last checkpoint could not be saved in {out}, though the model was.")
    _raise_if_stuck(simulation)
    return result


def _advance(simulation: Simulation, keeper: Keeper | None, progress: Progress | None) -> None:
    alarm, shown = Alarm(simulation.config.checkpoint.every), 0.0
    with alarm.catching_signals() if keeper else ExitStack():
        for row in simulation.advance():
            if progress and time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                progress(_fraction_done(simulation), simulation.journal.rows[-1] if simulation.journal.rows else {})
            if keeper is None:
                continue
            if row:
                keeper.note(row)
            due, signal_number = alarm.check()
            if signal_number:
                if not keeper.save(wait=True):
                    raise RunError("Interrupted, and the checkpoint could not be saved.")
                raise Interrupted(signal_number)
            if due and not simulation.stop:
                keeper.save(wait=False)
                alarm.saved()


def _fraction_done(simulation: Simulation) -> float | None:
    stop = simulation.config.stop
    pairs = ((simulation.time / NANOSECONDS, stop.time), (simulation.ledger.updates, stop.updates))
    return max((done / limit for done, limit in pairs if limit), default=None)


def _finish(experiment: Experiment, simulation: Simulation, wall_seconds: float) -> Result:
    journal, data = simulation.journal, experiment.setting.data
    journal.settle(simulation.executor.reports())
    last = simulation.measure()
    if not journal.rows or journal.rows[-1]["time"] != last["time"]:
        journal.add_row(last)
    if journal.counts["refused_updates"] == journal.counts["arrivals"] > 0:
        simulation.stop = "diverged"
    summary = {
        "method": experiment.config.method.name,
        "stopped_by": simulation.stop,
        **last,
        "slowest_quarter_accuracy": simulation.scorer.slowest_quarter_accuracy(),
        **simulation.totals(),
        **{key: journal.counts[key] for key in ("comparisons", "replacements", "refused_updates")},
        "devices": len(data.sizes),
        "examples": data.examples,
        "test_examples": len(data.test.x),
        "test_data": "held out of each device's examples" if data.test_is_held_out else "given",
        "accelerators": len(simulation.executor.accelerators),
        "wall_seconds": wall_seconds,
        "format_version": FORMAT_VERSION,
    }
    model = TrainedModel(experiment.network, jax.device_get(simulation.executor.model()), data.encoding)
    return Result(model, journal.rows, summary, experiment.config)


def _raise_if_stuck(simulation: Simulation) -> None:
    when = f"Stopped at {simulation.time / NANOSECONDS:g} virtual seconds"
    if simulation.stop == "deserted":
        raise RunError(f"{when}: no device will ever be online again.")
    if simulation.stop == "diverged":
        names = ", ".join(map(repr, simulation.journal.refused_names()[:5]))
        raise RunError(f"{when}: every update is non-finite (devices {names}, ...). Try a lower local.learning_rate.")
