"""Example-level differential privacy: DP-SGD (Abadi et al., CCS 2016)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core import trees
from fedjax_ssp.core.interfaces import DeviceExamples, Sampler
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.randomness import Bits, normal_like, uniform
from fedjax_ssp.core.sampling import step_keys
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.transforms.privacy.clipped_gradients import ClippedGradients

_MAX_CHUNK = 128
_MAX_NUMBERS = 2**24  # in the gradients of one chunk


class Sampling(NamedTuple):
    """The tables from which DP-SGD samples people, and one row of each person."""

    disclosed_sizes: Any  # each device's noised count of people, which sets its sampling rate
    # Only if people have several rows:
    devices: Any = None  # for each device: the index of its first person, and its number of people
    people: Any = None  # for each person: their first row on their device, and their number of rows


def sampling_of(sizes: np.ndarray, disclosed_sizes: np.ndarray, people: np.ndarray | None) -> Sampling:
    """Return the tables. `people` names each row's person, device after device; a person's rows must be adjacent."""
    if people is None:
        return Sampling(disclosed_sizes.astype(np.int32))
    owner = np.repeat(np.arange(len(sizes)), sizes)
    first_rows = np.flatnonzero(np.r_[True, (people[1:] != people[:-1]) | (owner[1:] != owner[:-1])])
    headcounts = np.bincount(owner[first_rows], minlength=len(sizes))
    devices = np.stack([np.cumsum(headcounts) - headcounts, headcounts], axis=1)
    rows = np.stack(
        [first_rows - (np.cumsum(sizes) - sizes)[owner[first_rows]], np.diff(first_rows, append=len(people))], axis=1
    )
    return Sampling(*(array.astype(np.int32) for array in (disclosed_sizes, devices, rows)))


def dp_sgd(clip: float, loss_clip: float, noise: Any, sampling: Sampling | None, bits: Bits) -> Transform:
    """Return a transform under which every local step, and every loss comparison, is differentially private.

    Over a Poisson sample of a device's people, a step's gradient is

        (sum(clip(g)) + N(0, (noise * clip)^2)) / batch_size

    A comparison is the same mechanism on differences of losses, clipped to `loss_clip`. `noise` holds each device's
    noise multiplier. The training loss has no noise, so it is not disclosed.
    """

    def private(source: DeviceExamples) -> PrivateExamples:
        multiplier = jnp.take(noise, source.device, mode="clip")
        examples = PrivateExamples(
            lambda rows: source.take(rows, jnp.ones(len(rows), bool)), source.size, source.batch_size, multiplier, bits
        )
        return examples.sampled(sampling, source.device)

    def gradient(
        source: DeviceExamples, loss: Callable[..., Any], params: PyTree, step: jax.Array
    ) -> tuple[None, PyTree]:
        return None, private(source).gradient(
            lambda *arguments: loss(*arguments)[0], params, clip, step_keys(source, step)[1]
        )

    def comparison(source: DeviceExamples, loss: Callable[..., Any], latest: PyTree) -> tuple[Callable[..., Any], Any]:
        def above_latest(params: PyTree, examples: PrivateExamples) -> jax.Array:
            """Return the loss relative to that of `latest`, since only the noised difference is disclosed."""
            return (
                jnp.zeros(()) if params is latest else examples.difference(loss, params, latest, loss_clip, source.key)
            )

        return above_latest, private(source)

    reason = "under privacy.level = example"
    return Transform(
        "DP-SGD",
        lambda method: method._replace(sampler=Sampler(gradient, comparison)),
        needs=("gradient", "accounts"),
        rules_out={
            "server examples": f"{reason}, none may leave its device",
            "exact counts": f"{reason}, they are secret. Give the weights",
            "exact losses": f"{reason}, that would spend the budget",
            "scores": f"{reason}, the sites send none",
            "statistics": f"{reason}, they would leave a device unprotected. Use GroupNorm or LayerNorm",
        },
        key="privacy.level",
    )


class PrivateExamples(NamedTuple):
    """A device's examples, behind Poisson sampling, clipping and noise."""

    take: Callable[[jax.Array], Any]  # rows -> examples
    size: Any  # in people
    batch_size: int
    noise: Any
    bits: Bits
    disclosed_size: Any = None  # the noised size, which sets the sampling rate when the true size is secret
    rows_of: Callable[[jax.Array], jax.Array] | None = None  # people -> each one's first row and number of rows

    def sampled(self, sampling: Sampling | None, device: Any) -> "PrivateExamples":
        """Return these examples with the device's entries of `sampling`. A real site's tables hold only itself."""
        if sampling is None:
            return self
        examples = self._replace(disclosed_size=jnp.take(sampling.disclosed_sizes, device, mode="clip"))
        if sampling.people is None:
            return examples
        first, people = jnp.take(sampling.devices, device, axis=0, mode="clip")
        return examples._replace(
            size=people, rows_of=lambda drawn: jnp.take(sampling.people, first + drawn, 0, mode="clip")
        )

    def gradient(
        self, loss: Callable[[PyTree, Any, jax.Array], jax.Array], params: PyTree, clip: float, key: jax.Array
    ) -> PyTree:
        """Return one noised gradient. `loss(params, examples, key)` is called on one example at a time."""

        def examples_with_keys(rows: jax.Array, key: jax.Array) -> Any:
            return _as_batches_of_one(self.take(rows)), jax.random.split(key, len(rows))

        first = jax.tree.map(lambda leaf: leaf[0], examples_with_keys(jnp.zeros(1, jnp.int32), key))
        gradients = ClippedGradients(lambda params, example: loss(params, *example), params, first)
        max_chunk = max(1, _MAX_NUMBERS // gradients.numbers_an_example)
        mean = self._noisy_mean(
            lambda rows, counts, key: gradients.sum(examples_with_keys(rows, key), counts, clip),
            params,
            clip,
            key,
            max_chunk,
        )
        return jax.tree.map(lambda leaf, param: leaf.astype(param.dtype), mean, params)

    def difference(
        self, loss: Callable[[PyTree, Any], jax.Array], params: PyTree, other: PyTree, clip: float, key: jax.Array
    ) -> jax.Array:
        """Return the noised mean of `loss(params) - loss(other)`."""

        def total(rows: jax.Array, counts: jax.Array, key: jax.Array) -> jax.Array:
            differences = jax.vmap(lambda example: loss(params, example) - loss(other, example))(
                _as_batches_of_one(self.take(rows))
            )
            return jnp.sum(jnp.nan_to_num(differences, nan=clip).clip(-clip, clip), where=counts)

        return self._noisy_mean(total, jnp.zeros(()), clip, key, _MAX_CHUNK)

    def _noisy_mean(
        self, total: Callable[..., PyTree], like: PyTree, clip: float, key: jax.Array, max_chunk: int
    ) -> PyTree:
        """Return `total` over a Poisson sample, plus noise, divided by the batch size.

        The sample's size is random, so it is summed in chunks, and is never truncated. An empty sample gives noise
        alone.
        """
        chunk = min(max_chunk, _MAX_CHUNK, self.batch_size + round(1.5 * math.sqrt(self.batch_size)))
        noise_key, key = jax.random.split(key)

        def add_chunk(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
            last, so_far = carry
            sample_key, loss_key = jax.random.split(jax.random.fold_in(key, last + 1))
            drawn = last + jnp.cumsum(self._strides(sample_key, chunk))
            rows = self._one_row_each(drawn % self.size, jax.random.fold_in(sample_key, 1))
            return drawn[-1], trees.add(so_far, total(rows, drawn < self.size, loss_key))

        _, clipped_sum = jax.lax.while_loop(
            lambda carry: carry[0] < self.size - 1, add_chunk, (jnp.int32(-1), trees.zeros(like))
        )
        return trees.scale(
            1 / self.batch_size, trees.add(clipped_sum, normal_like(like, self.bits, noise_key), self.noise * clip)
        )

    def _one_row_each(self, people: jax.Array, key: jax.Array) -> jax.Array:
        """Return a random row of each person."""
        if self.rows_of is None:
            return people
        first, rows = self.rows_of(people).T
        return first + (self.bits(key, people.shape) % rows.astype(jnp.uint32)).astype(jnp.int32)

    def _strides(self, key: jax.Array, count: int) -> jax.Array:
        """Return the gaps between sampled people. Under Poisson sampling they have a geometric distribution."""
        rate = jnp.minimum(1, self.batch_size / (self.size if self.disclosed_size is None else self.disclosed_size))
        skipped = jnp.floor(jnp.log1p(-uniform(self.bits(key, (count,)))) / jnp.log1p(-rate))
        return 1 + jnp.minimum(skipped, self.size).astype(jnp.int32)


def _as_batches_of_one(examples: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, None], examples)
