"""The loss comparison that decides whether extra work is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree


class Comparison(NamedTuple):
    """Both losses, and which model won."""

    loss_latest: jax.Array
    loss_copy: jax.Array
    replaced: jax.Array

    @staticmethod
    def skipped(replaced: bool) -> "Comparison":
        return Comparison(jnp.zeros(()), jnp.zeros(()), jnp.array(replaced))


def is_lower(loss_latest: jax.Array, loss_copy: jax.Array) -> jax.Array:
    return loss_copy < loss_latest


def replace_if_better(
    loss: Callable[[PyTree, Any], jax.Array],
    latest: PyTree,
    extra: PyTree,
    batch: Any,
    *,
    penalty: ArrayLike = 0.0,
    accept: Callable[[jax.Array, jax.Array], Any] = is_lower,
) -> tuple[PyTree, Comparison]:
    """Return the copy `latest + extra` if its loss is strictly lower, else `latest`, and the comparison.

    Args:
        loss: `loss(params, batch)`.
        latest: The global model.
        extra: The extra update.
        batch: On which both losses are taken.
        penalty: Added to the copy's loss.
        accept: Another rule, of `(loss_latest, loss_copy)`. A non-finite copy never wins.

    Example:
        >>> best, comparison = fs.replace_if_better(lambda w, goal: (w - goal) ** 2, jnp.zeros(()), jnp.ones(()), 2.0)
        >>> float(best), float(comparison.loss_latest), float(comparison.loss_copy), bool(comparison.replaced)
        (1.0, 4.0, 1.0, True)
    """
    trees.require_shapes("replace_if_better: extra", extra, latest)
    copy = trees.add(latest, extra)
    loss_latest, loss_copy = loss(latest, batch), loss(copy, batch) + penalty
    trees.require_shapes("replace_if_better: the loss", loss_latest.squeeze() if jnp.ndim(loss_latest) else 0, 0)
    replaced = jnp.logical_and(accept(loss_latest, loss_copy), trees.all_finite((copy, loss_copy)))
    return trees.where(replaced, copy, latest), Comparison(loss_latest, loss_copy, replaced)
