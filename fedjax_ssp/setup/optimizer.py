"""Finds out by trial what the local optimiser is like, and refuses one that would not do as optax says."""

import math

from fedjax_ssp.config import LocalConfig
from fedjax_ssp.core.optimizers import decays_weights, first_step, has_schedule, momentum_of, updates_within
from fedjax_ssp.core.task import Task
from fedjax_ssp.errors import InputError


def local_momentum(task: Task) -> float:
    local, optimizer = task.config.local, task.optimizer(task.constants(), 0)
    if task.own_optimizer is None:
        return (local.optimizer_options.get("momentum") or 0.0) if local.optimizer == "sgd" else 0.0
    _refuse_ignored_keys(task)
    if has_schedule(optimizer, task.start.params):
        raise InputError(
            "optimizer: its schedule would start again in every job. For one that follows the run, set local.schedule "
            "and pass a function of the rate, such as optimizer=optax.sgd."
        )
    if (
        local.weight_decay
        and not task.optimizer_takes_decay
        and decays_weights(task.plain_optimizer(1.0), task.start.params)
    ):
        raise InputError("local.weight_decay: your optimizer decays the weights itself, so set the decay there")
    return momentum_of(optimizer, task.start.params)


def _refuse_ignored_keys(task: Task) -> None:
    local, plain, keys = task.config.local, LocalConfig(), ["optimizer", "optimizer_options"]
    if not callable(task.own_optimizer):
        keys.append("schedule")
        if local.learning_rate != plain.learning_rate:
            own_rate = first_step(task.plain_optimizer(None), task.start.params)
            keys += ["learning_rate"] * (not math.isclose(own_rate, local.learning_rate, rel_tol=0.01))
    if ignored := [key for key in keys if getattr(local, key) != getattr(plain, key)]:
        raise InputError(
            f"local.{ignored[0]}: would have no effect beside optimizer=. Leave it out or, for the rate and its "
            "schedule, pass a function of the rate, such as optimizer=optax.adam."
        )


def refuse_idle_optimizer(task: Task, steps: int) -> None:
    """`steps` are those of the shortest job. The optimiser starts afresh in each."""
    if task.own_optimizer is not None and not updates_within(task.plain_optimizer(0.1), task.start.params, steps):
        raise InputError(
            f"optimizer: makes no update in a job of {steps} steps, as optax.MultiSteps over more does not. "
            "Raise local.steps or local.batch_size."
        )
