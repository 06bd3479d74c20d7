"""The Python functions `train` and `evaluate`, and the steps of a training run."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_ssp.config import Config, checked_config, given_keys, load_config, to_toml
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.errors import InputError, RunError, explaining_out_of_memory
from fedjax_ssp.inputs.paths import Url, local_path, path_or_url
from fedjax_ssp.models.objective import Augmentation, Measure
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import ray_cluster
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.writing import write_run_report
from fedjax_ssp.run.advice import warnings_about_trainers, warnings_after
from fedjax_ssp.run.callback import Callback, takes_model
from fedjax_ssp.run.loop import train_until_stop
from fedjax_ssp.run.state import Result, Run
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.setup import manifest
from fedjax_ssp.setup.experiment import Experiment, prepare
from fedjax_ssp.setup.federation import find_sites
from fedjax_ssp.setup.idle_keys import refuse_idle_keys
from fedjax_ssp.setup.methods import MethodFactory
from fedjax_ssp.setup.optimizer import Optimizer
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.simulate.hosts import highest_of_all_hosts, is_first_host
from fedjax_ssp.storage.flow import write_flow
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, write_atomically, write_csv, write_json
from fedjax_ssp.storage.hosts import refusing_together
from fedjax_ssp.storage.in_buckets import optional_output_folder, output_folder
from fedjax_ssp.storage.saved_model import write_trained
from fedjax_ssp.storage.writer import RunWriter
from fedjax_ssp.trainers.messages import progress_lines, showing_messages
from fedjax_ssp.trainers.protocol import Trainer
from fedjax_ssp.transforms import whitening

# (how much of the way to the stop is done, or None if that is unknown; the newest row of metrics)
Progress = Callable[[float | None, dict[str, Any]], None]

_PROGRESS_SECONDS = 0.1
_log = logging.getLogger(__name__)


class Watchers(NamedTuple):
    """The functions that follow a run while it trains."""

    progress: Progress | None = None
    callback: Callback | None = None


def train(
    model: Any = None,
    data: Dataset | Frames | None = None,
    config: Config | None = None,
    *,
    out: str | Path | None = None,
    loss: Measure | None = None,
    optimizer: Optimizer | None = None,
    metrics: Mapping[str, Measure] | None = None,
    params: Any = None,
    augment: Augmentation | None = None,
    method: MethodFactory | None = None,
    callback: Callback | None = None,
    trainers: Sequence[Trainer] | Callable[..., Trainer] | None = None,
) -> Result:
    """Train a model over a fleet of devices, virtual or real.

    Args:
        model: A Flax NNX or Linen module, which is left unchanged. Default: what `config.model` names.
        data: From `from_arrays`, `from_frame` or `load_data`. Default: what `config.data.source` names.
        config: Default: `Config()`.
        out: A run folder to write or to continue, or its `gs://` or `s3://` URL. Without it, nothing is written.
        loss: `loss(outputs, labels)`, for each example or as their mean.
        optimizer: An optax optimiser, or a function from the scheduled learning rate to one.
        metrics: More functions like `loss`, by name.
        params: Parameters, or a dict of Flax collections, to start from.
        augment: `augment(key, example)` returns the changed training example. `augment(key, example, label)` returns
            both.
        method: A function from `config.method` to a `Method`, in place of `method.name`.
        callback: `callback(row)` is given each new row of the metrics, and `callback(row, model)` also the
            `TrainedModel` that the row scores. If it returns True, the run stops and is saved. If it raises, the run
            is saved, and then its exception is raised.
        trainers: Your own training code, in place of `model` and `data`: a `Trainer` for each device, or a function
            that makes the one of a `device`. `result.weights` has the final weights.

    Raises:
        InputError: Before any training, if the config, the data and the model are wrong or do not fit.
        RunError: If the run cannot go on, or has diverged. What it had is saved in `out`.

    Example:
        >>> result = fs.train(data=fs.from_arrays(x, y), config=config)
        >>> result.summary["stopped_by"], result.summary["updates"]
        ('updates', 20)
    """
    takes_model(callback)  # refuses a wrong one before the data is read
    user_code = UserCode(model, loss, optimizer, metrics, params, augment, method, trainers)
    folder = None if out in (None, "") else path_or_url(out, "out")
    config = checked_config(config)
    if trainers is None and not config.model.trainer:
        return launch(config, data, user_code, folder, Watchers(callback=callback))
    with showing_messages():
        return launch(config, data, user_code, folder, Watchers(progress_lines(), callback))


def evaluate(
    model: TrainedModel,
    data: Dataset | Frames | str | Path,
    *,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return a trained model's scores on labelled examples, and those of each device that they name.

    Args:
        model: From `train` or `load_model`.
        data: From `from_arrays` or `from_frame`, or the path of a file or a folder. If it has a test part, that is
            scored. A language model takes the path of text, chats or token files, and is scored on all of them.
        out: A folder for the scores and a page with the ROC curve, the calibration and the decision curve.
        overrides: The keys that say how to read the data, where they differ from the run's, such as `data.max_tokens`.
            For a table, also `data.where`, `data.by` for subgroups, and `eval.threshold`.

    Example:
        >>> model = fs.train(data=fs.from_arrays(x[20:], y[20:]), config=config).model
        >>> fs.evaluate(model, fs.from_arrays(x[:20], y[:20]))["examples"]
        20
    """
    from fedjax_ssp.analysis import local_evaluation, settings

    if not isinstance(model, TrainedModel) or not isinstance(data, Dataset | Frames | str | Path):
        raise InputError("evaluate: takes a trained model, and what from_arrays or from_frame returns, or a path")
    if model._network.of_trainer:
        model._require_whole()
    keys = given_keys(load_config(None, overrides))
    with optional_output_folder(out) as folder:
        if isinstance(data, str | Path):
            return local_evaluation.evaluate_file(model, local_path(data, "evaluate").resolve(), keys, folder)
        ungrouped = {"data.group_column": None} if isinstance(data, Dataset) else {}
        return local_evaluation.evaluate(model, settings.for_validation(model, ungrouped | keys), data, folder)


