"""Runs a device's jobs with a trainer's steps and losses.

`JobProgram.work` is pure, and a trainer is not. So `TrainerProgram` is given the trainer's *answers* beforehand, and
notes what it would have asked. Compiled to return only one of those questions, it computes nothing that comes after
that. A job asks where to start and what to compare, has the trainer answer, and then runs in full.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.job import JUDGING, Job
from fedjax_ssp.core.job_program import JobProgram, Trained
from fedjax_ssp.core.messages import FAILED, Report, Snapshot, Upload
from fedjax_ssp.core.task import Constants, Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import DeviceState, TrainState, Variables
from fedjax_ssp.trainers.driver import Driver, TrainerFailed
from fedjax_ssp.trainers.weights import TrainerModel


class Answers(NamedTuple):
    """What a trainer has computed for a job. With no `end`, the weights stay where they began."""

    end: Variables | None = None
    mean_loss: float = math.nan
    loss_before: float = 0.0
    loss_after: float = 0.0
    compared_losses: tuple[float, float] = (0.0, 0.0)  # of the latest model, and of its copy


_NONE_YET = Answers()
_NOT_FINITE = "its loss or its weights are not finite"


class TrainerProgram(JobProgram):
    """Build it inside a traced function. After `work`, it has the `start` of the steps and the `compared` models."""

    def __init__(self, task: Task, constants: Constants, answers: Answers = _NONE_YET) -> None:
        super().__init__(task, constants)
        self._answers = answers
        self.start: TrainState | None = None
        self.compared: list[PyTree] = []

    def _train(self, job: Job, purpose: int, start: TrainState, anchor: PyTree, first: Any, last: Any) -> Trained:
        self.start = start
        answers = self._answers
        end = start._replace(params=answers.end.params, stats=answers.end.stats) if answers.end else start
        return Trained(end, jnp.float32(answers.mean_loss) * last, jnp.float32(answers.loss_before), None)

    def _loss_after(self, job: Job, start: TrainState, end: TrainState) -> jax.Array:
        return jnp.float32(self._answers.loss_after)

    def _comparison(self, job: Job, latest: Snapshot, personal: PyTree) -> tuple[Callable[..., Any], Any]:
        def loss(params: PyTree, batch: None) -> jax.Array:
            self.compared.append(params)
            return jnp.float32(self._answers.compared_losses[len(self.compared) - 1])

        return loss, None


class _Stage(NamedTuple):
    """The static arguments of a compiled job."""

    returns: Literal["start", "compared", "result"]
    simulates: bool  # whether it encodes the download too
    extra: int
    has_saved_up: int


def _compute(task: Task, stage: _Stage, constants: Constants, answers: Answers, job: Job, *known: Any) -> Any:
    program = TrainerProgram(task, constants, answers)
    job = job._replace(extra=stage.extra, extra_steps=stage.has_saved_up)
    result = (program.simulate if stage.simulates else program.work)(job, *known)

    def unless_downloaded(params: PyTree) -> PyTree:
        """Return None for the download itself, which is the usual answer and need not be copied."""
        downloaded = set(map(id, jax.tree.leaves(known[0].params)))
        return None if downloaded.issuperset(map(id, jax.tree.leaves(params))) else params

    assert program.start
    if stage.returns == "start":
        return unless_downloaded(program.start.params), program.start.rate
    return [*map(unless_downloaded, program.compared)] if stage.returns == "compared" else result


class TrainerJobs:
    """Has the methods of `JobProgram`, for a trainer. All but `failed` and `compile` belong on the trainer's thread."""

    def __init__(self, task: Task, model: TrainerModel, driver: Driver, simulates: bool) -> None:
        self._task = task
        self._model = model
        self._driver = driver
        self._simulates = simulates
        self._constants = task.constants()
        self._compute = task.compiled("trainer", None, lambda: jax.jit(partial(_compute, task), static_argnums=0))

    def work(
        self, job: Job, download: Snapshot, memory: PyTree, state: DeviceState, kept: Any, after: Any
    ) -> tuple[Upload, TrainState | None]:
        """Run a job. If the trainer fails, the update is one that the server discards."""
        known = download, memory, state, kept, after
        try:
            answers = self._answers(job, known)
            upload, kept = jax.block_until_ready(self._run("result", job, known, answers))
            if upload.report[0] <= 0:
                self._driver.lost_jobs += 1
                if not (math.isfinite(answers.loss_before) and _is_finite(answers.end)):
                    self._driver.log_failure("job", _NOT_FINITE)
                self._driver.mend_state()
        except TrainerFailed as error:
            self._driver.lost_jobs += 1
            self._driver.log_failure("job", error)
            return self.failed(job, *known)
        return upload, kept

    def failed(self, job: Job, *known: Any) -> tuple[Upload, TrainState | None]:
        """Return the result of a job that has changed nothing, with a report by which the server discards it."""
        upload, kept = self._run("result", job, known)
        return upload._replace(report=np.array(Report(FAILED)[:-1], np.float32)), kept

    def compile(self, job: Job, *known: Any) -> None:
        """Compile each kind of job, so that no clock counts that as the trainer's time."""
        kinds = [job._replace(extra=0, extra_steps=0)]
        if self._task.takes_extra_steps:
            kinds.append(job._replace(**{"extra_steps" if self._task.saves_up_extra_work else "extra": 1}))
        answers = Answers(self._task.start)
        for kind in kinds:
            self._run("start", kind, known)
            if self._compares(kind):
                self._run("compared", kind, known, answers if kind.extra else Answers())
            self._run("result", kind, known, answers)

    def _compares(self, job: Job) -> bool:
        return bool(job.extra or job.extra_steps) and self._task.extra_work.compares_losses

    def _run(self, returns: Any, job: Job, known: tuple[Any, ...], answers: Answers = _NONE_YET) -> Any:
        stage = _Stage(returns, self._simulates, int(job.extra), min(job.extra_steps, 1))
        return self._compute(stage, self._constants, answers, job, *known)

    def _answers(self, job: Job, known: tuple[Any, ...]) -> Answers:
        """Have the trainer do its part of a job. All its losses are on one sample."""
        driver, download, steering = self._driver, known[0], self._task.method.steering
        seed = int(job.seed(self._constants.seed, JUDGING, np)) >> 1
        steers_by_loss = steering and steering.compares_losses
        answers = Answers()

        def load(params: PyTree) -> Variables:
            variables = Variables(download.params if params is None else params, download.stats, {})
            driver.load(self._model, variables)
            return variables

        def compared(loss_of_download: float | None) -> Answers:
            def loss_of(params: PyTree) -> float:
                if params is None and loss_of_download is not None:
                    return loss_of_download
                load(params)
                return driver.loss(seed)

            latest, copy = jax.block_until_ready(self._run("compared", job, known, answers))
            return answers._replace(compared_losses=(loss_of(latest), loss_of(copy)))

        if self._compares(job) and not job.extra:
            answers = compared(None)
        params, rate = self._run("start", job, known, answers)
        start = load(params)
        before = driver.loss(seed) if steers_by_loss else 0.0
        mean = driver.train(job.steps, None if rate is None else float(rate))
        after = driver.loss(seed) if steers_by_loss else 0.0
        end = driver.read(self._model, start)
        if mean is not None and not math.isfinite(mean):
            end = end._replace(params=_spoilt(end.params))
        # Steering weighs a rise against the larger of the first loss and the mean, so an unknown mean must not be NaN.
        unknown = before if steers_by_loss else math.nan
        answers = Answers(end, unknown if mean is None else mean, before, after, answers.compared_losses)
        if self._compares(job) and job.extra:
            answers = answers._replace(end=jax.tree.map(np.array, end))  # the comparison overwrites the trainer's own
            answers = compared(before if steers_by_loss and params is None else None)
        return answers

    def extra_steps(self, job: Job, kept: TrainState, so_far: TrainState, first: int, last: int) -> TrainState:
        """Take the steps `first` to `last - 1` of those between two jobs. If they fail, they are lost."""
        hold = range(job.upload_steps, job.upload_steps + job.extra_steps) if so_far.held is not None else range(0)
        for is_held, steps in itertools.groupby(range(first, last), hold.__contains__):
            try:
                end = self._steps_from(so_far, len([*steps]))
            except TrainerFailed as error:
                self._driver.log_failure("stretch of steps between jobs", error)
                continue
            if is_held:
                end = end._replace(held=jax.tree.map(lambda a, b, c: a + b - c, end.held, end.params, so_far.params))
            so_far = end
        return so_far

    def _steps_from(self, start: TrainState, steps: int) -> TrainState:
        rate = None if start.rate is None else float(start.rate)
        if rate == 0:  # after a job that has overshot
            return start
        variables = Variables(start.params, start.stats, {})
        self._driver.load(self._model, variables)
        loss = self._driver.train(steps, rate)
        end = jax.tree.map(np.array, self._driver.read(self._model, variables))
        if not (math.isfinite(loss or 0) and _is_finite(end)):
            self._driver.mend_state()
            raise TrainerFailed(_NOT_FINITE)
        return start._replace(params=end.params, stats=end.stats)


def _is_finite(weights: PyTree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights))


def _spoilt(params: PyTree) -> PyTree:
    """Return NaN in place of the weights, so that the job is treated as any that is not finite."""
    return jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, np.float32), params)
