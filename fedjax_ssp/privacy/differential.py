"""Differential privacy: each device's noised count, noise multiplier and budget, and what a run has spent.

`privacy.level = "example"` is DP-SGD on each device. `privacy.level = "device"` is DP-FedAvg on the server.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from fedjax_ssp.config import Config, PrivacyConfig
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.randomness import Bits, secret_bits, seeded_bits
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.data.dataset import Examples
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.splits import training_share
from fedjax_ssp.errors import InputError
from fedjax_ssp.methods import METHODS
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
from fedjax_ssp.transforms.secure_aggregation import FixedPoint

_COUNT_STREAM = 3  # of the seed
# Where the noise multiplier is not known, a step gives NaN and not an update without noise.
_UNKNOWN_NOISE = [np.nan]
_log = logging.getLogger(__name__)


def uses_dp_sgd(config: Config) -> bool:
    """Return whether devices train with DP-SGD. Then each step costs privacy, and not only each update."""
    return config.privacy.level == "example"


def refuse_replay(config: Config) -> None:
    """Refuse to replay a served private run."""
    if config.privacy.level and config.is_served:
        raise InputError("replay: the run's noise came from the operating system, and cannot be drawn again")


def dp_sgd_transform(config: Config, noise: Any, sampling: Sampling | None) -> Transform:
    """Return DP-SGD. `noise` has each device's multiplier, and is None while the devices are not known."""
    keys = config.privacy
    return dp_sgd(keys.clip, keys.loss_clip, _UNKNOWN_NOISE if noise is None else noise, sampling, _bits(config))


def dp_fedavg_transform(config: Config, noise: Any, model: PyTree, seed: Any, fixed: FixedPoint | None) -> Transform:
    """Return device-level privacy. Under secure aggregation, clipping leaves room for the rounding of `fixed`."""
    room = fixed.rounding_error if fixed else lambda: 0.0
    multiplier = (_UNKNOWN_NOISE if noise is None else noise)[0]
    methods = [name for name, method in METHODS.items() if method.has_known_weights]
    return device_privacy(model, config.privacy.clip, room, multiplier, _bits(config), seed, methods)


def _bits(config: Config) -> Bits:
    """Return the source of noise. A simulation must repeat, but real noise must not follow from the seed."""
    return secret_bits if config.is_served else seeded_bits


def spent_at_start(config: Config, rules: Rules) -> Spending:
    """Return what a device has spent before its first step: the cost of disclosing how many people it has."""
    return {counting(config.privacy): 1} if uses_dp_sgd(config) and rules.noises_simulated_counts else {}


def with_noised_counts(config: Config, data: FederatedData) -> FederatedData:
    """Return the data with the noised sizes that sites disclose under DP-SGD. Here the noise comes from the seed."""
    if data.headcounts is None or not spent_at_start(config, data.encoding.rules):
        return data
    noise = np.random.default_rng([config.seed, _COUNT_STREAM]).normal(size=len(data.headcounts))
    totals = np.maximum(1, np.round(data.headcounts + counting(config.privacy).noise * noise)).astype(int)
    sizes = np.maximum(1, np.round(totals * training_share(config.data, not data.test_is_held_out))).astype(int)
    test_examples = int((totals - sizes).sum()) if data.test_is_held_out else data.test_examples
    return replace(data, disclosed_sizes=sizes, examples=int(sizes.sum()) + test_examples, test_examples=test_examples)


@dataclass(frozen=True)
class Budgets:
    """The noise that each device adds, and how much work its budget pays for. A real device knows only its own."""

    mechanisms: Sequence[Mechanism] = ()
    caps: Sequence[int] | None = None  # steps under DP-SGD, and otherwise updates
    spent_at_start: Spending = field(default_factory=dict)
    sampling: Sampling | None = None

    def noise_multipliers(self) -> np.ndarray:
        return np.array([mechanism.noise for mechanism in self.mechanisms] or _UNKNOWN_NOISE, np.float32)


def plan_budgets(config: Config, data: FederatedData) -> Budgets | None:
    """Return the budgets of all devices, or None for a run without differential privacy."""
    privacy = config.privacy
    if not privacy.level:
        return None
    sizes = data.public_sizes.tolist()
    if uses_dp_sgd(config) and privacy.delta * max(sizes) >= 1:
        _log.warning("privacy.delta should be well below one over a device's examples, here 1/%d.", max(sizes))
    if uses_dp_sgd(config) and config.is_served:
        return Budgets(caps=[1] * len(sizes))  # each site keeps its own account, and says what is left

    spent = spent_at_start(config, data.encoding.rules)
    mechanisms = mechanisms_for(privacy, config.local.batch_size, sizes, spent)
    cap_of = {mechanism: affordable_steps(mechanism, privacy, spent) for mechanism in set(mechanisms)}
    caps = [cap_of[mechanism] for mechanism in mechanisms]
    if not any(caps):
        cheapest = epsilon_of({**spent, min(mechanisms): 1}, privacy.delta)
        raise InputError(
            f"privacy.epsilon: is {privacy.epsilon:g}, but one step costs {cheapest:.3g}. "
            "Raise privacy.noise, or give privacy.steps in its place."
        )
    if poor := caps.count(0):
        _log.warning("%d devices cannot afford one step at privacy.noise %g, and take no part.", poor, privacy.noise)
    sampling = None if data.disclosed_sizes is None else sampling_of(data.sizes, data.disclosed_sizes, data.people)
    return Budgets(mechanisms, caps, spent, sampling)


def own_budget(config: Config, training: Examples, disclosed_size: int, rules: Rules) -> Budgets | None:
    """Return what one real device needs to know of its own noise, or None for a run without differential privacy."""
    if not config.privacy.level:
        return None
    if not uses_dp_sgd(config):
        return Budgets()  # the server adds the noise
    mechanism = mechanism_for(config.privacy, config.local.batch_size, disclosed_size, spent_at_start(config, rules))
    sampling = sampling_of(np.array([len(training.y)]), np.array([disclosed_size]), training.group)
    return Budgets([mechanism], sampling=sampling)


def epsilons_spent(keys: PrivacyConfig, budgets: Budgets, spent: Sequence[int]) -> list[float]:
    """Return each device's epsilon. `spent` has the steps or updates that the clock has counted for each."""

    @functools.cache
    def cost(mechanism: Mechanism, steps: int) -> float:
        return epsilon_of({**budgets.spent_at_start, mechanism: steps}, keys.delta)

    return list(map(cost, budgets.mechanisms, spent))


class ReportedEpsilons(Protocol):
    """What real sites say that they have spent under DP-SGD. Only their own accounts know that."""

    def epsilons(self) -> list[float]:
        """Return each site's epsilon."""

    def state(self) -> dict[str, Any]:
        """Return entries for the checkpoint's JSON document."""

    def restore(self, document: dict[str, Any]) -> None:
        """Continue from the entries that `state` returned."""