def launch(
    config: Config, data: Dataset | Frames | None, user_code: UserCode, out: Path | Url | None, watchers: Watchers
) -> Result:
    """Run what a config asks for: a regression, or training on this machine's data or on the devices' own files."""
    if not isinstance(out, Url):
        return _launch(config, data, user_code, out, watchers)
    with ExitStack() as stack:
        highest_of_all_hosts(0)  # connecting has a short time limit, so it comes before any wait for a lease
        # The first host keeps other writers out, and only then do the others look at the bucket.
        for is_turn in (is_first_host(), not is_first_host()):
            with refusing_together(f"{out}: refused by another host"):
                if is_turn:
                    folder = stack.enter_context(output_folder(out, config, reads_only=not is_first_host()))
        return replace(_launch(config, data, user_code, folder, watchers), _folder=out)


def _launch(
    config: Config, data: Dataset | Frames | None, user_code: UserCode, out: Path | None, watchers: Watchers
) -> Result:
    if config.is_exact_fit:
        return _fit(config, data, user_code, out)
    has_trainers = config.model.trainer or user_code.trainers is not None
    if config.runtime.engine == "ray" and not has_trainers:
        ray_cluster.share_accelerators()
    earlier = RunFolder(out).earlier_run() if out else None
    sites = None if has_trainers else find_sites(config)
    if sites is None:
        experiment = prepare(config, data, user_code, earlier=earlier)
        refuse_idle_keys(experiment, earlier)
        log_columns(experiment.task.objective.encoding)
        if refusals := experiment.federation.site_refusals():
            from fedjax_ssp.disclosure.rehearsal import log_findings  # it imports pandas

            log_findings(refusals)
        return run(experiment, out, watchers)
    if data is not None:
        raise InputError("data: the fleet table gives each device a file of its own, so pass no data")
    from fedjax_ssp.deploy.coordinator import with_own_files  # it imports pandas

    with with_own_files(config, sites, user_code, earlier) as real:
        return drive(real, out, watchers)


def _fit(config: Config, data: Dataset | Frames | None, user_code: UserCode, out: Path | None) -> Result:
    from fedjax_ssp.analysis import local  # it imports pandas

    if given := [name for name, value in user_code._asdict().items() if value is not None]:
        raise InputError(f"{given[0]}: newton is an exact fit of the built-in linear model, and takes none")
    if config.is_served:
        raise InputError("runtime.engine: sites is for the serve command. To simulate, add --runtime.engine simulator.")
    return local.fit(config, data, out)


def run(experiment: Experiment, out: Path | None, watchers: Watchers | None = None, report: bool = True) -> Result:
    """Train a prepared experiment, in the simulator or on real workers that imitate its devices."""
    if experiment.config.runtime.engine == "simulator":
        return drive(Run.simulated(experiment), out, watchers, report)
    from fedjax_ssp.deploy.coordinator import with_imitated_devices

    with with_imitated_devices(experiment, out) as real:
        return drive(real, out, watchers, report)


