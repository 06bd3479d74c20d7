"""Computes a language model's loss in chunks of tokens, since a whole batch's logits would outweigh the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fedjax_ssp.core import trees
from fedjax_ssp.core.accumulation import MicroBatches
from fedjax_ssp.core.precision import full_precision, training_precision, with_bfloat16_products
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.models.attention import LONGEST_PLAIN, KernelFinder
from fedjax_ssp.models.fused_attention import checked_kernel
from fedjax_ssp.models.network import Backbone
from fedjax_ssp.models.objective import Measured, Objective, cross_entropy

_COMPARED_AT_ONCE = 2**15  # tokens


class _Chunking(NamedTuple):
    """How the tokens are cut into chunks on one kind of hardware."""

    logits: int  # in a chunk, unless that leaves fewer tokens than `min_tokens`
    min_tokens: int
    skips: bool  # whether a chunk in which no token counts is skipped

    def size(self, tokens: int, vocabulary: int) -> int:
        """Return the number of tokens in a chunk."""
        most = max(self.min_tokens, 1 << max(1, self.logits // vocabulary).bit_length() - 1)
        if self.skips or tokens <= most:
            return most
        # Even chunks need the least padding. Matrix units work on tiles of up to 128 rows.
        return min(most, 128 * math.ceil(tokens / math.ceil(tokens / most) / 128))


_ON_CPU = _Chunking(2**23, 64, skips=True)
# A GPU would spend a short chunk's time on reading the head, and at a branch it makes the host wait.
_ON_ACCELERATOR = _Chunking(2**26, 1024, skips=False)


@dataclass(frozen=True, kw_only=True)
class TokenObjective(Objective):
    """The cross-entropy of a model whose last layer is known."""

    backbone: Backbone
    platform: str | None = None  # by default, that of JAX's default back end
    fused: KernelFinder | None = None  # for training steps

    def tuned_for(self, platform: str, is_sharded: bool = False) -> "TokenObjective":
        # The kernels take bfloat16, and the compiler cannot split one over several accelerators.
        fused = partial(checked_kernel, platform) if self.trains_in_bfloat16 and not is_sharded else None
        return replace(self, apply=super().tuned_for(platform).apply, platform=platform, fused=fused)

    @property
    def _chunking(self) -> _Chunking:
        return _ON_CPU if (self.platform or jax.default_backend()) == "cpu" else _ON_ACCELERATOR

    def measure(self, variables: Variables, x: jax.Array, y: jax.Array) -> Measured:
        with full_precision():
            losses, guesses = _each_token(*self._states_and_head(variables, x), y, self._chunking)
        counted = y != IGNORED
        values = {"loss": losses, "accuracy": guesses == y}
        means = {
            name: value.sum(axis=1, where=counted) / jnp.maximum(counted.sum(axis=1), 1)
            for name, value in values.items()
        }
        return Measured(means, None if self.predicts_tokens else guesses, None)

    def evaluation_loss(self, variables: Variables, batch: Batch) -> jax.Array:
        def mean(batch: Batch, _: None) -> jax.Array:
            labels = _counted(batch)
            with full_precision():
                losses = _each_token(*self._states_and_head(variables, batch.x), labels, self._chunking)[0]
            return losses.sum() / jnp.maximum((labels != IGNORED).sum(), 1)

        # A comparison has a fixed number of examples, so long ones would need more memory than a training step.
        context = batch.x.shape[1]
        examples = max(1, _COMPARED_AT_ONCE // context) if context > LONGEST_PLAIN else None
        pieces = MicroBatches(examples, lambda part: (_counted(part) != IGNORED).sum())
        return pieces.mean(mean, jax.tree.map(jnp.asarray, batch))

    def training_loss(self, variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, PyTree]:
        narrowed = with_bfloat16_products if self.trains_in_bfloat16 else lambda function: function
        with training_precision():
            states, head = narrowed(partial(self._states_and_head, fused=self.fused))(variables, batch.x)
            labels = _counted(batch)
            total = _total_loss(narrowed(_losses), self._chunking, states, head, labels)
        return total / jnp.maximum((labels != IGNORED).sum(), 1), {}

    def _states_and_head(
        self, variables: Variables, x: jax.Array, fused: KernelFinder | None = None
    ) -> tuple[jax.Array, jax.Array]:
        model, weights, head = self.backbone
        assert head
        return model.hidden_states(weights(variables), x.astype(jnp.int32), fused), head(variables)


def _counted(batch: Batch) -> jax.Array:
    return jnp.where(batch.counts[:, None], batch.y, IGNORED)


def _losses(states: jax.Array, head: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = states @ head.T
    return jnp.where(labels != IGNORED, cross_entropy(logits, labels), 0), logits.argmax(axis=1)


def _by_chunks(
    function: Callable[[jax.Array, jax.Array], tuple[PyTree, PyTree]],
    states: jax.Array,
    labels: jax.Array,
    vocabulary: int,
    chunking: _Chunking,
) -> tuple[PyTree, PyTree]:
    """Apply `function(states, labels)` in chunks. Sum its first result, and join its second, with a row a token.

    If chunks are skipped, the tokens that count are put first, so that prompts and padding fill whole chunks.
    """
    shape = labels.shape
    size = chunking.size(labels.size, vocabulary)
    states, labels = states.reshape(labels.size, -1), labels.ravel()
    if len(labels) <= size:
        total, rows = function(states, labels)
        return total, jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), rows)

    order = jnp.argsort(labels == IGNORED, stable=True) if chunking.skips else jnp.arange(len(labels))
    chunks = jnp.pad(order, (0, -len(order) % size), constant_values=len(order)).reshape(-1, size)
    nothing = jax.tree.map(
        lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(function, states[:size], labels[:size])
    )

    def add(total: PyTree, places: jax.Array) -> tuple[PyTree, PyTree]:
        chunk_labels = labels.at[places].get(mode="fill", fill_value=IGNORED)
        counted = chunk_labels != IGNORED

        def compute() -> tuple[PyTree, PyTree]:
            # With zeros for the tokens that do not count, computing a chunk of them is the same as skipping it.
            chunk_states = jnp.where(counted[:, None], jnp.take(states, places, 0, mode="clip"), 0)
            more, rows = function(chunk_states, chunk_labels)
            return trees.add(total, more), rows

        if not chunking.skips:
            return compute()
        return jax.lax.cond(_in_any_lane(counted[0]), compute, lambda: (total, nothing[1]))

    total, rows = jax.lax.scan(add, nothing[0], chunks)
    back = (jnp.argsort(order) if chunking.skips else order).reshape(shape)
    return total, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[back], rows)


@jax.custom_batching.custom_vmap
def _in_any_lane(condition: jax.Array) -> jax.Array:
    """Return `condition`, or under `vmap` whether it holds in any lane.

    A `cond` whose condition differs between lanes runs both branches, on a copy of the weights for each lane.
    """
    return condition


@_in_any_lane.def_vmap
def _over_lanes(lanes: int, is_batched: list[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_lane(condition.any()), False


def _each_token(
    states: jax.Array, head: jax.Array, labels: jax.Array, chunking: _Chunking
) -> tuple[jax.Array, jax.Array]:
    """Return each token's loss, and the most likely token in its place."""

    def chunk(states: jax.Array, labels: jax.Array) -> tuple[None, PyTree]:
        return None, _losses(states, head, labels)

    return _by_chunks(chunk, states, labels, len(head), chunking)[1]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _total_loss(
    losses: Callable[..., Any], chunking: _Chunking, states: jax.Array, head: jax.Array, labels: jax.Array
) -> jax.Array:
    """Return the sum of the tokens' losses."""

    def chunk(states: jax.Array, labels: jax.Array) -> tuple[jax.Array, None]:
        return losses(states, head, labels)[0].sum(), None

    return _by_chunks(chunk, states, labels, len(head), chunking)[0]


@partial(_total_loss.defjvp, symbolic_zeros=True)
def _along_gradient(
    losses: Callable[..., Any], chunking: _Chunking, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    """Take a chunk's gradient with its logits, which are then neither kept nor recomputed."""
    states, head, labels = primals

    def chunk(states: jax.Array, labels: jax.Array) -> tuple[PyTree, jax.Array]:
        value_and_grad = jax.value_and_grad(lambda *inputs: losses(*inputs, labels)[0].sum(), (0, 1))
        value, (by_states, by_head) = value_and_grad(states, head)
        # XLA would not drop a frozen head's gradient from the loop, though nothing reads it.
        return (value, None if isinstance(tangents[1], SymbolicZero) else by_head), by_states

    (value, by_head), by_states = _by_chunks(chunk, states, labels, len(head), chunking)
    pairs = (by_states, tangents[0]), (by_head, tangents[1])
    changes = (jnp.sum(gradient * along) for gradient, along in pairs if not isinstance(along, SymbolicZero))
    return value, sum(changes, jnp.zeros(()))
