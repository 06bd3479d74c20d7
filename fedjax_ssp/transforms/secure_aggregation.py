"""Secure aggregation: sums in 32-bit integers, to which masks can be added and taken off again exactly."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.randomness import seeded_bits, uniform
from fedjax_ssp.core.seams import Aggregator
from fedjax_ssp.core.trees import PyTree

_ROUNDING = 2**31 - 1  # a stream of the seed that no device uses


class IntegerSum(NamedTuple):
    integers: PyTree  # as `FixedPoint.encode` returns them
    messages: jax.Array  # this and the next are of the whole run
    values_cut: jax.Array


class FixedPoint(NamedTuple):
    model: PyTree
    limit: float
    largest_group: int

    @property
    def room(self) -> int:
        """For one message's integers."""
        return (2**31 - 1) // self.largest_group

    def scale(self, limit: float) -> float:
        return 2.0 ** math.floor(math.log2((self.room - 1) / limit))

    def rounding_error(self) -> float:
        """The greatest length that rounding can add to an update."""
        return math.sqrt(sum(leaf.size for leaf in jax.tree.leaves(self.model))) / self.scale(self.limit)

    def encode(self, summand: PyTree, key: jax.Array) -> PyTree:
        """Return the integers, and how many values were cut.

        A number beside the model's, such as a share or a count of steps, is not cut: it takes two integers.
        """
        keys, cut = iter(jax.random.split(key, len(jax.tree.leaves(summand)))), []

        def rounded(values: jax.Array, limit: float) -> jax.Array:
            scaled = values * self.scale(limit)
            is_up = uniform(seeded_bits(next(keys), scaled.shape)) < scaled - jnp.floor(scaled)
            return jnp.floor(scaled).astype(jnp.int32) + is_up

        def of_model(leaf: jax.Array) -> jax.Array:
            cut.append(jnp.sum(jnp.abs(leaf) > self.limit))
            return rounded(trees.widen(leaf).clip(-self.limit, self.limit), self.limit)

        def loose(number: jax.Array) -> jax.Array:
            whole = jnp.floor(number := trees.widen(number))
            return jnp.stack([whole.astype(jnp.int32).clip(-self.room, self.room), rounded(number - whole, 1)])

        return self._map(of_model, loose, summand), sum(cut, jnp.zeros((), jnp.int32))

    def decode(self, integers: PyTree) -> PyTree:
        return self._map(
            lambda leaf: leaf / self.scale(self.limit), lambda two: two[0] + two[1] / self.scale(1), integers[0]
        )

    def _map(self, of_model: Any, loose: Any, tree: PyTree) -> PyTree:
        def is_model(part: PyTree) -> bool:
            return trees.is_like(part, self.model)

        return jax.tree.map(
            lambda part: jax.tree.map(of_model, part) if is_model(part) else loose(part), tree, is_leaf=is_model
        )

    def aggregator(self, key: jax.Array) -> Aggregator:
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
    return Transform(
        "secure aggregation",
        lambda method: method._replace(
            aggregator=fixed.aggregator(jax.random.fold_in(jax.random.key(seed), _ROUNDING))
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
    """Another aggregator may wrap it."""
    return next(part for part in jax.tree.leaves(state, is_leaf=_is_sum) if _is_sum(part))


def with_integers(state: PyTree, integers: PyTree) -> PyTree:
    return jax.tree.map(
        lambda part: part._replace(integers=integers) if _is_sum(part) else part, state, is_leaf=_is_sum
    )


def _is_sum(part: Any) -> bool:
    return isinstance(part, IntegerSum)
