"""A least-squares trainer in NumPy, laid out as PyTorch's would be. It changes its arrays in place."""

from typing import Any

import numpy as np

FEATURES, OUTPUTS = 5, 3
TRUE = np.random.default_rng(0).normal(size=(OUTPUTS, FEATURES))
FIRST = np.random.default_rng(1).normal(scale=0.3, size=(OUTPUTS, FEATURES))


def rows(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng([seed, 7])
    x = random.normal(size=(count, FEATURES))
    return x.astype(np.float32), (x @ TRUE.T + 1 + 0.3 * random.normal(size=(count, OUTPUTS))).astype(np.float32)


class Bare:
    """Only what a trainer must have. With no `batch`, each step takes all its rows."""

    def __init__(self, device: int = 0, rate: float = 0.1, momentum: float = 0.0, batch: int | None = None) -> None:
        self.examples = 20 + 10 * device
        self.x, self.y = rows(device, self.examples)
        self.test = rows(100 + device, 10 * (device + 1))
        self.weights = {"fc.weight": FIRST.astype(np.float32), "fc.bias": np.zeros(OUTPUTS, np.float32)}
        self.velocity = {name: np.zeros_like(array) for name, array in self.weights.items()}
        self.rate, self.factor, self.momentum, self.batch, self.steps = rate, 1.0, momentum, batch, 0

    def get_weights(self) -> dict[str, np.ndarray]:
        return self.weights

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        assert weights.keys() == self.weights.keys()
        for name, array in weights.items():
            assert array.dtype == self.weights[name].dtype
            self.weights[name][...] = array

    def errors(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x @ self.weights["fc.weight"].T + self.weights["fc.bias"] - y

    def train(self, steps: int) -> float:
        losses = []
        for _ in range(steps):
            picked = np.random.default_rng(self.steps).permutation(self.examples)[: self.batch]
            self.steps += 1
            errors = self.errors(self.x[picked], self.y[picked])
            losses.append(np.mean(errors**2))
            slope = 2 * errors / errors.size
            for name, gradient in (("fc.weight", slope.T @ self.x[picked]), ("fc.bias", slope.sum(axis=0))):
                self.velocity[name] = self.momentum * self.velocity[name] + gradient
                self.weights[name] -= self.factor * self.rate * self.velocity[name]
        return float(np.mean(losses))


class Linear(Bare):
    """With every optional part."""

    def loss(self, seed: int) -> float:
        return float(np.mean(self.errors(self.x, self.y) ** 2))

    def evaluate(self) -> dict[str, float]:
        errors = self.errors(*self.test)
        return {"examples": len(errors), "loss": np.mean(errors**2), "near": np.mean(abs(errors) < 0.5)}

    def scale_learning_rate(self, factor: float) -> None:
        self.factor = factor

    def get_state(self) -> dict[str, np.ndarray]:
        return self.velocity | {"steps": np.array(self.steps), "nothing": np.zeros(0)}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.steps = int(state["steps"])
        self.velocity = {name: state[name] for name in self.velocity}


def make(device: Any) -> Linear:
    return Linear(device if isinstance(device, int) else len(device) % 3)
