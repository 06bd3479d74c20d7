"""A trainer made of a Flower `NumPyClient`. It imports nothing of Flower."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from fedjax_ssp.errors import InputError


class FlowerTrainer:
    """A trainer for an unchanged Flower `NumPyClient`, for `fs.train(trainers=...)` and `fs.join`.

    One step is one call of the client's `fit`. There is no loss comparison, because the client's `evaluate` uses
    held-out data. Kernel layouts and BatchNorm's statistics are recognised by the order and shapes of the arrays.

    Args:
        client: An object with Flower's `get_parameters` and `fit`, and perhaps `evaluate`.
        fit_config, evaluate_config: The `config` that `fit` and `evaluate` are given.
        rate_key: The key of `fit_config` that holds the learning rate. With it, the rate can be steered.
        parameters: The first weights, for a client that has no `get_parameters`.
        names: The arrays' names, such as a module's `state_dict()`. Default: `"0"`, `"1"` and so on.
        statistics: The names of the arrays that are running statistics, in place of those that are recognised.
        examples: The number of training examples. Default: what a first, discarded `fit` reports.

    Example:
        >>> class Client:
        ...     def get_parameters(self, config):
        ...         return [np.zeros(2)]
        ...
        ...     def fit(self, parameters, config):
        ...         return [parameters[0] + 1], 30, {"loss": 0.5}
        >>> trainer = fs.FlowerTrainer(Client())
        >>> trainer.examples, trainer.train(2), trainer.get_weights()["0"].tolist()
        (30, 0.5, [2.0, 2.0])
    """

    copies_weights = True
    steps_per_job = 1

    def __init__(
        self,
        client: Any,
        fit_config: Mapping[str, Any] | None = None,
        evaluate_config: Mapping[str, Any] | None = None,
        *,
        rate_key: str | None = None,
        parameters: Sequence[np.ndarray] | None = None,
        names: Iterable[str] | None = None,
        statistics: Iterable[str] | None = None,
        examples: int | None = None,
    ) -> None:
        self._client = client = getattr(client, "numpy_client", client)  # undoes `to_client()`
        self._fit_config, self._evaluate_config = dict(fit_config or {}), dict(evaluate_config or {})
        if not _implements(client, "fit"):
            raise InputError(f"client: a {type(client).__name__} has no fit. Give a Flower NumPyClient.")
        if parameters is None:
            if not _implements(client, "get_parameters"):
                raise InputError("parameters: give the first weights, since the client has no get_parameters")
            parameters = client.get_parameters({})
        self._weights = dict(zip(_checked_names(names, len(parameters)), map(np.array, parameters), strict=True))
        self.statistics = _running_statistics(self._weights) if statistics is None else set(statistics)
        if unknown := self.statistics - self._weights.keys():
            raise InputError(f"statistics: no array is named {min(unknown, key=str)!r}")
        self.output_axes = _output_axes(self._weights)
        if rate_key is not None and not isinstance(self._fit_config.get(rate_key), Real):
            raise InputError(f"rate_key: fit_config has no number under {rate_key!r}")
        self._rate_key = rate_key
        self._scaled: dict[str, float] = {}
        self.scale_learning_rate = None if rate_key is None else self._scale_learning_rate
        self.evaluate = self._evaluate if _implements(client, "evaluate") else None
        self.examples = int(self._fit()[1]) if examples is None else examples

    def get_weights(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._weights.items()}

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._weights = {name: np.array(array, self._weights[name].dtype) for name, array in weights.items()}

    def train(self, steps: int) -> float | None:
        """Return the mean of the losses that `fit` reports, or None if it reports none."""
        losses = []
        for _ in range(steps):
            parameters, _, metrics = self._fit()
            if len(parameters) != len(self._weights):
                raise ValueError(f"fit was given {len(self._weights)} arrays, but returned {len(parameters)}")
            self.set_weights(dict(zip(self._weights, parameters, strict=True)))
            if (loss := metrics.get("train_loss", metrics.get("loss"))) is not None:
                losses.append(float(loss))
        return float(np.mean(losses)) if losses else None

    def _fit(self) -> tuple[Sequence[np.ndarray], int, Mapping[str, Any]]:
        return self._client.fit([*self.get_weights().values()], self._fit_config | self._scaled)

    def _scale_learning_rate(self, factor: float) -> None:
        assert self._rate_key is not None
        self._scaled = {self._rate_key: float(factor * self._fit_config[self._rate_key])}

    def _evaluate(self) -> dict[str, float]:
        loss, examples, metrics = self._client.evaluate([*self.get_weights().values()], dict(self._evaluate_config))
        numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
        return numbers | {"loss": float(loss), "examples": int(examples)}


def _implements(client: Any, name: str) -> bool:
    """Return whether the client has this method of its own. Those of Flower's base class return nothing useful."""
    method = getattr(client, name, None)
    return callable(method) and not str(getattr(method, "__module__", "")).startswith("flwr.")


def _checked_names(names: Iterable[str] | None, count: int) -> list[str]:
    names = list(map(str, range(count)) if names is None else names)
    if len(names) != count or len(set(names)) != count:
        raise InputError(f"names: should be {count} different names, one for each of the client's arrays")
    return names


def _running_statistics(weights: Mapping[str, np.ndarray]) -> set[str]:
    """Return the names of the vectors that may be BatchNorm's mean and variance, and of its counters.

    PyTorch lists the two before the counter, and Keras as the last two of four vectors of one length. A parameter
    that is mistaken for one is averaged, as it is in Flower. The opposite mistake could make a variance negative.
    """
    found: set[str] = set()
    names, arrays = list(weights), list(weights.values())
    for index, counter in enumerate(arrays):
        if counter.ndim == 0 and counter.dtype.kind == "i":
            found.update(name for name in names[max(index - 2, 0) : index] if weights[name].ndim == 1)
            found.add(names[index])
    if not found:
        for shape, group in itertools.groupby(names, lambda name: weights[name].shape):
            if len(shape) == 1 and len(run := list(group)) >= 4:
                found.update(run[-2:] if len(run) <= 5 else run[2:])
    return found


def _output_axes(weights: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Return each kernel's axis of outputs. A bias follows its kernel, and most say whether that is first or last."""
    pairs = [(kernel, bias) for kernel, bias in itertools.pairwise(weights.values()) if kernel.ndim > 1 == bias.ndim]
    first, last = (sum(kernel.shape[axis] == len(bias) for kernel, bias in pairs) for axis in (0, -1))
    return {name: 0 if first >= last else -1 for name, array in weights.items() if array.ndim > 1}
