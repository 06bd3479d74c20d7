"""Computes the loss of a batch of images a few at a time on a CPU, so that the activations stay in its caches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fedjax_ssp.core.accumulation import MicroBatches
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.models.objective import Objective
from fedjax_ssp.models.zoo import as_images

_PIXELS_AT_ONCE = 2**13
Loss = Callable[[Variables, Batch], jax.Array]


@dataclass(frozen=True)
class PiecewiseObjective(Objective):
    """The objective of an image model that draws no random numbers, and in which no example affects another."""

    splits: bool = False

    def tuned_for(self, platform: str, is_sharded: bool = False) -> "PiecewiseObjective":
        return replace(self, apply=super().tuned_for(platform).apply, splits=platform == "cpu" and not is_sharded)

    def evaluation_loss(self, variables: Variables, batch: Batch) -> jax.Array:
        whole = jax.jit(super().evaluation_loss)
        return self._pieces(batch).mean(lambda part, _: whole(variables, part), jax.tree.map(jnp.asarray, batch))

    def _loss_of_augmented(self, variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, PyTree]:
        whole, pieces = super()._loss_of_augmented, self._pieces(batch)
        if pieces.size == len(batch.counts):
            return whole(variables, batch, key)
        loss = jax.jit(lambda variables, batch: whole(variables, batch, jax.random.key(0))[0])
        return _mean(loss, pieces, variables, jax.tree.map(jnp.asarray, batch)), {}

    def _pieces(self, batch: Batch) -> MicroBatches:
        """Return even pieces, which need the least padding."""
        examples, pixels = len(batch.counts), math.prod(jax.eval_shape(as_images, self.encoding.sample()).shape[1:3])
        most = max(1, _PIXELS_AT_ONCE // pixels) if self.splits else examples
        return MicroBatches(math.ceil(examples / math.ceil(examples / most)), self.weight)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _mean(loss: Loss, pieces: MicroBatches, variables: Variables, batch: Batch) -> jax.Array:
    return pieces.mean(lambda part, _: loss(variables, part), batch)


@partial(_mean.defjvp, symbolic_zeros=True)
def _along_gradient(loss: Loss, pieces: MicroBatches, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Take a piece's gradient straight after its loss. The gradient of a plain loop would wait for all the losses."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {at: along for at, along in enumerate(jax.tree.leaves(tangents)) if not isinstance(along, SymbolicZero)}
    start = {at: leaves[at] for at in moving}

    def with_moved(moved: dict[int, jax.Array]) -> tuple[Variables, Batch]:
        return jax.tree.unflatten(structure, [moved.get(at, leaf) for at, leaf in enumerate(leaves)])

    if max(moving) >= len(jax.tree.leaves(primals[0])):  # a gradient by the examples is no mean over pieces
        return jax.jvp(lambda moved: loss(*with_moved(moved)), (start,), (moving,))
    of_piece = jax.jit(jax.value_and_grad(lambda moved, part: loss(with_moved(moved)[0], part)))  # traced only once
    value, gradient = pieces.mean(lambda part, _: of_piece(start, part), primals[1])
    return value, sum((jnp.sum(gradient[at] * along) for at, along in moving.items()), jnp.zeros(()))
