"""`Trainer`: what the user's own training code must offer."""

from typing import Protocol

import numpy as np


class Trainer(Protocol):
    """Your own training code for one device, in any framework. Any object with these members will do.

    It may also have `loss(seed)` for the loss comparison, `evaluate()` for the metrics, `scale_learning_rate(factor)`
    for steering, and `get_state()` with `set_state(state)` for an exact resume. `docs/reference/trainers.md` has those,
    and the attributes that mark running statistics, and frozen or tied weights.

    Example:
        >>> class Mean:
        ...     def __init__(self, values):
        ...         self.values, self.examples, self.weights = values, len(values), {"mean": np.zeros(())}
        ...
        ...     def get_weights(self):
        ...         return self.weights
        ...
        ...     def set_weights(self, weights):
        ...         self.weights = weights
        ...
        ...     def train(self, steps):
        ...         for _ in range(steps):
        ...             self.weights["mean"] += 0.5 * np.mean(self.values - self.weights["mean"])
        ...         return np.mean((self.values - self.weights["mean"]) ** 2)
        >>> rounds = fs.Config(method={"name": "fedavg"}, stop={"updates": 20})
        >>> result = fs.train(trainers=[Mean(np.array([1.0, 2.0])), Mean(np.array([6.0]))], config=rounds)
        >>> round(float(result.weights["mean"]), 3)
        3.0
    """

    @property
    def examples(self) -> int:
        """The number of training examples, by which the device's updates are weighted."""

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return all the model's arrays by name. They may be views of its own memory."""

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        """Take arrays with the names, shapes and dtypes that `get_weights` gives."""

    def train(self, steps: int) -> float | None:
        """Take so many optimiser steps, and return their mean loss, or None if that is unknown."""
