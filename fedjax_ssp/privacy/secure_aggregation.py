"""Secure aggregation: when a sum may be closed, how values are rounded to integers, and what is refused."""

from fedjax_ssp.config import Config, PrivacyConfig
from fedjax_ssp.core.shapes import Shapes
from fedjax_ssp.core.trees import PyTree, nbytes
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.errors import InputError
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.schedule.workload import SumRule
from fedjax_ssp.simulate.executor import Executor
from fedjax_ssp.transforms.secure_aggregation import FixedPoint, integer_sum_in


def sum_rule(config: Config, pace: Pace, devices: int) -> SumRule | None:
    """Return the rule by which the server closes a secure sum, or a buffer that gets noise under DP-FedAvg."""
    min_devices = config.privacy.secure_sum
    is_noisy = config.privacy.level == "device"
    if not (min_devices or (is_noisy and pace.buffer)):
        return None
    # A sum has under four regular messages from each device, and four extra ones for each slot.
    largest = 8 * pace.slots(config.fleet.concurrency, devices)
    return SumRule(min_devices, 1 if is_noisy else 4, largest, weighs_early=bool(min_devices))


def fixed_point(config: Config, pace: Pace, model: PyTree, rules: Rules) -> FixedPoint | None:
    """Return how updates are rounded to integers, or None for a run without secure aggregation."""
    privacy = config.privacy
    rule = sum_rule(config, pace, config.data.devices or 1)
    if not (rule and privacy.secure_sum):
        return None
    value_range = privacy.secure_range
    if privacy.level == "device" and rules.narrows_integer_range:
        # No value of a clipped update is above the clip, and a narrower range leaves less to round.
        value_range = min(value_range, privacy.clip)
    return FixedPoint(model, value_range, rule.largest)


def masked_upload_bytes(shapes: Shapes) -> int:
    """Return the size of an update as it is uploaded, in integers."""
    return nbytes(integer_sum_in(shapes.stores.inbox.total).integers)


def require_enough_devices(config: Config, devices: int) -> None:
    """Refuse an exact fit that has fewer devices than a secure sum needs."""
    if config.privacy.secure_sum > devices:
        raise InputError(f"privacy.secure_sum: is {config.privacy.secure_sum}, but there are {devices} devices")


def refuse_sums_that_cannot_close(config: Config, pace: Pace) -> None:
    """Refuse a run in which too few devices work at once to complete a sum."""
    devices = config.data.devices or 1
    rule = sum_rule(config, pace, devices)
    if not rule:
        return
    slots = min(pace.slots(config.fleet.concurrency, devices), config.fleet.concurrency or devices)
    for key, size in (("privacy.secure_sum", rule.devices), ("method.buffer", pace.buffer or 0)):
        if size > slots:
            raise InputError(
                f"{key}: is {size}, but only {slots} devices are at work at once, so no sum could be closed"
            )


def refuse_coarse_rounding(config: Config, pace: Pace, model: PyTree, rules: Rules) -> None:
    """Refuse DP-FedAvg with secure sums if the room that clipping leaves for rounding would be most of the clip."""
    privacy = config.privacy
    fixed = fixed_point(config, pace, model, rules)
    weight = 1 / (pace.buffer or config.fleet.concurrency or 1)
    if fixed and privacy.level == "device" and fixed.rounding_error() > privacy.clip * weight / 2:
        raise InputError(
            "privacy.secure_sum: with so many devices and weights, 32-bit rounding would take most of privacy.clip. "
            "Lower fleet.concurrency or method.buffer, or train fewer weights."
        )


def values_cut(executor: Executor) -> int:
    """Return how many values have been clipped to `privacy.secure_range` so far."""
    return int(integer_sum_in(executor.aggregator_state()).values_cut.max())


def has_overflowed(keys: PrivacyConfig, executor: Executor) -> bool:
    """Return whether values were clipped by accident. A range below the default asks for them to be clipped."""
    return bool(keys.secure_sum and keys.secure_range >= PrivacyConfig().secure_range and values_cut(executor))
