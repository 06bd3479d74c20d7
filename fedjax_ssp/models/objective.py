"""The model with its loss and metrics, on batches of stored examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_ssp.core.augmentation import PairedAugmentation
from fedjax_ssp.core.convolution import with_matrix_convolutions
from fedjax_ssp.core.precision import full_precision, with_bfloat16_products
from fedjax_ssp.core.trees import PyTree, widen
from fedjax_ssp.core.variables import Batch, Variables
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.labels import IGNORED

# (outputs, labels) -> one value an example, or their mean
Measure = Callable[[jax.Array, jax.Array], jax.Array]
# (key, one example) -> the example, or (key, one example, its label) -> both
Augmentation = Callable[[jax.Array, jax.Array], jax.Array] | PairedAugmentation
# The scores that need each example's outputs.
RANKED = frozenset(("auc", "pr_auc", "brier"))


class Measured(NamedTuple):
    """What an evaluation keeps of each example. All but `values` may be None."""

    values: dict[str, Any]  # the loss and the metrics
    guesses: Any  # the predicted classes or targets
    outputs: Any


def cross_entropy(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(widen(outputs), jnp.maximum(labels, 0))


def squared_error(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    return (widen(outputs).reshape(labels.shape) - labels) ** 2


def each_example(measure: Measure, outputs: PyTree, labels: PyTree, skips_ignored: bool = False) -> jax.Array:
    """Return a loss or metric for each example. It sees batches of one, so it may also take a mean."""

    def mean(outputs: PyTree, labels: PyTree) -> jax.Array:
        values = widen(measure(outputs, labels))
        if not skips_ignored:
            return jnp.mean(values)
        counted = labels != IGNORED
        if values.shape == labels.shape:
            return jnp.sum(values, where=counted) / jnp.maximum(counted.sum(), 1)
        return jnp.where(counted.any(), jnp.mean(values), 0)

    return jax.vmap(mean)(*jax.tree.map(lambda leaf: leaf[:, None], (outputs, labels)))


def counted_labels(encoding: Encoding, y: Any) -> Any:
    """Return how much each example counts in a mean: its tokens that are not ignored, or 1. Works on JAX arrays."""
    return (y != IGNORED).reshape(len(y), -1).sum(axis=1) if encoding.labels.some_are_ignored else np.ones(len(y), int)


@dataclass(frozen=True)
class Objective:
    """A model with its loss, metrics and augmentations. Its methods take stored inputs and labels."""

    apply: Callable[[Variables, jax.Array, jax.Array | None], tuple[Any, PyTree]]
    encoding: Encoding
    loss: Measure
    metrics: Mapping[str, Measure]
    augmentations: Sequence[PairedAugmentation] = ()
    whole_set: Sequence[str] = ()  # the metrics that are no mean over examples, as AUC is not
    scores: Sequence[str] = ()  # built-in figures of the whole test set
    can_score: Sequence[str] = ()  # those that suit the labels and the outputs
    evaluation_batch: int = 256
    trains_in_bfloat16: bool = False
    predicts_tokens: bool = False  # then no tally may hold a guess or a label, since those spell out the text

    @property
    def columns(self) -> list[str]:
        return ["loss", *self.metrics, *self.scores]

    @property
    def training_loss_unit(self) -> float:
        """The factor that brings a single target's training loss to the label's own units."""
        deviation = self.encoding.labels.deviation
        return 1.0 if isinstance(deviation, list) else float(deviation) ** 2

    def tuned_for(self, platform: str, is_sharded: bool = False) -> "Objective":
        """Return the objective with convolutions as matrix products on a CPU, where those are faster."""
        return replace(self, apply=with_matrix_convolutions(self.apply)) if platform == "cpu" else self

    def features(self, x: Any) -> Any:
        return self.encoding.finish(x) if self.encoding.tabular.columns else x

    def outputs(self, variables: Variables, x: jax.Array) -> Any:
        return self.encoding.in_label_units(self.apply(variables, self.encoding.finish(x), None)[0])

    def measure(self, variables: Variables, x: jax.Array, y: jax.Array) -> Measured:
        """Return what an evaluation keeps of each example."""
        outputs, encoding = self.outputs(variables, x), self.encoding
        labels = encoding.finish_labels(y)
        with full_precision():
            values = {"loss": self._each(self.loss, self._as_reported(outputs), labels)}
            for name, metric in self.metrics.items():
                if name not in self.whole_set:
                    values[name] = self._each(metric, outputs, labels)
        if self.predicts_tokens:
            return Measured(values, None, outputs if self.whole_set else None)
        guesses = outputs if "r2" in self.scores else encoding.class_indices(outputs)
        has_curve = guesses is not None and len(encoding.classes or ()) == 2 and not encoding.label_shape
        return Measured(values, guesses, outputs if self.whole_set or has_curve or RANKED & {*self.scores} else None)

    def _as_reported(self, outputs: Any) -> Any:
        """Return the outputs that stand for the probabilities which users get, as `Encoding.probabilities` has them."""
        encoding = self.encoding
        if not encoding.classes or encoding.label_shape or encoding.class_indices(outputs) is None:
            return outputs
        classes = len(encoding.classes)
        if self.loss is cross_entropy:
            outputs = outputs[:, :classes]  # a model may have more outputs than the data has classes
        if not (weights := encoding.class_weight_correction):
            return outputs
        outputs = widen(outputs)
        if outputs.size > len(outputs):
            return outputs.at[:, :classes].add(-np.log(weights).astype(outputs.dtype))
        if encoding.labels.cutoff:  # the single output is a probability
            return outputs / (outputs + (1 - outputs) * weights[1] / weights[0])
        return outputs - encoding.weighted_log_odds

    def completed(self, measured: Measured, y: np.ndarray) -> Measured:
        """Finish the measurements on the host, for a loss that needs all the examples together."""
        return measured

    def weight(self, batch: Batch) -> jax.Array:
        """Return how much these examples count in a mean loss."""
        return jnp.sum(counted_labels(self.encoding, batch.y) * batch.counts)

    def evaluation_loss(self, variables: Variables, batch: Batch) -> jax.Array:
        # Two losses are compared by margins that TF32 and bf16, the accelerators' defaults, would round away.
        with full_precision():
            labels = self.encoding.finish_labels(batch.y)
            return self._mean_loss(self.outputs(variables, batch.x), batch._replace(y=labels))

    def training_loss(self, variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, PyTree]:
        """Return the loss and the model's new running statistics."""
        x, labels = self.encoding.finish(batch.x), self.encoding.finish_labels(batch.y)
        for number, augment in enumerate(self.augmentations):
            keys = jax.random.split(jax.random.fold_in(key, number + 1), len(batch.x))
            x, labels = jax.vmap(augment)(keys, x, labels)
        return self._loss_of_augmented(variables, batch._replace(x=x, y=labels), key)

    def _loss_of_augmented(self, variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, PyTree]:
        apply = with_bfloat16_products(self.apply) if self.trains_in_bfloat16 else self.apply
        outputs, stats = apply(variables, batch.x, jax.random.fold_in(key, 0))
        stats = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), stats, variables.stats)
        return self._mean_loss(self.encoding.in_label_units(outputs), batch), stats

    def _each(self, measure: Measure, outputs: Any, labels: PyTree) -> jax.Array:
        return each_example(measure, outputs, labels, self.encoding.labels.some_are_ignored)

    def _mean_loss(self, outputs: Any, batch: Batch) -> jax.Array:
        """Return the mean loss in standardised units, so that one learning rate suits targets of any size."""
        encoding = self.encoding
        deviation = np.asarray(encoding.labels.deviation, np.float32)
        if deviation.ndim:  # several targets, under the squared error
            errors = (outputs.reshape(len(outputs), -1) - batch.y.reshape(len(outputs), -1)) / deviation
            return jnp.mean(jnp.mean(errors**2, axis=1), where=batch.counts)
        losses = self._each(self.loss, outputs, batch.y)
        if encoding.labels.class_weights:
            losses *= jnp.asarray(encoding.labels.class_weights)[batch.y]
        if encoding.labels.some_are_ignored:
            tokens = counted_labels(encoding, batch.y) * batch.counts
            return (losses * tokens).sum() / jnp.maximum(tokens.sum(), 1)
        return jnp.mean(losses, where=batch.counts) / deviation / deviation
