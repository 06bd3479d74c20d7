"""The replaceable parts of a method: its channels, aggregator, sampler and rules of extra work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.comparison import Comparison
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import Batch, DeviceRate, TrainState
from fedjax_ssp.schedule.pace import HoldTiming

# (loss, params, batch, key) -> ((value, aux), gradient), where `loss(params, batch)` returns `value, aux`
Gradient = Callable[[Callable[..., Any], PyTree, Any, jax.Array], tuple[Any, PyTree]]


class Channel(NamedTuple):
    """An encoding of messages, such as compression.

    `encode` returns the *wire*: the arrays that are sent. Their bytes count as traffic.

    The sender keeps one channel state for each device, for example for error feedback. The state advances only when the
    device's update arrives, so a job that is lost or discarded leaves it as it was.

    Args:
        init: `zeros -> state`, where `zeros` has the shapes of a message.
        encode: `(message, state, key) -> (wire, state)`.
        decode: `(wire, zeros) -> message`.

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


class DeltaChannel(Channel):
    """A channel too lossy for a whole model. A model is sent as its difference from the device's last copy."""


class Aggregator(NamedTuple):
    """A rule by which the server combines the updates of a round or a buffer, or takes a single update.

    Args:
        init: `(zeros, devices) -> state`. `zeros` has the shapes of an update, and `devices` is their number.
        add: `(state, update, sender, weight) -> state`. `update` is what `Method.receive` returned for one message.
            `weight` is the sender's share of the data, or 0 if the update was discarded.
        finish: `state -> (total, state)`. The total goes to `Method.apply`, and the next round begins with the new
            state.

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


class DeviceExamples(NamedTuple):
    """Access to a device's examples during one part of a job: its regular steps, extra steps or comparison."""

    take: Callable[[jax.Array, jax.Array], Batch]  # (row numbers, a mask that is false for padding) -> a batch
    size: Any
    batch_size: int
    device: Any
    seed: jax.Array  # `seed` and `key` depend on the device, the iteration and the part of the job
    key: jax.Array


class Sampler(NamedTuple):
    """How a device draws examples for gradients and for loss comparisons.

    All use of a device's examples goes through its sampler, so DP-SGD protects them by replacing it.
    """

    # (examples, loss(params, batch, key) -> (value, aux), params, the step's number) -> (aux or None, gradient)
    gradient: Callable[[DeviceExamples, Callable[..., Any], PyTree, jax.Array], tuple[Any, PyTree]]
    # (examples, loss(params, batch), latest) -> (the loss and the batch on which to compare a copy with `latest`)
    comparison: Callable[[DeviceExamples, Callable[..., Any], PyTree], tuple[Callable[..., Any], Any]]
    # Like `gradient`, but it returns the loss's value on that step's batch. None if losses are secret.
    loss: Callable[[DeviceExamples, Callable[..., Any], PyTree, jax.Array], jax.Array] | None = None


class Verdict(NamedTuple):
    """The outcome of judging an extra update."""

    model: PyTree  # `latest + replacement`
    replacement: PyTree  # the extra update if it was accepted, else zeros
    comparison: Comparison

    @staticmethod
    def unchanged(latest: PyTree) -> "Verdict":
        return Verdict(latest, trees.zeros(latest), Comparison.skipped(replaced=False))


# (loss(params, examples), examples, latest, the extra update, the drift correction or None) -> Verdict
Judge = Callable[[Callable[[PyTree, Any], jax.Array], Any, PyTree, PyTree, PyTree], Verdict]


class ExtraWorkRules(NamedTuple):
    """How extra steps become an extra update, and who judges it. `methods/nowait_ssp.py` defines the rules."""

    # (the parameters before the extra steps, those after them, share) -> the extra update
    propose: Callable[[PyTree, PyTree, jax.Array], PyTree]
    on_device: Judge
    on_server: Judge  # judges an offer on the validation examples
    examples: int  # the batch size of a device's comparison
    timing: HoldTiming
    compares_losses: bool = True


STEERING = "steering"  # the name of the transform, and of its state on the server


class JobLosses(NamedTuple):
    """The losses by which a job is judged."""

    before: jax.Array  # on its first batch
    after: jax.Array
    mean: jax.Array  # over its steps


class SteeringRules(NamedTuple):
    """How the local learning rate is steered. `transforms/steering.py` defines the rules, and their `state`."""

    rate: Callable[[PyTree], jax.Array]  # state -> the fleet's rate
    compares_losses: bool
    # On the device: (the `Job`, its start, its end, its losses) -> the code of an overshoot, or 0
    outcome: Callable[[Any, TrainState, TrainState, JobLosses | None], jax.Array]
    # On the server: (the sender's rate, the parameters, the change that its update asks for) -> a factor for the update
    trust: Callable[[DeviceRate, PyTree, PyTree], jax.Array]
    after_job: Callable[[DeviceRate, jax.Array], DeviceRate]  # (the sender's rate, the code that it reported)
    # (state, what `after_job` returned, the `Arriving`, the sender's share) -> state
    on_arrival: Callable[[PyTree, DeviceRate, Any, Any], PyTree]
    # (state, the parameters before a commit, those after it, the shares in it) -> (state, the parameters to keep)
    limit: Callable[[PyTree, PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]
