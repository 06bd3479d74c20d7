"""The loss comparison, which decides whether a device's extra update is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_ssp.core import trees
from fedjax_ssp.core.trees import PyTree


class Comparison(NamedTuple):
    """The loss of the latest global model, the loss of the copy with the extra update, and whether the copy won."""

    loss_latest: jax.Array
    loss_copy: jax.Array
    replaced: jax.Array

    @staticmethod
    def skipped(replaced: bool) -> "Comparison":
        """Return the outcome to report when no losses were computed."""
        return Comparison(jnp.zeros(()), jnp.zeros(()), jnp.array(replaced))


def is_lower(loss_latest: jax.Array, loss_copy: jax.Array) -> jax.Array:
    """Return whether the copy's loss is strictly lower. This is the default rule of acceptance."""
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
    """Return the model with the lower loss, `latest` or its copy `latest + extra`, and the comparison.

    A tie keeps `latest`. The comparison has the fields `loss_latest`, `loss_copy` and `replaced`.

    Args:
        loss: `loss(params, batch)`, which returns a scalar.
        latest: The global model.
        extra: The extra update, a pytree like `latest`.
        batch: The examples on which both losses are computed.
        penalty: A number that is added to the copy's loss.
        accept: `(loss_latest, loss_copy) -> bool`, to decide by another rule. A copy that contains NaN or infinity, or
            has such a loss, never wins.

    Example:
        >>> best, comparison = fs.replace_if_better(lambda w, goal: (w - goal) ** 2, jnp.zeros(()), jnp.ones(()), 2.0)
        >>> float(best), float(comparison.loss_latest), float(comparison.loss_copy), bool(comparison.replaced)
        (1.0, 4.0, 1.0, True)
    """
    trees.require_shapes("replace_if_better: extra", extra, latest)
    copy = trees.add(latest, extra)
    loss_latest = loss(latest, batch)
    loss_copy = loss(copy, batch) + penalty
    trees.require_shapes("replace_if_better: the loss", loss_latest.squeeze() if jnp.ndim(loss_latest) else 0, 0)
    replaced = jnp.logical_and(accept(loss_latest, loss_copy), trees.all_finite((copy, loss_copy)))
    return trees.where(replaced, copy, latest), Comparison(loss_latest, loss_copy, replaced)
