"""Differential privacy, from its keys: each device's count, noise multiplier and cap, and what the run has spent."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedjax_ssp.config import Config, PrivacyConfig
from fedjax_ssp.core.conflicts import Claim
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.randomness import secret_bits, seeded_bits
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.splits import training_share
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.features.feature import Feature, Forecast, OwnDevice, Plan, Rows, Setting, Summary, Use
from fedjax_ssp.features.privacy.secure_aggregation import fixed_point
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.methods import METHODS
from fedjax_ssp.schedule.lifecycle import Lifecycle
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.simulate.executor import Executor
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
_NO_CHOICE = {
    "example": "under privacy.level = example, that loss would cost privacy",
    "device": "privacy.level = device forbids that",
}
_log = logging.getLogger(__name__)


class DifferentialPrivacy(Feature):
    name = "differential privacy"
    tabled_keys = ("privacy.epsilon", "privacy.delta", "privacy.noise", "privacy.steps")
    off = dict.fromkeys(("privacy.level", "privacy.epsilon", "privacy.noise", "privacy.steps"))
    stops = {"privacy": "the privacy budget"}
    device_columns = {"epsilon": "Privacy spent on each device"}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        keys, (_, model, seed, by_device, _, rules) = config.privacy, setting
        noise, bits = by_device.get("noise", [np.nan]), secret_bits if config.is_served else seeded_bits
        if keys.level == "device":
            fixed = fixed_point(config, pace, model, rules)
            room = fixed.rounding_error if fixed else lambda: 0.0
            methods = [name for name, one in METHODS.items() if one.has_known_weights]
            yield device_privacy(model, keys.clip, room, noise[0], bits, seed, methods)
        elif keys.level:
            yield dp_sgd(keys.clip, keys.loss_clip, noise, by_device.get("sampling"), bits)

    def claims(self, config: Config) -> Iterator[Claim]:
        if level := config.privacy.level:
            yield Claim("privacy.level", self.name, rules_out={"choice": _NO_CHOICE[level]})

    def refuse_use(self, config: Config, use: Use) -> None:
        if config.privacy.level and use != "replay":
            raise Declined(f"privacy.level: {use} has no noise and no account, so it is refused under a level")
        if config.privacy.level and config.is_served:
            raise InputError("replay: the run's noise came from the operating system, and cannot be drawn again")

    def for_any_method(self, config: Config) -> Mapping[str, Any]:
        return self.off if config.privacy.level == "device" else {}

    def overrides(self, config: Config) -> Mapping[str, Any]:
        """A private comparison draws its sample as a step does."""
        return {"judge_examples": config.local.batch_size} if config.privacy.level == "example" else {}

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        level = config.privacy.level
        compares_privately = level == "example" and pace.max_extra_steps and pace.judge != "none"
        return {
            "privacy.delta": (not level, "it is for privacy.level"),
            "privacy.clip": (not level, "it is for privacy.level"),
            "privacy.loss_clip": (not compares_privately, "it is for judging extra work under privacy.level = example"),
            "local.micro_batch": (level == "example", "a private step chooses how many examples it takes at once"),
            "method.judge_examples": (level == "example", "a private comparison draws its sample as a step does"),
        }

    def with_disclosed_sizes(self, config: Config, data: FederatedData) -> FederatedData:
        """As sites tell them under example-level privacy, but with noise from the seed."""
        if data.headcounts is None or not spent_at_start(config, data.encoding.rules):
            return data
        noise = np.random.default_rng([config.seed, _COUNT_STREAM]).normal(size=len(data.headcounts))
        totals = np.maximum(1, np.round(data.headcounts + counting(config.privacy).noise * noise)).astype(int)
        sizes = np.maximum(1, np.round(totals * training_share(config.data, not data.test_is_held_out))).astype(int)
        held_out = int((totals - sizes).sum()) if data.test_is_held_out else data.test_examples
        return replace(data, told_sizes=sizes, examples=int(sizes.sum()) + held_out, test_examples=held_out)

    def plan(self, config: Config, names: Sequence[str | int], data: FederatedData) -> Plan:
        return _budgets_of(config, data) if config.privacy.level else Plan()

    def own_plan(self, config: Config, device: OwnDevice) -> Plan:
        keys, (_, training, disclosed_size, rules, _) = config.privacy, device
        if keys.level != "example":
            return Budgets(keys) if keys.level else Plan()
        mechanism = mechanism_for(keys, config.local.batch_size, disclosed_size, spent_at_start(config, rules))
        sampling = sampling_of(np.array([len(training.y)]), np.array([disclosed_size]), training.group)
        return Budgets(keys, [mechanism], sampling=sampling)

    def charges_steps(self, config: Config) -> bool:
        return config.privacy.level == "example"

    def summary_rows(self, summary: Summary) -> Rows:
        if "epsilon" in summary:
            spent = f"{summary['epsilon']:.4g} at delta {summary['delta']:g}, for each {summary['privacy_level']}"
            yield "Epsilon spent", spent

    def why_no_scores(self, summary: Summary) -> str | None:
        return "The sites keep their scores, since those would cost privacy." if "epsilon" in summary else None


@dataclass
class Budgets(Plan):
    """A real device knows only its own."""

    stop = "privacy"
    keys: PrivacyConfig
    mechanisms: Sequence[Mechanism] = ()
    caps: Sequence[int] | None = None
    spent_at_start: Spending = field(default_factory=dict)
    sampling: Sampling | None = None

    def __post_init__(self) -> None:
        # Where the noise is not known, a step that would lack it is NaN.
        noise = np.array([one.noise for one in self.mechanisms] or [np.nan], np.float32)
        self.tables = {"noise": noise, "sampling": self.sampling}

    def run_parts(self, clock: Lifecycle, executor: Executor) -> list[RunPart]:
        return [_Spent(self, clock)]

    def forecasts(self, names: Sequence[str | int], sizes: Sequence[int]) -> list[Forecast]:
        keys, devices = self.keys, zip(names, sizes, self.mechanisms, self.caps or (), strict=False)
        rows = [
            {"device": name, "examples": size, "noise": one.noise, "steps": cap} for name, size, one, cap in devices
        ]
        title = f"What each device can afford at epsilon {keys.epsilon:g} and delta {keys.delta:g}"
        headings = {
            "examples": "Examples",
            "noise": "Noise",
            "steps": "Steps" if keys.level == "example" else "Updates",
        }
        return [Forecast("budgets", title, headings, rows)] if rows else []


def own_mechanism(plans: Mapping[str, Plan]) -> Mechanism:
    """Of a real device under DP-SGD."""
    plan = plans[DifferentialPrivacy.name]
    assert isinstance(plan, Budgets)
    (mechanism,) = plan.mechanisms
    return mechanism


def spent_at_start(config: Config, rules: Rules) -> Spending:
    return {counting(config.privacy): 1} if config.privacy.level == "example" and rules.noises_simulated_counts else {}


def _budgets_of(config: Config, data: FederatedData) -> Budgets:
    privacy, sizes = config.privacy, data.public_sizes.tolist()
    spent = spent_at_start(config, data.encoding.rules)
    if privacy.level == "example" and privacy.delta * max(sizes) >= 1:
        _log.warning("privacy.delta should be well below one over a device's examples, here 1/%d.", max(sizes))
    if privacy.level == "example" and config.is_served:
        return Budgets(privacy, caps=[1] * len(sizes))  # each site keeps its own account, and says what is left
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
    return Budgets(privacy, mechanisms, caps, spent, sampling)


class _Spent(RunPart):
    def __init__(self, budgets: Budgets, clock: Lifecycle) -> None:
        self._keys, self._budgets, self._clock = budgets.keys, budgets, clock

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
        if stopped_by == "privacy" and (unapplied := len(self._clock.scheduler.unapplied)):
            _log.warning(
                "Too few devices have budget left to close the last sum, so its %d updates are dropped.", unapplied
            )
