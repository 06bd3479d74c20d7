"""The arithmetic of secure aggregation (`privacy.secure_sum`): updates are summed as 32-bit integers.

Masks can be added to integers and removed again exactly. Only real sites add masks; a simulation has the same rounding
without them.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.interfaces import Aggregator
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.randomness import seeded_bits, uniform
from fedjax_ssp.core.trees import PyTree

_ROUNDING_STREAM = 2**31 - 1  # folded into the seed; no device has this number


class IntegerSum(NamedTuple):
    """The state of the aggregator."""

    integers: PyTree  # as `FixedPoint.encode` returns them
    messages: jax.Array  # this and `values_cut` are counts over the whole run
    values_cut: jax.Array


class FixedPoint(NamedTuple):
    """A fixed-point code for values up to `limit`, in which a sum of `largest_group` messages cannot overflow."""

    model: PyTree
    limit: float
    largest_group: int

    @property
    def room(self) -> int:
        """The largest integer that one message may hold."""
        return (2**31 - 1) // self.largest_group

    def scale(self, limit: float) -> float:
        """Return the largest power of two by which values up to `limit` can be multiplied."""
        return 2.0 ** math.floor(math.log2((self.room - 1) / limit))

    def rounding_error(self) -> float:
        """Return the largest norm that rounding can add to an update."""
        return math.sqrt(sum(leaf.size for leaf in jax.tree.leaves(self.model))) / self.scale(self.limit)

    def encode(self, summand: PyTree, key: jax.Array) -> PyTree:
        """Return the summand as stochastically rounded integers, and the number of values that were cut to `limit`.

        A scalar beside the model's arrays, such as a share or a count of steps, is not cut. It takes two integers, for
        its whole part and its fraction.
        """
        keys = iter(jax.random.split(key, len(jax.tree.leaves(summand))))
        cut = []

        def rounded(values: jax.Array, limit: float) -> jax.Array:
            scaled = values * self.scale(limit)
            rounds_up = uniform(seeded_bits(next(keys), scaled.shape)) < scaled - jnp.floor(scaled)
            return jnp.floor(scaled).astype(jnp.int32) + rounds_up

        def encode_weights(leaf: jax.Array) -> jax.Array:
            cut.append(jnp.sum(jnp.abs(leaf) > self.limit))
            return rounded(trees.widen(leaf).clip(-self.limit, self.limit), self.limit)

        def encode_scalar(number: jax.Array) -> jax.Array:
            number = trees.widen(number)
            whole = jnp.floor(number)
            return jnp.stack([whole.astype(jnp.int32).clip(-self.room, self.room), rounded(number - whole, 1)])

        return self._map(encode_weights, encode_scalar, summand), sum(cut, jnp.zeros((), jnp.int32))

    def decode(self, integers: PyTree) -> PyTree:
        """Return the floats that a result of `encode`, or a sum of such results, stands for."""
        return self._map(
            lambda leaf: leaf / self.scale(self.limit), lambda pair: pair[0] + pair[1] / self.scale(1), integers[0]
        )

    def _map(self, on_weights: Any, on_scalar: Any, tree: PyTree) -> PyTree:
        def is_model(part: PyTree) -> bool:
            return trees.is_like(part, self.model)

        return jax.tree.map(
            lambda part: jax.tree.map(on_weights, part) if is_model(part) else on_scalar(part), tree, is_leaf=is_model
        )

    def aggregator(self, key: jax.Array) -> Aggregator:
        """Return an aggregator that encodes each summand and sums the integers."""

        def init(zeros: PyTree, devices: int) -> IntegerSum:
            return IntegerSum(self.encode(zeros, key), jnp.zeros((), jnp.int32), jnp.zeros(()))

        def add(state: IntegerSum, summand: PyTree, sender: Any, weight: Any) -> IntegerSum:
            integers = self.encode(summand, jax.random.fold_in(key, state.messages))
            return IntegerSum(jax.tree.map(jnp.add, state.integers, integers), state.messages + 1, state.values_cut)

        def finish(state: IntegerSum) -> tuple[PyTree, IntegerSum]:
            emptied = jax.tree.map(jnp.zeros_like, state.integers)
            return self.decode(state.integers), IntegerSum(
                emptied, state.messages, state.values_cut + state.integers[1]
            )

        return Aggregator(init, add, finish)


def secure_aggregation(fixed: FixedPoint, seed: Any) -> Transform:
    """Return a transform under which the server sees only the fixed-point sum of a group's updates."""
    return Transform(
        "secure aggregation",
        lambda method: method._replace(
            aggregator=fixed.aggregator(jax.random.fold_in(jax.random.key(seed), _ROUNDING_STREAM))
        ),
        needs=("aggregator", "upload", "accounts"),
        rules_out={
            "single updates": "privacy.secure_sum hides it",
            "any groups": "privacy.secure_sum sets the smallest",
            "statistics": "privacy.secure_sum would not hide them. Use GroupNorm or LayerNorm",
        },
        key="privacy.secure_sum",
    )


def integer_sum_in(state: PyTree) -> IntegerSum:
    """Return the `IntegerSum` in an aggregator's state, which device-level privacy may have wrapped."""
    return next(part for part in jax.tree.leaves(state, is_leaf=_is_sum) if _is_sum(part))


def with_integers(state: PyTree, integers: PyTree) -> PyTree:
    """Return an aggregator's state with its integers replaced, for example by their unmasked sum."""
    return jax.tree.map(
        lambda part: part._replace(integers=integers) if _is_sum(part) else part, state, is_leaf=_is_sum
    )


def _is_sum(part: Any) -> bool:
    return isinstance(part, IntegerSum)
