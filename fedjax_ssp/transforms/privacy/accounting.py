"""Privacy accounting: what steps cost in epsilon, by the Rényi accountant of `dp-accounting`."""

import bisect
import functools
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedjax_ssp.errors import InputError, missing_extra

_DEFAULT_STEPS = {"example": 1000, "device": 100}
_MAX_STEPS = 10**9
_LEAST_NOISE = 1e-3
_MOST_NOISE = 1e6
# A subset of the library's Rényi orders. A search over these is ten times faster, and errs towards more noise.
_SEARCH_ORDERS = (1.1, 1.5, 2.5, 3.5, 4.5, 5.5, *range(2, 64), 128, 256, 512, 1024)
_MAX_SIZE_CLASSES = 64
# A device's noised count of people would by itself cost this share of epsilon. Costs add up roughly as squares do,
# so the training steps lose little.
_COUNTS_SHARE = 1 / 6


class PrivacySettings(Protocol):
    """The keys of `[privacy]`: a budget, and either a noise multiplier or the steps for which it must last."""

    @property
    def level(self) -> str | None: ...
    @property
    def epsilon(self) -> float | None: ...
    @property
    def delta(self) -> float: ...
    @property
    def noise(self) -> float | None: ...
    @property
    def steps(self) -> int | None: ...


class Mechanism(NamedTuple):
    """Gaussian noise on a clipped sum over a Poisson sample."""

    rate: float
    noise: float  # the noise multiplier


# How often each mechanism has been used.
Spending = Mapping[Mechanism, int]


def require_library() -> Any:
    """Return the module `dp_accounting`, or raise `InputError` if it is not installed."""
    try:
        import dp_accounting
    except ImportError as error:
        raise missing_extra("privacy.level", "privacy") from error
    return dp_accounting


@functools.lru_cache(4096)
def _divergences(mechanism: Mechanism, orders: tuple[float, ...] | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the Rényi orders, and one step's divergence at each order."""
    library = require_library()
    absl = logging.getLogger("absl")
    accountant = library.rdp.RdpAccountant(orders)
    was_disabled = absl.disabled
    absl.disabled = True  # it announces each order that it leaves out
    try:
        accountant.compose(library.PoissonSampledDpEvent(mechanism.rate, library.GaussianDpEvent(mechanism.noise)))
    finally:
        absl.disabled = was_disabled
    return accountant.orders, accountant.rdp


def epsilon_of(spending: Spending, delta: float, orders: tuple[float, ...] | None = None) -> float:
    """Return the epsilon, at this delta, of all the steps together."""
    used = [(*_divergences(mechanism, orders), steps) for mechanism, steps in spending.items() if steps]
    if not used:
        return 0.0
    # Rounding can leave a tiny divergence below zero, which the library would take for no cost at all.
    total = sum(steps * np.where(divergences > 0, divergences, np.inf) for _, divergences, steps in used)
    return float(require_library().rdp.compute_epsilon(used[0][0], total, delta)[0])


def affordable_steps(mechanism: Mechanism, privacy: PrivacySettings, spent: Spending) -> int:
    """Return how many more steps of the mechanism keep the total epsilon within the budget."""
    before = spent.get(mechanism, 0)

    def epsilon_after(steps: int) -> float:
        return epsilon_of({**spent, mechanism: before + steps}, privacy.delta)

    most = _MAX_STEPS if privacy.noise else _wanted_steps(privacy) - before
    return bisect.bisect_right(range(1, most + 1), privacy.epsilon or 0, key=epsilon_after)


def counting(privacy: PrivacySettings) -> Mechanism:
    """Return the mechanism that noises a device's number of people. One person changes that number by 1."""
    return Mechanism(1.0, _calibrate_noise(1.0, 1, (privacy.epsilon or 0) * _COUNTS_SHARE, privacy.delta, ()))


def mechanism_for(privacy: PrivacySettings, batch_size: int, examples: int, spent: Spending) -> Mechanism:
    """Return the mechanism of a device's steps, with the given noise or the least that makes the budget last.

    Device-level privacy claims no amplification by sampling, since devices do not arrive at random.
    """
    rate = min(1.0, batch_size / examples) if privacy.level == "example" else 1.0
    budget = privacy.epsilon, privacy.delta, tuple(spent.items())
    return Mechanism(rate, privacy.noise or _calibrate_noise(rate, _wanted_steps(privacy), *budget))


def mechanisms_for(privacy: PrivacySettings, batch_size: int, sizes: Sequence[int], spent: Spending) -> list[Mechanism]:
    """Return `mechanism_for` each device.

    Computing epsilon is slow, so large fleets are grouped into 64 size classes. Each device is accounted as the
    smallest in its class, which can only overstate epsilon.
    """
    classes = sorted({max(1, size) for size in sizes})
    if len(classes) > _MAX_SIZE_CLASSES:
        classes = sorted(
            {classes[0], *np.geomspace(classes[0], classes[-1], _MAX_SIZE_CLASSES).astype(int).tolist()[1:]}
        )
    mechanisms = [mechanism_for(privacy, batch_size, size, spent) for size in classes]
    return [mechanisms[bisect.bisect_right(classes, max(1, size)) - 1] for size in sizes]


def _wanted_steps(privacy: PrivacySettings) -> int:
    return privacy.steps or _DEFAULT_STEPS[privacy.level or "example"]


@functools.lru_cache(1024)
def _calibrate_noise(rate: float, steps: int, epsilon: float, delta: float, before: tuple) -> float:
    """Return the least noise multiplier with which `steps` more steps stay within epsilon, after those `before`."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        spent = epsilon_of(
            Counter(dict(before)) + Counter({Mechanism(rate, math.exp(log_noise)): steps}), delta, _SEARCH_ORDERS
        )
        return math.log(min(max(spent, 1e-30), 1e30) / epsilon)

    low = high = 0.0
    tolerance = 1e-4
    while excess(high) > 0:
        high += 2
        if high > math.log(_MOST_NOISE):
            raise InputError(f"privacy.epsilon: no noise makes {epsilon:g} last for {steps:,} steps")
    while excess(low) <= 0:
        low -= 1
        if low < math.log(_LEAST_NOISE):
            return math.exp(low + 1)
    return math.exp(brentq(excess, low, high, xtol=tolerance) + 2 * tolerance)
