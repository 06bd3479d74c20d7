"""DP-SGD: a step is `(sum of clip(g) + N(0, (noise * clip)^2)) / batch_size`, over a Poisson sample.

After Abadi et al. (CCS 2016). The private comparison is the same mechanism, on differences of losses.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Transform
from fedjax_ssp.core.randomness import Bits, normal_like, uniform
from fedjax_ssp.core.sampling import step_keys
from fedjax_ssp.core.seams import OwnExamples, Sampler
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.transforms.privacy.clipped_gradients import ClippedGradients

_MAX_CHUNK, _MAX_NUMBERS = 128, 2**24


class Sampling(NamedTuple):
    """Whom the devices' steps draw, and how often."""

    told_sizes: Any  # of each device: the noised count that sets its rate
    # Where people have several rows: for each device, its first person and how many it has; and for each person,
    # the first of their rows on the device and how many they have.
    devices: Any = None
    people: Any = None


def sampling_of(sizes: np.ndarray, told_sizes: np.ndarray, people: np.ndarray | None) -> Sampling:
    """`people` names the person of each row, one device's after another's. A person's rows lie side by side."""
    if people is None:
        return Sampling(told_sizes.astype(np.int32))
    owner = np.repeat(np.arange(len(sizes)), sizes)
    firsts = np.flatnonzero(np.r_[True, (people[1:] != people[:-1]) | (owner[1:] != owner[:-1])])
    headcounts = np.bincount(owner[firsts], minlength=len(sizes))
    devices = np.stack([np.cumsum(headcounts) - headcounts, headcounts], axis=1)
    rows = np.stack([firsts - (np.cumsum(sizes) - sizes)[owner[firsts]], np.diff(firsts, append=len(people))], axis=1)
    return Sampling(*(array.astype(np.int32) for array in (told_sizes, devices, rows)))


def dp_sgd(clip: float, loss_clip: float, noise: Any, sampling: Sampling | None, bits: Bits) -> Transform:
    """`noise` holds each device's noise multiplier. The training loss has no noise, and so stays unknown."""

    def private(own: OwnExamples) -> PrivateExamples:
        multiplier = jnp.take(noise, own.device, mode="clip")
        examples = PrivateExamples(
            lambda rows: own.take(rows, jnp.ones(len(rows), bool)), own.size, own.batch_size, multiplier, bits
        )
        return examples.sampled(sampling, own.device)

    def gradient(own: OwnExamples, loss: Callable[..., Any], params: PyTree, step: jax.Array) -> tuple[None, PyTree]:
        return None, private(own).gradient(lambda *one: loss(*one)[0], params, clip, step_keys(own, step)[1])

    def comparison(own: OwnExamples, loss: Callable[..., Any], latest: PyTree) -> tuple[Callable[..., Any], Any]:
        def above_latest(params: PyTree, examples: PrivateExamples) -> jax.Array:
            """Only the difference is known, so the latest model's loss is given as zero."""
            return jnp.zeros(()) if params is latest else examples.difference(loss, params, latest, loss_clip, own.key)

        return above_latest, private(own)

    under = "under privacy.level = example"
    return Transform(
        "DP-SGD",
        lambda method: method._replace(sampler=Sampler(gradient, comparison)),
        needs=("gradient", "accounts"),
        rules_out={
            "server examples": f"{under}, none may leave its device",
            "exact counts": f"{under}, they are secret. Give the weights",
            "scores": f"{under}, the sites send none",
            "statistics": f"{under}, they would leave a device unprotected. Use GroupNorm or LayerNorm",
        },
        key="privacy.level",
    )


