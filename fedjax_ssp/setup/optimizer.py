"""The local optimiser, from its keys or from the user. One that would not do as optax says is refused."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import optax

from fedjax_ssp.config import LocalConfig
from fedjax_ssp.core import optimizers
from fedjax_ssp.core.task import Local
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.errors import InputError
from fedjax_ssp.setup.numbers import Numbers

Optimizer: TypeAlias = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]


class LocalOptimizer(NamedTuple):
    keys: LocalConfig
    own: Optimizer | None
    rules: Rules = Rules()

    def local(self, numbers: Numbers, params: PyTree) -> Local:
        keys, momentum = self.keys, self._momentum(numbers, params)
        return Local(self.at, keys.batch_size, keys.epochs is not None, keys.keep_state, momentum, keys.micro_batch)

    def at(self, numbers: Numbers, updates: Any, done: Any) -> optax.GradientTransformation:
        """For a step of a job that is `done` so far. A whole job stands for one update of each device at work."""
        keys, rate = self.keys, numbers.learning_rate
        if keys.schedule:
            schedule = optimizers.make_schedule(
                "local.schedule", keys.schedule, keys.learning_rate, keys.schedule_options
            )
            rate = schedule(updates + done * numbers.at_work)
        if keys.weight_decay:
            optimizer = self._decaying(rate)
        elif self.rules.obeys_zero_weight_decay and self._has_default_decay():
            optimizer = self._plain(rate, weight_decay=0.0)
        else:
            optimizer = self._plain(rate)
        return optax.chain(optax.clip_by_global_norm(keys.clip), optimizer) if keys.clip else optimizer

    def refuse_idle(self, params: PyTree, steps: int) -> None:
        """`steps` are those of the shortest job."""
        if self.own is None or self.keys.keep_state or optimizers.updates_within(self._plain(0.1), params, steps):
            return
        raise InputError(
            f"optimizer: makes no update in a job of {steps} steps, as optax.MultiSteps over more does not. "
            "Raise local.steps or local.batch_size, or set local.keep_state."
        )

    def _decaying(self, rate: Any) -> optax.GradientTransformation:
        decay = self.keys.weight_decay
        if self._takes_decay():  # a chain either way, since a checkpoint names the state by its place
            return optax.chain(optax.identity(), self._plain(rate, weight_decay=decay))
        return optax.chain(optax.add_decayed_weights(decay), self._plain(rate))

    def _plain(self, rate: Any, **options: Any) -> optax.GradientTransformation:
        keys, own = self.keys, self.own
        if own is None:
            return optimizers.make_optimizer("local.optimizer", keys.optimizer, rate, keys.optimizer_options | options)
        return own(rate, **options) if callable(own) else own

    def _takes_decay(self) -> bool:
        factory = self.own or optimizers.find_optimizer("local.optimizer", self.keys.optimizer)
        return callable(factory) and "weight_decay" in inspect.signature(factory).parameters

    def _has_default_decay(self) -> bool:
        """Whether optax would choose the weight decay, since neither the options nor the user's function does."""
        if self.own is None:
            return self._takes_decay() and "weight_decay" not in self.keys.optimizer_options
        function, given = (self.own.func, self.own.keywords) if isinstance(self.own, partial) else (self.own, {})
        is_from_optax = getattr(function, "__module__", "").startswith("optax.")
        return is_from_optax and self._takes_decay() and "weight_decay" not in given

    def _momentum(self, numbers: Numbers, params: PyTree) -> float:
        """That of the user's own optimiser is found by trial."""
        keys = self.keys
        if keys.weight_decay and "weight_decay" in keys.optimizer_options:
            raise InputError("local.weight_decay: is also in local.optimizer_options; give it once")
        optimizer = self.at(numbers, 0, 0)
        if self.own is None:
            return (keys.optimizer_options.get("momentum") or 0.0) if keys.optimizer == "sgd" else 0.0
        self._refuse_ignored_keys(params)
        if not keys.keep_state and optimizers.has_schedule(optimizer, params):
            raise InputError(
                "optimizer: its schedule would start again in every job. For one that follows the run, set "
                "local.schedule and pass a function of the rate, such as optimizer=optax.sgd. Or set local.keep_state."
            )
        if keys.schedule and keys.keep_state and optimizers.holds_its_rate(optimizer, params):
            raise InputError(
                "local.schedule: your optimizer keeps its rate in its state, where the schedule could not move it. "
                "Leave out optax.inject_hyperparams."
            )
        if keys.weight_decay and not self._takes_decay() and optimizers.decays_weights(self._plain(1.0), params):
            raise InputError("local.weight_decay: your optimizer decays the weights itself, so set the decay there")
        return optimizers.momentum_of(optimizer, params)

    def _refuse_ignored_keys(self, params: PyTree) -> None:
        keys, plain, names = self.keys, LocalConfig(), ["optimizer", "optimizer_options"]
        if not callable(self.own):
            names.append("schedule")
            if keys.learning_rate != plain.learning_rate:
                own_rate = optimizers.first_step(self._plain(None), params)
                names += ["learning_rate"] * (not math.isclose(own_rate, keys.learning_rate, rel_tol=0.01))
        if ignored := [name for name in names if getattr(keys, name) != getattr(plain, name)]:
            raise InputError(
                f"local.{ignored[0]}: would have no effect beside optimizer=. Leave it out or, for the rate and its "
                "schedule, pass a function of the rate, such as optimizer=optax.adam."
            )
