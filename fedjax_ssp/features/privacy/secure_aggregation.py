"""Secure aggregation, from its keys: the rounding, what it refuses, and what the run tells of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedjax_ssp.config import Config, PrivacyConfig
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.shapes import Shapes
from fedjax_ssp.core.trees import PyTree, nbytes
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.features.feature import Feature, Plan, Rows, Setting, Summary, Use
from fedjax_ssp.features.run_part import RunPart
from fedjax_ssp.schedule.lifecycle import Lifecycle
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.workload import MessageBytes, SumRule
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.transforms.secure_aggregation import FixedPoint, integer_sum_in, secure_aggregation


class SecureAggregation(Feature):
    name = "secure aggregation"
    exact_keys = ("privacy.secure_sum",)
    off = {"privacy.secure_sum": 0}
    failures = {"too_few": "too few devices being left for a sum", "secure_range": "values beyond privacy.secure_range"}

    def transforms(self, config: Config, pace: Pace, setting: Setting) -> Iterator[Transform]:
        if fixed := fixed_point(config, pace, setting.model, setting.rules):
            yield secure_aggregation(fixed, setting.seed)

    def refuse(self, config: Config, pace: Pace, setting: Setting) -> None:
        _refuse_sums_that_cannot_close(config, pace)
        if setting.model is not None:
            _refuse_coarse_rounding(config, pace, setting.model, setting.rules)

    def refuse_use(self, config: Config, use: Use) -> None:
        fewest, devices = config.privacy.secure_sum, config.data.devices
        if use == "newton" and devices and fewest > devices and not config.is_served:
            raise InputError(f"privacy.secure_sum: is {fewest}, but there are {devices} devices")

    def unread_keys(self, config: Config, pace: Pace) -> Mapping[str, tuple[Any, str]]:
        return {"privacy.secure_range": (not config.privacy.secure_sum, "it is for privacy.secure_sum")}

    def compiled_in(self, config: Config, pace: Pace) -> SumRule | None:
        return _sum_rule(config, pace, config.data.devices or 1)

    def plan(self, config: Config, names: Sequence[str | int], data: FederatedData) -> Plan:
        return _Summing(config.privacy) if config.privacy.secure_sum else Plan()

    def message_bytes(self, config: Config, sent: MessageBytes, shapes: Shapes) -> MessageBytes:
        if not config.privacy.secure_sum:
            return sent
        return sent._replace(upload=nbytes(integer_sum_in(shapes.stores.inbox.total).integers))

    def sum_rule(self, config: Config, pace: Pace, devices: int) -> SumRule | None:
        return _sum_rule(config, pace, devices)

    def summary_rows(self, summary: Summary) -> Rows:
        if "secure_sum" in summary and summary["method"] == "newton":
            yield "Secure aggregation", "one sum over all sites"
        elif "secure_sum" in summary:
            sums = f"sums of {summary['secure_sum']} devices or more; {summary['values_cut']:,} values cut"
            yield "Secure aggregation", sums


def fixed_point(config: Config, pace: Pace, model: PyTree, rules: Rules) -> FixedPoint | None:
    privacy, rule = config.privacy, _sum_rule(config, pace, config.data.devices or 1)
    if not (rule and privacy.secure_sum):
        return None
    # No value of a clipped update is above the clip, and a narrower range leaves less to round.
    is_clipped = privacy.level == "device" and rules.narrows_integer_range
    return FixedPoint(
        model, min(privacy.secure_range, privacy.clip) if is_clipped else privacy.secure_range, rule.largest
    )


def _sum_rule(config: Config, pace: Pace, devices: int) -> SumRule | None:
    """A noisy buffer is closed by the same rule as a secure sum."""
    fewest, is_noisy = config.privacy.secure_sum, config.privacy.level == "device"
    if not (fewest or (is_noisy and pace.buffer)):
        return None
    # Under four regular messages of each of the fewest devices, and four extra ones for each slot.
    largest = 8 * pace.slots(config.fleet.concurrency, devices)
    return SumRule(fewest, 1 if is_noisy else 4, largest, weighs_early=bool(fewest))


def _refuse_sums_that_cannot_close(config: Config, pace: Pace) -> None:
    devices = config.data.devices or 1
    if not (rule := _sum_rule(config, pace, devices)):
        return
    slots = min(pace.slots(config.fleet.concurrency, devices), config.fleet.concurrency or devices)
    for key, size in (("privacy.secure_sum", rule.devices), ("method.buffer", pace.buffer or 0)):
        if size > slots:
            raise InputError(
                f"{key}: is {size}, but only {slots} devices are at work at once, so no sum could be closed"
            )


def _refuse_coarse_rounding(config: Config, pace: Pace, model: PyTree, rules: Rules) -> None:
    """A clipped update leaves room for its rounding, and a very small weight would leave nothing else."""
    privacy, fixed = config.privacy, fixed_point(config, pace, model, rules)
    weight = 1 / (pace.buffer or config.fleet.concurrency or 1)
    if fixed and privacy.level == "device" and fixed.rounding_error() > privacy.clip * weight / 2:
        raise InputError(
            "privacy.secure_sum: with so many devices and weights, 32-bit rounding would take most of privacy.clip. "
            "Lower fleet.concurrency or method.buffer, or train fewer weights."
        )


class _Summing(Plan):
    def __init__(self, keys: PrivacyConfig) -> None:
        self._keys = keys

    def run_parts(self, clock: Lifecycle, executor: Executor) -> list[RunPart]:
        return [_Sums(self._keys, clock, executor)]


class _Sums(RunPart):
    def __init__(self, keys: PrivacyConfig, clock: Lifecycle, executor: Executor) -> None:
        self._keys, self._clock, self._executor = keys, clock, executor

    def _values_cut(self) -> int:
        return int(integer_sum_in(self._executor.aggregator_state()).values_cut.max())

    def summary(self, time: int) -> dict[str, int]:
        return {"secure_sum": self._keys.secure_sum, "values_cut": self._values_cut()}

    def failure(self) -> str | None:
        """A range below the default asks for values to be cut."""
        return (
            "secure_range" if self._keys.secure_range >= PrivacyConfig().secure_range and self._values_cut() else None
        )

    def explain(self, stopped_by: str, when: str) -> None:
        senders = self._clock.scheduler.unapplied
        if stopped_by == "too_few" and len(set(senders)) < self._keys.secure_sum:
            dropped = f"so the open group of {len(senders)} updates is dropped"
            raise RunError(f"{when}: too few devices are left for privacy.secure_sum, {dropped}.")
        if stopped_by == "secure_range":
            raise RunError(
                f"{when}: updates have values beyond privacy.secure_range, {self._keys.secure_range:g}, and cutting "
                "them has spoilt the model. Raise that key, set data.standardise, or lower local.learning_rate."
            )
