"""Byzantine-robust aggregation (`method.aggregator`): the coordinate-wise median or trimmed mean."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.interfaces import Aggregator
from fedjax_ssp.core.method import Method, Transform
from fedjax_ssp.core.trees import PyTree


class Votes(NamedTuple):
    """The updates of the open round or buffer."""

    updates: PyTree  # one row for each, unweighted
    cast: jax.Array  # their number
    weight: jax.Array  # the sum of their weights
    total: PyTree  # the plain sum of the summands


def middle_mean(rows: jax.Array, count: jax.Array, trim: float | None) -> jax.Array:
    """Return the trimmed mean of the first `count` rows, or their median if `trim` is None.

    The share `trim` of the values is cut from each end, and at least one value.
    """
    rank = jnp.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    median_cut = (count - 1) // 2
    cut = median_cut if trim is None else jnp.minimum(jnp.maximum(jnp.floor(trim * count + 1e-4), 1), median_cut)
    ordered = jnp.sort(jnp.where(rank < count, rows, jnp.inf), axis=0, stable=False)
    return jnp.sum(ordered, axis=0, where=(rank >= cut) & (rank < count - cut)) / jnp.maximum(count - 2 * cut, 1)


def robust_mean(model: PyTree, trim: float | None, capacity: int) -> Transform:
    """Return a transform that aggregates a round or a buffer by its trimmed mean, or its median if `trim` is None.

    Each update has one vote, whatever its share. The result is multiplied by the sum of the updates' weights, so that
    it can replace their weighted sum. The other parts of the messages are summed.
    """

    def wrap(method: Method) -> Method:
        return method._replace(aggregator=_aggregator(model, trim, capacity, by_share=method.pace.rounds))

    needs = ("aggregator", "groups", "single updates", "influence")
    return Transform("median" if trim is None else "trimmed_mean", wrap, needs=needs, key="method.aggregator")


def _aggregator(model: PyTree, trim: float | None, capacity: int, by_share: bool) -> Aggregator:
    """Return the aggregator. Beyond `capacity` updates, it overwrites the oldest.

    `by_share` says that the method has weighted each update by its share, which is undone for the vote.
    """

    def init(zeros: PyTree, devices: int) -> Votes:
        rows = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), trees.zeros(model))
        return Votes(rows, jnp.zeros((), jnp.int32), jnp.zeros(()), zeros)

    def add(votes: Votes, summand: PyTree, sender: Any, share: jax.Array) -> Votes:
        counts = share > 0
        weight = share if by_share else 1.0
        row = votes.cast % capacity
        update = trees.parts_like(summand, model)[0]
        rows = jax.tree.map(
            lambda rows, leaf: rows.at[row].set(jnp.where(counts, leaf / weight, rows[row])), votes.updates, update
        )
        return Votes(rows, votes.cast + counts, votes.weight + counts * weight, trees.add(votes.total, summand))

    def finish(votes: Votes) -> tuple[PyTree, Votes]:
        count = jnp.minimum(votes.cast, capacity)
        middle = jax.tree.map(lambda rows: votes.weight * middle_mean(rows, count, trim), votes.updates)
        emptied = Votes(votes.updates, *jax.tree.map(jnp.zeros_like, votes[1:]))
        return trees.replace_parts(votes.total, model, [middle]), emptied

    return Aggregator(init, add, finish)
