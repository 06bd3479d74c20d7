"""Converts between a trainer's named arrays and the engine's `Variables`.

The engine keeps each array in the trainer's own layout, and in float32, so that small steps add up in a narrower model.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core.variables import Variables
from fedjax_ssp.errors import InputError

Arrays = dict[str, np.ndarray]
FLOATS = ("float64", "float32", "bfloat16", "float16")
DTYPES = (*FLOATS, "bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
STATISTICS = "statistics"  # the one collection of `Variables.stats`
_USUAL_STATISTIC = re.compile(r"(running_mean|running_var|num_batches_tracked|moving_mean|moving_variance)$")
_MAX_DIFFERENCES = 5


class Weight(NamedTuple):
    """What the engine knows of one array. The fields are sent and stored in this order."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Literal["trained", "statistic", "frozen", "tied"]
    output_axis: int = 0  # of a trained matrix
    tied_to: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def weights_of(trainer: Any, arrays: Arrays) -> list[Weight]:
    """Return the role of each array, by the trainer's attributes and otherwise by the usual names."""
    frozen, statistics = getattr(trainer, "frozen", None) or (), getattr(trainer, "statistics", None)
    axes, tied = getattr(trainer, "output_axes", None) or {}, getattr(trainer, "tied", None) or {}
    if statistics is None:
        statistics = [*filter(_USUAL_STATISTIC.search, arrays)]
    named = {"frozen": frozen, "statistics": statistics, "output_axes": axes, "tied": [*tied, *tied.values()]}
    for attribute, names in named.items():
        if unknown := [name for name in names if name not in arrays]:
            raise InputError(f"trainer: its {attribute} names {unknown[0]!r}, which get_weights does not return")

    def weight(name: str, array: np.ndarray) -> Weight:
        found = Weight(name, array.shape, array.dtype.name, "trained")
        if name in tied:
            return found._replace(role="tied", tied_to=tied[name])
        if name in statistics and name not in frozen:
            return found._replace(role="statistic")
        if name in frozen or found.dtype not in FLOATS:
            return found._replace(role="frozen")
        axis = int(axes.get(name, 0 if name.endswith("weight") else -1)) if array.ndim > 1 else 0
        return found._replace(output_axis=axis + array.ndim if axis < 0 else axis)

    weights = [weight(name, array) for name, array in arrays.items()]
    if problem := problem_with(weights):
        raise InputError(f"trainer: {problem}")
    return weights


def problem_with(weights: Sequence[Weight]) -> str | None:
    """Return why no model can have these arrays, or None."""
    by_name = {weight.name: weight for weight in weights}
    for name, shape, dtype, role, axis, tied_to in weights:
        original = by_name.get(tied_to or "")
        if not (0 < len(name) < 1000 and name.isprintable()) or name == "__metadata__":
            return f"{name[:100]!r} cannot be the name of a weight"
        if dtype not in (FLOATS if role == "trained" else DTYPES):
            return f"its {name} has the dtype {dtype[:20]}, which cannot be federated"
        if len(shape) > 32 or min(shape, default=0) < 0 or not 0 <= axis < max(len(shape), 1):
            return f"its {name} has no axis {axis}"
        if role == "tied" and not (original and original.role != "tied" and original[1:3] == (shape, dtype)):
            return f"its {name} must be tied to an array of the same shape and dtype that is not tied itself"
    if len(by_name) < len(weights):
        return "two of its weights have one name"
    return None if any(w.role == "trained" and math.prod(w.shape) for w in weights) else "it has no weights to train"


def difference(weights: Sequence[Weight], expected: Sequence[Weight]) -> str | None:
    """Return in words how `weights` differ from the `expected` ones, or None. Their order does not matter."""
    own, wanted = ({weight.name: weight for weight in each} for each in (weights, expected))
    found = [f"it lacks {name}" for name in wanted if name not in own]
    found += [f"it also has {name}" for name in own if name not in wanted]
    for name in filter(own.get, wanted):
        fields = [row for row in zip(Weight._fields, own[name], wanted[name], strict=True) if row[1] != row[2]]
        found += [f"the {field} of {name} is {has}, and not {needs}" for field, has, needs in fields[:1]]
    more = f"; and {len(found) - _MAX_DIFFERENCES:,} more" if len(found) > _MAX_DIFFERENCES else ""
    return "; ".join(found[:_MAX_DIFFERENCES]) + more if found else None


def shapes_of(weights: Sequence[Weight]) -> dict[str, Any]:
    """Return the shapes and dtypes of the arrays that are not tied."""
    return {w.name: np.broadcast_to(np.zeros((), jnp.dtype(w.dtype)), w.shape) for w in weights if w.role != "tied"}


class TrainerModel:
    """A model that is known only by its arrays. `first` has those from which the run starts, apart from tied ones."""

    def __init__(self, weights: Sequence[Weight], first: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.first = {weight.name: first[weight.name] for weight in weights if weight.role != "tied"}
        self.output_axes = {weight.name: weight.output_axis for weight in weights if weight.role == "trained"}
        self.start = self.variables(first)

    def first_not_finite(self) -> str | None:
        """Return the name of an array that training changes, and that starts with NaN or infinity."""
        changing = self.start.params | self.start.stats.get(STATISTICS, {})
        return next((name for name, array in changing.items() if not np.isfinite(array).all()), None)

    def variables(self, arrays: Mapping[str, np.ndarray]) -> Variables:
        """Return the arrays that training changes. Those in float32 are not copied."""

        def of(role: str) -> Arrays:
            return {w.name: np.asarray(arrays[w.name], np.float32) for w in self.weights if w.role == role}

        statistics = of("statistic")
        return Variables(of("trained"), {STATISTICS: statistics} if statistics else {}, {})

    def arrays(self, variables: Variables, copy: bool = False) -> Arrays:
        """Return the whole model as the trainer has it. Without `copy`, the arrays must not be changed."""
        values = self.first | variables.params | variables.stats.get(STATISTICS, {})

        def converted(weight: Weight) -> np.ndarray:
            array = np.asarray(values[weight.tied_to or weight.name])
            if weight.dtype not in FLOATS and array.dtype == np.float32:  # a counter, whose mean is no whole number
                array = np.rint(array)
            return np.array(array, jnp.dtype(weight.dtype), copy=copy or None)

        own = {weight.name: converted(weight) for weight in self.weights if weight.role != "tied"}
        return {weight.name: own[weight.tied_to or weight.name] for weight in self.weights}

    def without_rounding(self, end: Variables, start: Variables) -> Variables:
        """Return `end` plus what `start` lost on its way into a narrow dtype, which must not count as a step."""
        params = dict(end.params)
        for name, _, dtype, role, *_ in self.weights:
            if role == "trained" and jnp.dtype(dtype).itemsize < 4:
                exact = np.asarray(start.params[name])
                params[name] = params[name] + (exact - exact.astype(jnp.dtype(dtype)).astype(np.float32))
        return end._replace(params=params)
