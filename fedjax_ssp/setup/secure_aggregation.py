"""Secure aggregation, from its keys: the rounding, what it refuses, and what the run tells of it."""

import jax

from fedjax_ssp.config import Config, PrivacyConfig
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.shapes import Shapes
from fedjax_ssp.core.trees import PyTree, nbytes
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.run_part import RunPart
from fedjax_ssp.schedule.lifecycle import Lifecycle
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.setup.workload import slots_of, sum_rule
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.transforms.secure_aggregation import FixedPoint, integer_sum_in, secure_aggregation


def fixed_point(config: Config, pace: Pace, model: PyTree, rules: Rules) -> FixedPoint | None:
    privacy, rule = config.privacy, sum_rule(config, pace, config.data.devices or 1)
    if not (rule and privacy.secure_sum):
        return None
    # No value of a clipped update is above the clip, and a narrower range leaves less to round.
    is_clipped = privacy.level == "device" and rules.narrows_integer_range
    return FixedPoint(
        model, min(privacy.secure_range, privacy.clip) if is_clipped else privacy.secure_range, rule.largest
    )


def transform(fixed: FixedPoint | None, seed: jax.Array) -> Transform | None:
    return secure_aggregation(fixed, seed) if fixed else None


def with_integer_uploads(config: Config, sent: MessageBytes, shapes: Shapes) -> MessageBytes:
    if not config.privacy.secure_sum:
        return sent
    return sent._replace(upload=nbytes(integer_sum_in(shapes.stores.inbox.total).integers))


def refuse_sums_that_cannot_close(config: Config, pace: Pace) -> None:
    devices = config.data.devices or 1
    if not (rule := sum_rule(config, pace, devices)):
        return
    slots = min(slots_of(config, pace, devices), config.fleet.concurrency or devices)
    for key, size in (("privacy.secure_sum", rule.devices), ("method.buffer", pace.buffer or 0)):
        if size > slots:
            raise InputError(
                f"{key}: is {size}, but only {slots} devices are at work at once, so no sum could be closed"
            )


def refuse_coarse_rounding(config: Config, pace: Pace, model: PyTree, rules: Rules) -> None:
    """A clipped update leaves room for its rounding, and a very small weight would leave nothing else."""
    privacy, fixed = config.privacy, fixed_point(config, pace, model, rules)
    weight = 1 / (pace.buffer or config.fleet.concurrency or 1)
    if fixed and privacy.level == "device" and fixed.rounding_error() > privacy.clip * weight / 2:
        raise InputError(
            "privacy.secure_sum: with so many devices and weights, 32-bit rounding would take most of privacy.clip. "
            "Lower fleet.concurrency or method.buffer, or train fewer weights."
        )


def run_parts(config: Config, clock: Lifecycle, executor: Executor) -> list[RunPart]:
    return [_Sums(config.privacy, clock, executor)] if config.privacy.secure_sum else []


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
        senders = self._clock.coordinator.unapplied
        if stopped_by == "too_few" and len(set(senders)) < self._keys.secure_sum:
            dropped = f"so the open group of {len(senders)} updates is dropped"
            raise RunError(f"{when}: too few devices are left for privacy.secure_sum, {dropped}.")
        if stopped_by == "secure_range":
            raise RunError(
                f"{when}: updates have values beyond privacy.secure_range, {self._keys.secure_range:g}, and cutting "
                "them has spoilt the model. Raise that key, set data.standardise, or lower local.learning_rate."
            )