def drive(run: Run, out: Path | None, watchers: Watchers | None = None, report: bool = True) -> Result:
    """Train until the run stops, and save the result. Only then raise any error, so that nothing is lost."""
    experiment = run.experiment
    started = time.monotonic()
    observe = _Observer(run, watchers or Watchers())
    writer = RunWriter(run, RunFolder(out)) if out else None
    with explaining_out_of_memory(), ExitStack() as stack:
        if writer:
            config_text = to_toml(run.config, experiment.from_python())
            stack.enter_context(writer.open(manifest.describe(experiment), config_text))
        with whitening.on_one_thread() if run.config.method.whiten > 1 else nullcontext():
            stopped_by = train_until_stop(run, writer, observe)
        is_saved = writer.save(wait=True) if writer else True
        observed_rows = len(run.event_log.rows)
        result = run.finish(stopped_by, writer.wall_seconds() if writer else time.monotonic() - started)
        if writer:
            _write_results(run, result, writer.folder, report)
            writer.upload()
    observe(result.metrics[observed_rows:])  # a stop between two evaluations has a row too
    if not is_saved:
        raise RunError(f"The last checkpoint could not be saved in {out}, though the model was.") from observe.error
    if observe.error:
        raise observe.error
    _raise_if_stuck(run, result.summary)
    for warning in warnings_after(run.config, result.summary, run.event_log.counts["arrivals"]):
        _log.warning("%s", warning)
    for warning in warnings_about_trainers(result.summary, result.metrics) if experiment.trainers else ():
        _log.warning("%s", warning)
    return replace(result, _folder=out)


class _Observer:
    """Shows a run's progress, and gives its new rows to the user's callback."""

    def __init__(self, run: Run, watchers: Watchers) -> None:
        self._run = run
        self._watchers = watchers
        self._shown = 0.0
        self.error: BaseException | None = None  # of the callback, to be raised once the run is saved
        if takes_model(watchers.callback):
            run.scored_models = {}

    def __call__(self, rows: list[dict[str, Any]]) -> bool:
        """Give the new rows of metrics to the callback, and return whether to stop."""
        self._show_progress()
        callback = self._watchers.callback
        if not (callback and rows):
            return False
        answers = []
        models = self._run.scored_models
        if self.error is None:
            try:
                for row in map(dict, rows):
                    answer = callback(row) if models is None else callback(row, models.pop(row["time"]))
                    answers.append(_is_true(answer))
            except (Exception, SystemExit) as error:
                self.error = error
        return bool(highest_of_all_hosts(self.error is not None or any(answers))[0])

    def _show_progress(self) -> None:
        run, stop, progress = self._run, self._run.config.stop, self._watchers.progress
        if progress and time.monotonic() - self._shown > _PROGRESS_SECONDS:
            self._shown = time.monotonic()
            pairs = (run.time / NANOSECONDS, stop.time), (run.traffic.updates, stop.updates)
            done = max((so_far / limit for so_far, limit in pairs if limit), default=None)
            progress(done, run.event_log.rows[-1] if run.event_log.rows else {})


def _is_true(answer: Any) -> bool:
    """Return whether this is the True of Python, NumPy or JAX. A logging call's count or response is not."""
    if isinstance(answer, np.bool_ | np.ndarray | jax.Array):
        return answer.dtype == bool and answer.size == 1 and bool(answer)
    return answer is True


def _write_results(run: Run, result: Result, folder: RunFolder, report: bool) -> None:
    run.event_log.close()
    write_trained(folder, result.model)
    if is_first_host():
        for part in run.parts:
            for name, text in part.files().items():
                write_atomically(folder.path / name, text)
        write_csv(folder.by_device, result.by_device)
        write_flow(folder.path, result._curves.get("flow"))
        write_json(folder.curves, {"format_version": FORMAT_VERSION, **result._curves})
        write_json(folder.summary, result.summary)
        if report:
            write_run_report(folder)


def _raise_if_stuck(run: Run, summary: dict[str, Any]) -> None:
    """Raise a `RunError` if the run stopped because it could not go on."""
    stopped_by = summary["stopped_by"]
    when = f"Stopped at {run.time / NANOSECONDS:g} seconds"
    if stopped_by == "deserted":
        raise RunError(f"{when}: no device will ever be online again.")
    run.explain_stop(stopped_by, when)
    if stopped_by == "diverged":
        raise RunError(f"{when}: {_why_diverged(run, summary)}")


def _why_diverged(run: Run, summary: dict[str, Any]) -> str:
    advice = "Try a lower local.learning_rate."
    if run.experiment.trainers:
        advice = "Mend what the warnings say of your trainer, or try a lower learning rate in it."
    if run.event_log.refused_every_update and not summary["refused_updates"]:
        return f"every job has overshot, so nothing was learnt. Let the run go on for longer. {advice}"
    if not run.divergence or run.event_log.refused_every_update:
        names = ", ".join(map(repr, run.event_log.refused_names()[:5]))
        return f"every update is non-finite or malformed (devices {names}, ...). {advice}"
    if run.watch.has_overfitted(run.event_log.rows[-1]) and run.config.eval.keep == "last" and summary["train_loss"]:
        remedy = "" if run.experiment.trainers else ', or set eval.keep to "best"'
        advice += f" Or it may have overfitted: then stop sooner{remedy}."
    kept = "The model that it started from"
    if summary["kept_updates"]:
        kept = f"The model after {summary['kept_updates']:,} updates"
    return f"the run has diverged, since {run.divergence}. {kept} is kept. {advice}"
