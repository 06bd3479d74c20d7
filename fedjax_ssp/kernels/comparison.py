"""The loss comparison that decides whether extra work is kept."""

from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from fedjax_ssp.kernels import trees
from fedjax_ssp.kernels.local import Loss
from fedjax_ssp.kernels.trees import PyTree


class Comparison(NamedTuple):
    """Both losses, and which model won."""

    loss_latest: jax.Array
    loss_copy: jax.Array
    replaced: jax.Array


def replace_if_better(
    loss: Loss, latest: PyTree, extra: PyTree, batch: Any, *, penalty: ArrayLike = 0.0
) -> tuple[PyTree, Comparison]:
    """Return the copy `latest + extra` if its `loss(params, batch)` is strictly lower, else `latest`.

    A tie or a non-finite copy keeps `latest`. `penalty` is added to the copy's loss.
    """
    copy = trees.add(latest, extra)
    loss_latest, loss_copy = loss(latest, batch), loss(copy, batch) + penalty
    replaced = (loss_copy < loss_latest) & trees.all_finite((copy, loss_copy))
    return trees.where(replaced, copy, latest), Comparison(loss_latest, loss_copy, replaced)
