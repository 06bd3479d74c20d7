"""Each device's count, noise and cap, fixed before any training."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.core.task import Task
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.splits import training_share
from fedjax_ssp.errors import InputError
from fedjax_ssp.transforms.privacy.accounting import (
    Mechanism,
    Spending,
    affordable_steps,
    counting,
    epsilon_of,
    mechanisms_for,
)

_COUNT_STREAM = 3
_log = logging.getLogger(__name__)


def with_noised_counts(config: Config, data: FederatedData) -> FederatedData:
    """As sites tell them under example-level privacy, but with noise from the seed."""
    if data.headcounts is None or not spent_at_start(config, data.encoding.is_format_2):
        return data
    noise = np.random.default_rng([config.seed, _COUNT_STREAM]).normal(size=len(data.headcounts))
    totals = np.maximum(1, np.round(data.headcounts + counting(config.privacy).noise * noise)).astype(int)
    sizes = np.maximum(1, np.round(totals * training_share(config.data, not data.test_is_held_out))).astype(int)
    held_out = int((totals - sizes).sum()) if data.test_is_held_out else data.test_examples
    return replace(data, told_sizes=sizes, examples=int(sizes.sum()) + held_out, test_examples=held_out)


def spent_at_start(config: Config, is_format_2: bool) -> Spending:
    """A simulated run of format 2 goes on with exact counts."""
    return {counting(config.privacy): 1} if config.privacy.level == "example" and not is_format_2 else {}


def budgets(config: Config, sizes: Sequence[int], spent: Spending) -> tuple[list[Mechanism], list[int] | None]:
    privacy = config.privacy
    if privacy.level is None:
        return [], None
    if privacy.level == "example" and privacy.delta * max(sizes) >= 1:
        _log.warning("privacy.delta should be well below one over a device's examples, here 1/%d.", max(sizes))
    if privacy.level == "example" and config.is_served:
        return [], [1] * len(sizes)  # each site keeps its own account, and says what is left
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
    return mechanisms, caps


def refuse_coarse_rounding(task: Task) -> None:
    """A clipped update leaves room for its rounding, and a very small weight would leave nothing else."""
    privacy, fixed = task.config.privacy, task.fixed_point()
    weight = 1 / (task.pace.buffer or task.config.fleet.concurrency or 1)
    if fixed and privacy.level == "device" and fixed.rounding_error() > privacy.clip * weight / 2:
        raise InputError(
            "privacy.secure_sum: with so many devices and weights, 32-bit rounding would take most of privacy.clip. "
            "Lower fleet.concurrency or method.buffer, or train fewer weights."
        )