class PrivateExamples(NamedTuple):
    take: Callable[[jax.Array], Any]  # rows -> examples
    size: Any  # in people
    batch_size: int
    noise: Any
    bits: Bits
    disclosed_size: Any = None  # which sets the rate, if the size itself is secret
    rows_of: Callable[[jax.Array], jax.Array] | None = None  # people -> the first row of each, and how many

    def sampled(self, sampling: Sampling | None, device: Any) -> "PrivateExamples":
        """A site knows only itself, as device 0."""
        if sampling is None:
            return self
        own = self._replace(disclosed_size=jnp.take(sampling.told_sizes, device, mode="clip"))
        if sampling.people is None:
            return own
        first, people = jnp.take(sampling.devices, device, axis=0, mode="clip")
        return own._replace(size=people, rows_of=lambda drawn: jnp.take(sampling.people, first + drawn, 0, mode="clip"))

    def gradient(
        self, loss: Callable[[PyTree, Any, jax.Array], jax.Array], params: PyTree, clip: float, key: jax.Array
    ) -> PyTree:
        """`loss(params, examples, key)` is given one example at a time."""

        def each(rows: jax.Array, key: jax.Array) -> Any:
            return _singly(self.take(rows)), jax.random.split(key, len(rows))

        first = jax.tree.map(lambda leaf: leaf[0], each(jnp.zeros(1, jnp.int32), key))
        gradients = ClippedGradients(lambda params, one: loss(params, *one), params, first)
        most = max(1, _MAX_NUMBERS // gradients.numbers_an_example)
        mean = self._noisy_mean(
            lambda rows, counts, key: gradients.sum(each(rows, key), counts, clip), params, clip, key, most
        )
        return jax.tree.map(lambda leaf, param: leaf.astype(param.dtype), mean, params)

    def difference(
        self, loss: Callable[[PyTree, Any], jax.Array], params: PyTree, other: PyTree, clip: float, key: jax.Array
    ) -> jax.Array:
        """By how much the loss of `params` is above that of `other`."""

        def total(rows: jax.Array, counts: jax.Array, key: jax.Array) -> jax.Array:
            differences = jax.vmap(lambda one: loss(params, one) - loss(other, one))(_singly(self.take(rows)))
            return jnp.sum(jnp.nan_to_num(differences, nan=clip).clip(-clip, clip), where=counts)

        return self._noisy_mean(total, jnp.zeros(()), clip, key, _MAX_CHUNK)

    def _noisy_mean(self, total: Callable[..., PyTree], like: PyTree, clip: float, key: jax.Array, most: int) -> PyTree:
        """The sample is walked through in chunks, so none is ever cut short. An empty one leaves the noise."""
        chunk = min(most, _MAX_CHUNK, self.batch_size + round(1.5 * math.sqrt(self.batch_size)))
        noise_key, key = jax.random.split(key)

        def add_chunk(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
            last, so_far = carry
            sample_key, own_key = jax.random.split(jax.random.fold_in(key, last + 1))
            drawn = last + jnp.cumsum(self._strides(sample_key, chunk))
            rows = self._one_row_each(drawn % self.size, jax.random.fold_in(sample_key, 1))
            return drawn[-1], trees.add(so_far, total(rows, drawn < self.size, own_key))

        _, whole = jax.lax.while_loop(
            lambda carry: carry[0] < self.size - 1, add_chunk, (jnp.int32(-1), trees.zeros(like))
        )
        return trees.scale(
            1 / self.batch_size, trees.add(whole, normal_like(like, self.bits, noise_key), self.noise * clip)
        )

    def _one_row_each(self, people: jax.Array, key: jax.Array) -> jax.Array:
        if self.rows_of is None:
            return people
        first, rows = self.rows_of(people).T
        return first + (self.bits(key, people.shape) % rows.astype(jnp.uint32)).astype(jnp.int32)

    def _strides(self, key: jax.Array, count: int) -> jax.Array:
        """If each person is drawn by itself, the strides between the drawn ones are geometric."""
        rate = jnp.minimum(1, self.batch_size / (self.size if self.disclosed_size is None else self.disclosed_size))
        skipped = jnp.floor(jnp.log1p(-uniform(self.bits(key, (count,)))) / jnp.log1p(-rate))
        return 1 + jnp.minimum(skipped, self.size).astype(jnp.int32)


def _singly(examples: Any) -> Any:
    """As batches of one."""
    return jax.tree.map(lambda leaf: leaf[:, None], examples)
