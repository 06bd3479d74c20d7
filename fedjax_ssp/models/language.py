"""Computes a language model's loss in chunks of tokens, since a whole batch's logits would outweigh the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.accumulation import MicroBatches
from fedjax_ssp.core.precision import full_precision, training_precision, with_bfloat16_products
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.models.attention import LONGEST_PLAIN
from fedjax_ssp.models.network import Backbone
from fedjax_ssp.models.objective import Measured, Objective, cross_entropy

_LOGITS_AT_ONCE = 2**23
_MIN_CHUNK = 64  # tokens
_COMPARED_AT_ONCE = 2**15  # tokens


@dataclass(frozen=True, kw_only=True)
class TokenObjective(Objective):
    """The cross-entropy of a model whose last layer is known."""

    backbone: Backbone

    def measure(self, variables: Variables, x: jax.Array, y: jax.Array) -> Measured:
        with full_precision():
            losses, guesses = _each_token(*self._states_and_head(variables, x), y)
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
                losses, _guesses = _each_token(*self._states_and_head(variables, batch.x), labels)
            return losses.sum() / jnp.maximum((labels != IGNORED).sum(), 1)

        # A comparison has a fixed number of examples, so long ones would need more memory than a training step.
        context = batch.x.shape[1]
        examples = max(1, _COMPARED_AT_ONCE // context) if context > LONGEST_PLAIN else None
        pieces = MicroBatches(examples, lambda part: (_counted(part) != IGNORED).sum())
        return pieces.mean(mean, jax.tree.map(jnp.asarray, batch))

    def training_loss(self, variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, PyTree]:
        narrowed = with_bfloat16_products if self.trains_in_bfloat16 else lambda function: function
        with training_precision():
            states, head = narrowed(self._states_and_head)(variables, batch.x)
            return _mean_loss(narrowed(_losses), states, head, _counted(batch)), {}

    def _states_and_head(self, variables: Variables, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        model, weights, head = self.backbone
        assert head
        return model.hidden_states(weights(variables), x.astype(jnp.int32)), head(variables)


def _counted(batch: Batch) -> jax.Array:
    return jnp.where(batch.counts[:, None], batch.y, IGNORED)


def _losses(states: jax.Array, head: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = states @ head.T
    return jnp.where(labels != IGNORED, cross_entropy(logits, labels), 0), logits.argmax(axis=1)


def _by_chunks(
    function: Callable[[jax.Array, jax.Array], tuple[PyTree, PyTree]], states: jax.Array, labels: jax.Array, tokens: int
) -> tuple[PyTree, PyTree]:
    """Apply `function(states, labels)` in chunks. Sum its first result, and join its second, with a row a token.

    `tokens` is the vocabulary's size. Tokens that count are put first, so that chunks of prompts and padding are
    skipped.
    """
    shape = labels.shape
    size = max(_MIN_CHUNK, 1 << (_LOGITS_AT_ONCE // tokens).bit_length() - 1)
    states, labels = states.reshape(labels.size, -1), labels.ravel()
    if len(labels) <= size:
        total, rows = function(states, labels)
        return total, jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), rows)

    order = jnp.argsort(labels == IGNORED, stable=True)
    chunks = jnp.pad(order, (0, -len(order) % size), constant_values=len(order)).reshape(-1, size)
    nothing = jax.tree.map(
        lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(function, states[:size], labels[:size])
    )

    def add(total: PyTree, places: jax.Array) -> tuple[PyTree, PyTree]:
        chunk_labels = labels.at[places].get(mode="fill", fill_value=IGNORED)

        def compute() -> tuple[PyTree, PyTree]:
            more, rows = function(jnp.take(states, places, 0, mode="clip"), chunk_labels)
            return trees.add(total, more), rows

        return jax.lax.cond(chunk_labels[0] != IGNORED, compute, lambda: (total, nothing[1]))

    total, rows = jax.lax.scan(add, nothing[0], chunks)
    back = jnp.argsort(order).reshape(shape)
    return total, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[back], rows)


def _each_token(states: jax.Array, head: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return each token's loss, and the most likely token in its place."""
    return _by_chunks(lambda states, labels: (None, _losses(states, head, labels)), states, labels, len(head))[1]


def _mean_loss(losses: Callable[..., Any], states: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    """Return the mean loss. A chunk's gradient is taken with its logits, which are neither kept nor recomputed."""
    count, fixed = jnp.maximum((labels != IGNORED).sum(), 1), jax.lax.stop_gradient((states, head))

    def chunk(states: jax.Array, labels: jax.Array) -> tuple[PyTree, jax.Array]:
        value_and_grad = jax.value_and_grad(lambda *inputs: losses(*inputs, labels)[0].sum() / count, (0, 1))
        value, (by_states, by_head) = value_and_grad(states, fixed[1])
        return (value, by_head), by_states

    (value, by_head), by_states = _by_chunks(chunk, fixed[0], labels, len(head))
    return _with_gradient(value, (by_states, by_head), (states, head))


@jax.custom_jvp
def _with_gradient(value: jax.Array, gradient: PyTree, inputs: PyTree) -> jax.Array:
    """Return `value`, with a precomputed gradient with respect to `inputs`."""
    return value


@_with_gradient.defjvp
def _along_gradient(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    value, gradient, _ = primals
    return value, sum((jnp.sum(part * along) for part, along in zip(gradient, tangents[2], strict=True)), jnp.zeros(()))
