"""What steps cost in epsilon, by the Rényi accountant of `dp-accounting`."""

import bisect
import functools
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedjax_ssp.errors import InputError, missing_extra

_DEFAULT_STEPS, _MAX_STEPS = {"example": 1000, "device": 100}, 10**9
_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e6
# Some of the library's own orders. A search over these is ten times as quick, and errs towards more noise.
_SEARCH_ORDERS = (1.1, 1.5, 2.5, 3.5, 4.5, 5.5, *range(2, 64), 128, 256, 512, 1024)
# With more sizes of device than this, each counts as a somewhat smaller one.
_MAX_SIZES = 64
# The count alone would cost this share of epsilon. Costs add up about as squares do, so the steps lose little.
_COUNTS_SHARE = 1 / 6


class Limits(Protocol):
    """A budget, and either a noise multiplier or the steps for which it must last."""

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
    try:
        import dp_accounting
    except ImportError as error:
        raise missing_extra("privacy.level", "privacy") from error
    return dp_accounting


@functools.lru_cache(4096)
def _divergences(mechanism: Mechanism, orders: tuple[float, ...] | None) -> tuple[np.ndarray, np.ndarray]:
    """The orders, and one step's divergence at each."""
    library, absl = require_library(), logging.getLogger("absl")
    accountant, was_disabled = library.rdp.RdpAccountant(orders), absl.disabled
    absl.disabled = True  # it announces each order that it leaves out
    try:
        accountant.compose(library.PoissonSampledDpEvent(mechanism.rate, library.GaussianDpEvent(mechanism.noise)))
    finally:
        absl.disabled = was_disabled
    return accountant.orders, accountant.rdp


def epsilon_of(spending: Spending, delta: float, orders: tuple[float, ...] | None = None) -> float:
    if not (used := [(*_divergences(one, orders), steps) for one, steps in spending.items() if steps]):
        return 0.0
    # Rounding can leave a tiny divergence below zero, which the library would take for no cost at all.
    total = sum(steps * np.where(divergences > 0, divergences, np.inf) for _, divergences, steps in used)
    return float(require_library().rdp.compute_epsilon(used[0][0], total, delta)[0])


def affordable_steps(mechanism: Mechanism, privacy: Limits, spent: Spending) -> int:
    """How many more keep the whole account within the budget."""
    before = spent.get(mechanism, 0)

    def epsilon_after(steps: int) -> float:
        return epsilon_of({**spent, mechanism: before + steps}, privacy.delta)

    most = _MAX_STEPS if privacy.noise else _wanted_steps(privacy) - before
    return bisect.bisect_right(range(1, most + 1), privacy.epsilon or 0, key=epsilon_after)


def counting(privacy: Limits) -> Mechanism:
    """The noise on a device's number of people, which adding or removing one changes by 1."""
    return Mechanism(1.0, _calibrated(1.0, 1, (privacy.epsilon or 0) * _COUNTS_SHARE, privacy.delta, ()))


def mechanism_for(privacy: Limits, batch_size: int, examples: int, spent: Spending) -> Mechanism:
    """Devices do not arrive at random, so at their level no sampling is claimed."""
    rate = min(1.0, batch_size / examples) if privacy.level == "example" else 1.0
    budget = privacy.epsilon, privacy.delta, tuple(spent.items())
    return Mechanism(rate, privacy.noise or _calibrated(rate, _wanted_steps(privacy), *budget))


def mechanisms_for(privacy: Limits, batch_size: int, sizes: Sequence[int], spent: Spending) -> list[Mechanism]:
    known = sorted({max(1, size) for size in sizes})
    if len(known) > _MAX_SIZES:
        known = sorted({known[0], *np.geomspace(known[0], known[-1], _MAX_SIZES).astype(int).tolist()[1:]})
    mechanisms = [mechanism_for(privacy, batch_size, size, spent) for size in known]
    return [mechanisms[bisect.bisect_right(known, max(1, size)) - 1] for size in sizes]


def _wanted_steps(privacy: Limits) -> int:
    return privacy.steps or _DEFAULT_STEPS[privacy.level or "example"]


@functools.lru_cache(1024)
def _calibrated(rate: float, steps: int, epsilon: float, delta: float, before: tuple) -> float:
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        spent = epsilon_of(
            Counter(dict(before)) + Counter({Mechanism(rate, math.exp(log_noise)): steps}), delta, _SEARCH_ORDERS
        )
        return math.log(min(max(spent, 1e-30), 1e30) / epsilon)

    low, high, tolerance = 0.0, 0.0, 1e-4
    while excess(high) > 0:
        if (high := high + 2) > math.log(_MOST_NOISE):
            raise InputError(f"privacy.epsilon: no noise makes {epsilon:g} last for {steps:,} steps")
    while excess(low) <= 0:
        if (low := low - 1) < math.log(_LEAST_NOISE):
            return math.exp(low + 1)
    return math.exp(brentq(excess, low, high, xtol=tolerance) + 2 * tolerance)
