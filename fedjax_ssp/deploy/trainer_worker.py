"""A real device whose steps and scores are those of the user's own trainer."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.core.job import Job
from fedjax_ssp.core.shapes import find_shapes
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.deploy.messages import AboutModel, Acknowledgement, Answer, Answered, Prepare, Prepared, RunJob
from fedjax_ssp.deploy.worker import Worker, WorkerOptions
from fedjax_ssp.errors import InputError
from fedjax_ssp.net import wire
from fedjax_ssp.privacy.differential import own_budget
from fedjax_ssp.setup.numbers import device_tables
from fedjax_ssp.setup.trainers import BLANK, trainer_task
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.folder import writing
from fedjax_ssp.trainers.description import Scores
from fedjax_ssp.trainers.driver import Driver, TrainerFailed
from fedjax_ssp.trainers.jobs import TrainerJobs, TrainerProgram
from fedjax_ssp.trainers.thread import TrainerThread
from fedjax_ssp.trainers.weights import TrainerModel

T = TypeVar("T")
_TIMED_STEPS = 2
_LONG_STEP = 10**10  # nanoseconds; a first step of this length is timed as it is
_log = logging.getLogger(__name__)


class OwnTrainer:
    """A machine's one trainer, which outlasts its sessions with a coordinator. `make` is called on its thread.

    An approval holds for one `origin`, which names the code and any data, and for one `data_version`.
    """

    def __init__(self, make: Callable[[], Any], origin: str, data_version: str = "") -> None:
        self.origin = origin
        self.data_version = data_version
        self.thread = TrainerThread()
        self.driver = Driver(self.thread.call(make), "The trainer")
        self.description = self.thread.call(self.driver.describe)
        # Copied now, so that the only weights which ever leave whole have learnt nothing in a study.
        self.first = TrainerModel(self.description.weights, self.thread.call(self.driver.copy_of_weights))
        if name := self.first.first_not_finite():
            raise InputError(f"The trainer: its {name} is not finite")
        self.run: str | None = None  # of its last job
        self.final: tuple[TrainerModel, Variables] | None = None  # of its last study
        self._step_time: int | None = None

    def step_time(self) -> int:
        """Return the nanoseconds of a step. The first call takes a few steps, and undoes them if the trainer can."""
        if self._step_time is None:
            self._step_time = 1
            try:
                state = self.driver.get_state()
                self._time(1)  # which may compile, or fill a cache
                if self._step_time < _LONG_STEP:
                    self._time(_TIMED_STEPS)
                self.driver.set_state(state)
            except TrainerFailed as error:
                self.driver.log_failure("timed step", error)
        return self._step_time

    def _time(self, steps: int) -> None:
        started = time.monotonic_ns()
        self.driver.train(steps, None)
        self._step_time = max(1, (time.monotonic_ns() - started) // steps)


class TrainerWorker(Worker):
    """`release` returns as much of an evaluation's scores as may be sent."""

    def __init__(
        self,
        config: Config,
        options: WorkerOptions,
        device: int,
        own: OwnTrainer,
        release: Callable[[Scores | None], Scores | None],
    ) -> None:
        super().__init__(config, UserCode(), options, device)
        self._own = own
        self._release = release
        self._is_closed = False
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Stop waiting for the trainer, which may hang."""
        self._is_closed = True

    def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._own.thread.call(partial(function, *arguments), lambda: self._is_closed)

    def prepare(self, order: Prepare) -> Prepared:
        self.config = config = self._options.accept(order.config)
        self._require_same_code(config, order.code)
        own = self._own
        self.model = TrainerModel(own.description.weights, wire.tree_like(own.first.first, order.start))
        self.budgets = own_budget(config, BLANK, own.description.examples, Rules())
        tables = device_tables(config, self.budgets, [self.device] if order.is_faulty else [])
        self.task = trainer_task(config, self.model, own.description.metrics, self._user_code, tables)[1]
        self.shapes = find_shapes(self.task, None, None, TrainerProgram)
        self._compile_bookkeeping(self.task, self.task.constants())

        jobs = TrainerJobs(self.task, self.model, own.driver, simulates=False)
        self._work, self._extra_steps = partial(self._on_thread, jobs.work), partial(self._on_thread, jobs.extra_steps)
        zeros, download, difference = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.shapes)
        job, kept = Job(0, 0, 1, 0, 0, 1.0), zeros.kept and zeros.kept._replace(updates=0)
        self._memory = zeros.memory
        jobs.compile(job, download, self._memory, self._state, kept, kept)
        if difference is not None:
            self._add_difference(difference, download.params)
        step_time = self._on_thread(own.step_time)
        self._await_first_job(job, kept, step_time)
        return Prepared(step_time=step_time)

    def work(self, order: RunJob) -> Answer:
        if self._own.run != order.acknowledgement.run:
            self._on_thread(self._restore, order.acknowledgement)
        answer = super().work(order)
        if time.monotonic() - self._saved_at > self.config.checkpoint.every:
            self._saved_at = time.monotonic()
            self._on_thread(self._save, order.acknowledgement)
        return answer

    def answer_question(self, order: AboutModel) -> Answered:
        variables = self._variables(order.model, order.acknowledgement)
        scores = self._release(self._on_thread(self._own.driver.evaluate, self.model, variables))
        return Answered(answer=scores and scores._asdict())

    def final_model(self, model: Any, acknowledged: Acknowledgement) -> Variables:
        variables = self._variables(model, acknowledged)
        self._own.final = self.model, variables
        return variables

    def final_scores(self, variables: Variables, acknowledged: Acknowledgement) -> Scores | None:
        """Score the final model, and save the trainer's state for a run that is continued."""
        if self._own.run == acknowledged.run:
            self._on_thread(self._save, acknowledged)
        return self._on_thread(self._own.driver.evaluate, self.model, variables)

    def _state_file(self, acknowledged: Acknowledgement) -> Path:
        return self._states.path(acknowledged) / "trainer"

    def _save(self, acknowledged: Acknowledgement) -> None:
        path = self._state_file(acknowledged)
        try:
            state = self._own.driver.get_state()
            parts = wire.encode({"names": list(state), "arrays": list(state.values())}).parts() if state else None
        except (TrainerFailed, ValueError) as error:  # the wire takes only the usual dtypes
            self._own.driver.log_failure("saved state", error)
            return
        if parts:
            with writing(path):
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with (partial_file := path.with_suffix(".partial")).open("wb") as file:
                    file.writelines(parts)
                partial_file.replace(path)

    def _restore(self, acknowledged: Acknowledgement) -> None:
        """Give a trainer that has been restarted the state that it last saved in this run."""
        self._own.run = acknowledged.run
        if (path := self._state_file(acknowledged)).exists():
            try:
                saved = wire.decode(path.read_bytes())
                self._own.driver.set_state(dict(zip(saved["names"], saved["arrays"], strict=True)))
            except (OSError, ValueError, KeyError) as error:
                _log.warning("%s cannot be used, so the trainer goes on without it: %s", path, error)
