"""Byzantine-robust aggregation: the median and the trimmed mean of a round or a buffer, coordinate by coordinate.

Each device has one vote, whatever its share. The result is given the weight of all the updates together, so it takes
the place of their weighted sum. The other parts of the messages are summed.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Transform
from fedjax_ssp.core.seams import Aggregator
from fedjax_ssp.core.trees import PyTree


class Votes(NamedTuple):
    updates: PyTree  # a row each, without their weights
    cast: jax.Array
    weight: jax.Array
    total: PyTree


def middle_mean(rows: jax.Array, count: jax.Array, trim: float | None) -> jax.Array:
    """Of the first `count` rows, without the share `trim`, or one, at each end. None leaves the middle one or two."""
    rank = jnp.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    most = (count - 1) // 2
    cut = most if trim is None else jnp.minimum(jnp.maximum(jnp.floor(trim * count + 1e-4), 1), most)
    ordered = jnp.sort(jnp.where(rank < count, rows, jnp.inf), axis=0, stable=False)
    return jnp.sum(ordered, axis=0, where=(rank >= cut) & (rank < count - cut)) / jnp.maximum(count - 2 * cut, 1)


def robust_mean(model: PyTree, trim: float | None, capacity: int) -> Transform:
    """With no `trim`, the median."""

    def wrap(method: Method) -> Method:
        return method._replace(aggregator=_aggregator(model, trim, capacity, by_share=method.pace.rounds))

    needs = ("aggregator", "groups", "single updates", "influence")
    return Transform("median" if trim is None else "trimmed_mean", wrap, needs=needs, key="method.aggregator")


def _aggregator(model: PyTree, trim: float | None, capacity: int, by_share: bool) -> Aggregator:
    """`by_share` says that the method has weighted each update by its share. Past `capacity`, the oldest votes go."""

    def init(zeros: PyTree, devices: int) -> Votes:
        rows = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), trees.zeros(model))
        return Votes(rows, jnp.zeros((), jnp.int32), jnp.zeros(()), zeros)

    def add(votes: Votes, summand: PyTree, sender: Any, share: jax.Array) -> Votes:
        counts, weight, row = share > 0, share if by_share else 1.0, votes.cast % capacity
        update = trees.parts_like(summand, model)[0][0]
        rows = jax.tree.map(
            lambda rows, leaf: rows.at[row].set(jnp.where(counts, leaf / weight, rows[row])), votes.updates, update
        )
        return Votes(rows, votes.cast + counts, votes.weight + counts * weight, trees.add(votes.total, summand))

    def finish(votes: Votes) -> tuple[PyTree, Votes]:
        count = jnp.minimum(votes.cast, capacity)
        middle = jax.tree.map(lambda rows: votes.weight * middle_mean(rows, count, trim), votes.updates)
        emptied = Votes(votes.updates, *jax.tree.map(jnp.zeros_like, votes[1:]))
        return trees.parts_like(votes.total, model)[1]([middle]), emptied

    return Aggregator(init, add, finish)
