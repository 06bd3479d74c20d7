"""Differential privacy, from its keys: each device's count, noise multiplier and cap, and what the run has spent."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config, PrivacyConfig
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.randomness import secret_bits, seeded_bits
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.splits import training_share
from fedjax_ssp.errors import InputError
from fedjax_ssp.run_part import RunPart
from fedjax_ssp.schedule.lifecycle import Lifecycle
from fedjax_ssp.transforms.privacy.accounting import (
    Mechanism,
    Spending,
    affordable_steps,
    counting,
    epsilon_of,
    mechanism_for,
    mechanisms_for,
)
from fedjax_ssp.transforms.privacy.device_level import device_privacy
from fedjax_ssp.transforms.privacy.dp_sgd import Sampling, dp_sgd, sampling_of

_COUNT_STREAM = 3
_log = logging.getLogger(__name__)


class Budgets(NamedTuple):
    """A real device knows only its own."""

    mechanisms: Sequence[Mechanism] = ()
    caps: Sequence[int] | None = None
    spent_at_start: Spending = {}  # noqa: RUF012
    sampling: Sampling | None = None

    def by_device(self, config: Config) -> dict[str, Any]:
        """Where the noise is not known, a step that would lack it is NaN."""
        noise = np.array([one.noise for one in self.mechanisms] or [np.nan], np.float32)
        return {"noise": noise, "sampling": self.sampling} if config.privacy.level else {}


def transform(
    config: Config, model: PyTree, seed: Any, by_device: dict[str, Any], room: Callable[[], float]
) -> Transform | None:
    keys, noise = config.privacy, by_device.get("noise", [np.nan])
    bits = secret_bits if config.is_served else seeded_bits
    if keys.level == "device":
        return device_privacy(model, keys.clip, room, noise[0], bits, seed)
    return dp_sgd(keys.clip, keys.loss_clip, noise, by_device.get("sampling"), bits) if keys.level else None


def compared_examples(config: Config) -> int:
    """A private comparison draws its sample as a step does."""
    return config.local.batch_size if config.privacy.level == "example" else config.method.judge_examples


def with_noised_counts(config: Config, data: FederatedData) -> FederatedData:
    """As sites tell them under example-level privacy, but with noise from the seed."""
    if data.headcounts is None or not spent_at_start(config, data.encoding.rules):
        return data
    noise = np.random.default_rng([config.seed, _COUNT_STREAM]).normal(size=len(data.headcounts))
    totals = np.maximum(1, np.round(data.headcounts + counting(config.privacy).noise * noise)).astype(int)
    sizes = np.maximum(1, np.round(totals * training_share(config.data, not data.test_is_held_out))).astype(int)
    held_out = int((totals - sizes).sum()) if data.test_is_held_out else data.test_examples
    return replace(data, told_sizes=sizes, examples=int(sizes.sum()) + held_out, test_examples=held_out)


def spent_at_start(config: Config, rules: Rules) -> Spending:
    return {counting(config.privacy): 1} if config.privacy.level == "example" and rules.noises_simulated_counts else {}


def own_budget(config: Config, training: Examples, told_size: int, rules: Rules) -> Budgets:
    """Of one real device, under DP-SGD."""
    mechanism = mechanism_for(config.privacy, config.local.batch_size, told_size, spent_at_start(config, rules))
    return Budgets(
        [mechanism], sampling=sampling_of(np.array([len(training.y)]), np.array([told_size]), training.group)
    )


def budgets_of(config: Config, data: FederatedData) -> Budgets:
    privacy, sizes = config.privacy, data.public_sizes.tolist()
    if privacy.level is None:
        return Budgets()
    spent = spent_at_start(config, data.encoding.rules)
    if privacy.level == "example" and privacy.delta * max(sizes) >= 1:
        _log.warning("privacy.delta should be well below one over a device's examples, here 1/%d.", max(sizes))
    if privacy.level == "example" and config.is_served:
        return Budgets(caps=[1] * len(sizes))  # each site keeps its own account, and says what is left
    mechanisms = mechanisms_for(privacy, config.local.batch_size, sizes, spent)
    cap_of = functools.cache(lambda mechanism: affordable_steps(mechanism, privacy, spent))
    if not any(caps := [*map(cap_of, mechanisms)]):
        cheapest = epsilon_of({**spent, min(mechanisms): 1}, privacy.delta)
        raise InputError(
            f"privacy.epsilon: is {privacy.epsilon:g}, but one step costs {cheapest:.3g}. "
            "Raise privacy.noise, or give privacy.steps in its place."
        )
    if poor := caps.count(0):
        _log.warning("%d devices cannot afford one step at privacy.noise %g, and take no part.", poor, privacy.noise)
    sampling = None if data.told_sizes is None else sampling_of(data.sizes, data.told_sizes, data.people)
    return Budgets(mechanisms, caps, spent, sampling)


def run_parts(config: Config, budgets: Budgets, clock: Lifecycle) -> list[RunPart]:
    return [_Spent(config.privacy, budgets, clock)] if config.privacy.level else []


class _Spent(RunPart):
    def __init__(self, keys: PrivacyConfig, budgets: Budgets, clock: Lifecycle) -> None:
        self._keys, self._budgets, self._clock = keys, budgets, clock

    def _epsilons(self, time: int) -> list[float]:
        spent, delta = self._budgets.spent_at_start, self._keys.delta
        cost = functools.cache(lambda mechanism, steps: epsilon_of({**spent, mechanism: steps}, delta))
        return [*map(cost, self._budgets.mechanisms, self._clock.spent_by(time))]

    def summary(self, time: int) -> dict[str, Any]:
        epsilon = max(self._epsilons(time), default=None)
        return {"privacy_level": self._keys.level, "epsilon": epsilon, "delta": self._keys.delta}

    def by_device(self, time: int) -> dict[str, list[Any]]:
        return {"epsilon": self._epsilons(time)}

    def explain(self, stopped_by: str, when: str) -> None:
        if stopped_by == "privacy" and (unapplied := len(self._clock.coordinator.unapplied)):
            _log.warning(
                "Too few devices have budget left to close the last sum, so its %d updates are dropped.", unapplied
            )
