"""The parts of a method that have several functions: a channel, an aggregator, a sampler, the rules of extra work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.comparison import Comparison
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch
from fedjax_ssp.schedule.pace import HoldTiming

# (loss, params, batch, key) -> ((value, aux), gradient), where `loss(params, batch)` returns `value, aux`
Gradient = Callable[[Callable[..., Any], PyTree, Any, jax.Array], tuple[Any, PyTree]]


class Channel(NamedTuple):
    """How a message travels. The bytes of the wire's arrays are what is sent, and what is charged.

    Each device's link has a state of its own, on the sender's side. It moves on when the device's
    update arrives, so a job that is lost or refused leaves it as it was.

    Args:
        init: `zeros like a message -> state`.
        encode: `(message, state, key) -> (wire, state)`.
        decode: `(wire, zeros like a message) -> message`.

    Example:
        >>> halved = fs.Channel(
        ...     init=lambda zeros: None,
        ...     encode=lambda message, state, key: (optax.tree.cast(message, jnp.float16), state),
        ...     decode=lambda wire, zeros: optax.tree.cast_like(wire, zeros),
        ... )
        >>> halved.encode(jnp.ones(100), None, jax.random.key(0))[0].nbytes
        200
    """

    init: Callable[[PyTree], PyTree]
    encode: Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]
    decode: Callable[[PyTree, PyTree], PyTree]


class ChangeChannel(Channel):
    """A lossy one, which a whole model would not survive. A model goes as its difference from the device's copy."""


class Aggregator(NamedTuple):
    """How the server combines the updates of a round or a buffer, or a single one.

    Args:
        init: `(zeros like an update, the number of devices) -> state`.
        add: `(state, update, sender, weight) -> state`. `update` is what `Method.receive` made of one message, and
            `weight` is its sender's share of the data, or 0 if it was refused.
        finish: `state -> (the total for Method.apply, the state in which the next round begins)`.

    Example:
        >>> total = fs.Aggregator(
        ...     init=lambda zeros, devices: zeros,
        ...     add=lambda state, update, sender, weight: optax.tree.add(state, update),
        ...     finish=lambda state: (state, optax.tree.zeros_like(state)),
        ... )
        >>> total.finish(total.add(total.init(jnp.zeros(2), 5), jnp.ones(2), 0, 0.2))[0].tolist()
        [1.0, 1.0]
    """

    init: Callable[[PyTree, int], PyTree]
    add: Callable[[PyTree, PyTree, jax.Array, jax.Array], PyTree]
    finish: Callable[[PyTree], tuple[PyTree, PyTree]]


SUM = Aggregator(
    init=lambda zeros, devices: zeros,
    add=lambda total, update, sender, weight: aggregate(total, update, 1.0, check_finite=False),
    finish=lambda total: (total, jax.tree.map(jax.numpy.zeros_like, total)),
)


class OwnExamples(NamedTuple):
    """A device's examples, as one part of one job sees them."""

    take: Callable[[jax.Array, jax.Array], Batch]  # (rows, which of them count) -> a batch
    size: Any
    batch_size: int
    device: Any
    seed: jax.Array  # this and the key are of the device, the iteration and the part of the job
    key: jax.Array


class Sampler(NamedTuple):
    """The only way from a device's examples to anything that leaves it."""

    # (examples, loss(params, batch, key) -> (value, aux), params, the step's number) -> (aux or None, gradient)
    gradient: Callable[[OwnExamples, Callable[..., Any], PyTree, jax.Array], tuple[Any, PyTree]]
    # (examples, loss(params, batch), latest) -> (a loss and a batch, on which a copy is compared with `latest`)
    comparison: Callable[[OwnExamples, Callable[..., Any], PyTree], tuple[Callable[..., Any], Any]]


class Verdict(NamedTuple):
    model: PyTree  # the copy or `latest`
    replacement: PyTree  # the extra update or zeros
    comparison: Comparison

    @staticmethod
    def unchanged(latest: PyTree) -> "Verdict":
        return Verdict(latest, trees.zeros(latest), Comparison.skipped(replaced=False))


# (loss(params, examples), examples, latest, the extra update, what is added to each gradient or None) -> Verdict
Judge = Callable[[Callable[[PyTree, Any], jax.Array], Any, PyTree, PyTree, PyTree], Verdict]


class ExtraWork(NamedTuple):
    """All that the programs know of extra work. `methods/nowait_ssp.py` makes it."""

    # (where the extra steps began, where they ended, share) -> the extra update
    propose: Callable[[PyTree, PyTree, jax.Array], PyTree]
    on_device: Judge
    on_server: Judge  # of an offer, with the validation examples
    examples: int  # on which a device compares
    timing: HoldTiming
    compares_losses: bool = True
