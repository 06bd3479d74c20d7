"""The model with its loss and metrics, on batches of stored examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.kernels.trees import PyTree, widen
from fedjax_ssp.models.network import Variables

# (outputs, labels) -> one value an example, or their mean
Measure = Callable[[jax.Array, jax.Array], jax.Array]
# (key, one example) -> one example
Augmentation = Callable[[jax.Array, jax.Array], jax.Array]


class Batch(NamedTuple):
    x: Any
    y: Any
    counts: Any  # false for padding


def cross_entropy(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(widen(outputs), labels)


def squared_error(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    return (widen(outputs).reshape(labels.shape) - labels) ** 2


def each_example(measure: Measure, outputs: PyTree, labels: jax.Array) -> jax.Array:
    """A measure sees batches of one, so that padding can be left out even if it takes a mean."""
    single = jax.tree.map(lambda leaf: leaf[:, None], (outputs, labels))
    return jax.vmap(lambda *example: jnp.mean(widen(measure(*example))))(*single)


@dataclass(frozen=True)
class Objective:
    apply: Callable[[Variables, jax.Array, jax.Array | None], tuple[Any, PyTree]]
    encoding: Encoding
    loss: Measure
    metrics: Mapping[str, Measure]
    augmentations: Sequence[Augmentation] = ()
    whole_set: Sequence[str] = ()  # the metrics that are no mean over examples, as AUC is not

    def outputs(self, variables: Variables, x: jax.Array) -> Any:
        return self.encoding.in_label_units(self.apply(variables, self.encoding.finish(x), None)[0])

    def measure(self, variables: Variables, x: jax.Array, y: jax.Array) -> tuple[dict[str, jax.Array], Any]:
        """Return each example's loss and metrics, and the outputs if something else needs them."""
        outputs, measures = self.outputs(variables, x), {"loss": self.loss, **self.metrics}
        values = {name: each_example(measures[name], outputs, y) for name in measures if name not in self.whole_set}
        return values, outputs if self.whole_set else None

    def evaluation_loss(self, variables: Variables, batch: Batch) -> jax.Array:
        return self._mean_loss(self.outputs(variables, batch.x), batch)

    def training_loss(self, variables: Variables, batch: Batch, key: jax.Array) -> tuple[jax.Array, PyTree]:
        """Return the loss and the model's new running statistics."""
        x = self.encoding.finish(batch.x)
        for number, augment in enumerate(self.augmentations):
            x = jax.vmap(augment)(jax.random.split(jax.random.fold_in(key, number + 1), len(x)), x)
        outputs, stats = self.apply(variables, x, jax.random.fold_in(key, 0))
        stats = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), stats, variables.stats)
        return self._mean_loss(self.encoding.in_label_units(outputs), batch), stats

    def _mean_loss(self, outputs: Any, batch: Batch) -> jax.Array:
        """In the model's units, so that one learning rate suits targets of any size."""
        mean = jnp.mean(each_example(self.loss, outputs, batch.y), where=batch.counts)
        return mean / self.encoding.target_deviation / self.encoding.target_deviation
