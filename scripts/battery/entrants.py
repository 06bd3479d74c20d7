"""The battery's entrants: three whose learning rate is the best of a grid, and those that are compared with them."""

from typing import Any

from runs import TUNING_SEED, Runs
from verdicts import badness

RATE = "local.learning_rate"
TUNED = ("fixed", "fedavg", "diloco")
STEERED = {"auto": True, "high": True, "no_comparison": "sizes", "high_no_comparison": "sizes"}
ENTRANTS = (*TUNED, "high_unsteered", *STEERED)

_TOO_HIGH = 30
_RATES = [float(f"{digit}e{power}") for power in range(-8, 3) for digit in (1, 3)]
_UNSTEERED = {"method.name": "nowait_plus", "method.steer": False}
_DILOCO = {"method.name": "diloco", "local.optimizer": None, "local.optimizer_options": None}
_FIRST_RATE_OF_DILOCO = 0.01  # it brings its own optimiser, so the task's rate says nothing


def keys_of(entrant: str, runs: Runs, settings: dict[str, Any]) -> dict[str, Any]:
    """Return an entrant's keys, after any tuning that they need. `settings` are for the steered entrants alone."""
    match entrant:
        case "fixed":
            return _with_best_rate(runs, _UNSTEERED, runs.task.first_rate)
        case "fedavg":
            return _with_best_rate(runs, {"method.name": "fedavg"}, runs.task.first_rate)
        case "diloco":  # with its own long jobs, or with everybody's short ones
            tuned = [_with_best_rate(runs, _DILOCO | {"local.steps": n}, _FIRST_RATE_OF_DILOCO) for n in (50, 5)]
            return min(tuned, key=lambda keys: _badness(runs, keys))
        case "high_unsteered":
            return _UNSTEERED | _too_high(runs)
    rate = _too_high(runs) if entrant.startswith("high") else {}
    return {"method.name": "nowait_plus", "method.steer": STEERED[entrant]} | rate | settings


def _too_high(runs: Runs) -> dict[str, float]:
    return {RATE: float(f"{_TOO_HIGH * keys_of('fixed', runs, {})[RATE]:g}")}


def _badness(runs: Runs, keys: dict[str, Any]) -> float:
    return badness(runs.task.score, runs.outcome(keys, TUNING_SEED).saved)


def _with_best_rate(runs: Runs, keys: dict[str, Any], first: float) -> dict[str, Any]:
    """Extend a grid of rates until its best one, by the saved model's score on validation data, is inside it."""
    low, high = _RATES.index(first) - 1, _RATES.index(first) + 1
    while True:
        best = min(range(low, high + 1), key=lambda place: _badness(runs, keys | {RATE: _RATES[place]}))
        if low < best < high:
            return keys | {RATE: _RATES[best]}
        low, high = min(low, best - 1), max(high, best + 1)
        if low < 0 or high == len(_RATES):
            raise SystemExit(f"{runs.task.name}: no rate from {_RATES[0]} to {_RATES[-1]} is the best for {keys}")
