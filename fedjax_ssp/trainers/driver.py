"""Makes a trainer, calls it, and checks what it returns."""

import inspect
import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

import numpy as np

from fedjax_ssp.core.method import given
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.trainers.description import JOB_STEPS, MAX_EXAMPLES, Description, Part, Scores, problem_with_metrics
from fedjax_ssp.trainers.weights import FLOATS, Arrays, TrainerModel, weights_of

_REQUIRED = ("get_weights", "set_weights", "train")
_LOGGED_FAILURES = 10
_log = logging.getLogger(__name__)


class TrainerFailed(InputError):
    """The user's trainer has raised, or has returned what it must not. Once a run has begun, that costs one job."""


def make_trainer(factory: Callable[..., Any], key: str, device: str | int, **offered: Any) -> Any:
    """Call a factory with those of the arguments that it names. A first one of another name gets the `device`."""
    with as_input_error(f"{key}: fails to make the trainer of {device!r}"):
        first = next(iter(inspect.signature(factory).parameters.values()), None)
        is_required = first and first.default is first.empty and first.kind is not first.VAR_KEYWORD
        if first and is_required and first.name not in ("device", "data", *offered):
            return given(factory, **offered)(device)
        return given(factory, device=device, **offered)()


class Driver:
    """One device's trainer. Call it from one thread at a time. `title` names it in messages."""

    def __init__(self, trainer: Any, title: str) -> None:
        self.title = title
        self.lost_jobs = 0  # whose updates the server discards
        self._trainer = trainer
        self._rate: float | None = 1.0  # the last factor that it was given, if that is known
        self._failures = 0
        if lacking := [name for name in _REQUIRED if not self.has(name)]:
            raise InputError(f"{title}: a trainer needs the method {lacking[0]}, which {type(trainer).__name__} lacks")
        if self.has("get_state") != self.has("set_state"):
            raise InputError(f"{title}: give it both get_state and set_state, or neither")

    def has(self, method: str) -> bool:
        return callable(getattr(self._trainer, method, None))

    def describe(self) -> Description:
        """Check the trainer. It is evaluated once, since nothing else tells the names of its metrics."""
        try:
            with as_input_error("trainer: its examples must be a whole number"):
                examples = operator.index(self._trainer.examples)
            if not 1 <= examples <= MAX_EXAMPLES:
                raise InputError(f"trainer: has {examples:,} examples, but needs from 1 to {MAX_EXAMPLES:,}")
            with as_input_error("trainer: its attributes cannot be read"):
                weights = weights_of(self._trainer, self.get_weights())
            steps = getattr(self._trainer, "steps_per_job", None)
            if steps is not None and not (isinstance(steps, int) and steps in JOB_STEPS):
                raise InputError(f"trainer: its steps_per_job must be from 1 to {JOB_STEPS[-1]:,}")
            started = time.monotonic()
            scores = self._scores() if self.has("evaluate") else Scores(0, {})
        except InputError as error:
            raise InputError(f"{self.title}: {str(error).removeprefix('trainer: ')}") from error.__cause__
        seconds = time.monotonic() - started
        parts = [part for part in get_args(Part) if self.has(part)]
        return Description(examples, weights, parts, list(scores.metrics), scores.examples, seconds, steps)

    def get_weights(self) -> Arrays:
        with _calling("get_weights"):
            return _named_arrays(self._trainer.get_weights())

    def copy_of_weights(self) -> Arrays:
        return {name: np.array(array, order="C") for name, array in self.get_weights().items()}

    def load(self, model: TrainerModel, variables: Variables) -> None:
        arrays = model.arrays(variables, copy=not getattr(self._trainer, "copies_weights", False))
        with _calling("set_weights"):
            self._trainer.set_weights(arrays)

    def read(self, model: TrainerModel, start: Variables) -> Variables:
        """Return the weights after steps from `start`. They may be views, which the trainer's next call changes."""
        arrays = self.get_weights()
        if changed := [w.name for w in model.weights if w.name not in arrays or arrays[w.name].shape != w.shape]:
            raise TrainerFailed(f"its get_weights no longer returns {changed[0]} in the same shape")
        with np.errstate(over="ignore", invalid="ignore"):
            return model.without_rounding(model.variables(arrays), start)

    def train(self, steps: int, rate: float | None) -> float | None:
        """Take the steps at this multiple of the trainer's own rate, and return their mean loss if it is known."""
        if rate is not None and rate != self._rate:
            with _calling("scale_learning_rate"):
                self._trainer.scale_learning_rate(rate)
            self._rate = rate
        with _calling("train"):
            loss = self._trainer.train(steps)
            return None if loss is None else float(loss)

    def loss(self, seed: int) -> float:
        with _calling("loss"):
            return float(self._trainer.loss(seed))

    def evaluate(self, model: TrainerModel, variables: Variables) -> Scores | None:
        """Return the scores of these weights, or None if the trainer has no test examples, or fails."""
        if not self.has("evaluate"):
            return None
        try:
            self.load(model, variables)
            scores = self._scores()
        except TrainerFailed as error:
            self.log_failure("evaluation", error)
            return None
        return scores if scores.examples else None

    def _scores(self) -> Scores:
        with _calling("evaluate"):
            found = self._trainer.evaluate()
            if not isinstance(found, Mapping) or "examples" not in found:
                raise TrainerFailed('its evaluate must return a dict of numbers, with "examples" among them')
            metrics = {name: float(value) for name, value in found.items()}
            if not (0 <= (examples := metrics.pop("examples")) <= MAX_EXAMPLES and examples.is_integer()):
                raise TrainerFailed(f"its evaluate returns {examples:g} examples, which is no count")
            if problem := problem_with_metrics(list(metrics)):
                raise TrainerFailed(f"in its evaluate, {problem}")
        return Scores(int(examples), {name: value if math.isfinite(value) else None for name, value in metrics.items()})

    def get_state(self) -> Arrays | None:
        """Return a copy of the trainer's state, or None if it gives none."""
        if not self.has("get_state"):
            return None
        with _calling("get_state"):
            return {
                name: np.array(array, order="C") for name, array in _named_arrays(self._trainer.get_state()).items()
            }

    def set_state(self, state: Arrays | None) -> None:
        if state is not None and self.has("set_state"):
            self._rate = None  # an optimiser's state may hold a rate
            with _calling("set_state"):
                self._trainer.set_state({name: np.array(array) for name, array in state.items()})

    def mend_state(self) -> None:
        """Zero what NaN has spoilt of an optimiser's moments, or it would spoil every later job too.

        Going back to an earlier state would cost a copy in each job, and draw the same batches again.
        """
        state = self.get_state() or {}
        floats = {name: array for name, array in state.items() if array.dtype.name in FLOATS and array.ndim}
        # A weight's other moments go too: a huge first moment over a second one of zero is a huge step.
        if shapes := {array.shape for array in floats.values() if not np.isfinite(array).all()}:
            self.set_state(state | {name: np.zeros_like(a) for name, a in floats.items() if a.shape in shapes})

    def log_failure(self, lost: str, error: Exception | str) -> None:
        self._failures += 1
        if self._failures <= _LOGGED_FAILURES:
            last = " Further failures are not shown." if self._failures == _LOGGED_FAILURES else ""
            _log.warning("%s: one %s is lost, since %s.%s", self.title, lost, str(error).rstrip("."), last)


def _named_arrays(found: Any) -> Arrays:
    if not (isinstance(found, Mapping) and all(isinstance(name, str) for name in found)):
        raise TypeError(f"expected a dict of arrays by name, but got {type(found).__name__}")
    arrays = {name: np.asarray(array) for name, array in found.items()}
    if odd := [name for name, array in arrays.items() if array.dtype.kind in "OSU"]:
        raise TypeError(f"{odd[0]} is no array of numbers")
    return arrays


@contextmanager
def _calling(method: str) -> Iterator[None]:
    try:
        yield
    except TrainerFailed:
        raise
    except (Exception, SystemExit) as error:
        detail = str(error).strip().partition("\n")[0][:400]
        raise TrainerFailed(f"its {method} fails with {type(error).__name__}: {detail}") from error
