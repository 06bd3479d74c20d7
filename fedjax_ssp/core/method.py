"""What a method is: a pace and a record of pure functions. The defaults add up `share * delta`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.local import plain_gradient
from fedjax_ssp.core.seams import SUM, Aggregator, Channel, Gradient
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.schedule.pace import Pace


class Work(NamedTuple):
    """What a device did in a regular job."""

    # end - start, where the start is `latest` or the copy that replaced it. A `send` whose message depends on neither
    # `replacement` nor `end` would lose the kept extra update, so its `delta` has `replacement / share` added.
    delta: PyTree
    end: PyTree
    share: jax.Array  # of the examples at work, at the download
    steps: jax.Array
    effective_steps: jax.Array  # as many plain steps as would go as far as these did with momentum
    replacement: PyTree  # the extra update that was kept; None for a method without them
    gradient: PyTree  # the mean raw gradient; None unless `needs_gradient`
    gradient_variance: Any  # its sampling variance, summed over coordinates; -1 after a single step


class Receipt(NamedTuple):
    """What the server knows when a message arrives."""

    share: Any  # of the examples at work, at the download
    population_share: Any  # of all devices' examples
    staleness: Any
    version: Any
    devices: Any  # in the whole population


def _nothing(*_: Any) -> None:
    return None


def _send_delta(work: Work, memory: PyTree) -> PyTree:
    return work.delta


def _weigh_by_share(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
    return trees.scale(receipt.share, message), memory


def _add_total(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
    return aggregate(params, total, 1.0, check_finite=False), state


class Method(NamedTuple):
    """A federated method. Its functions are traced by JAX.

    The server keeps a `state`; each device may have a `memory`, which changes only when its
    message arrives. A message with a non-finite value arrives as zeros and meets a memory of zeros,
    which together must mean "no change".
    """

    pace: Pace = Pace()
    # params -> state
    init_server: Callable[[PyTree], PyTree] = _nothing
    # params -> memory, which starts as zeros of this shape
    init_memory: Callable[[PyTree], PyTree] = _nothing
    # state -> shared, which is downloaded with the model
    broadcast: Callable[[PyTree], PyTree] = _nothing
    # (shared, memory) -> a pytree that is added to every local gradient
    tilt: Callable[[PyTree, PyTree], PyTree] = _nothing
    # (params, latest) -> a scalar that is added to the local loss
    penalty: Callable[[PyTree, PyTree], Any] | None = None
    # share -> the factor that turns extra work into an extra update; None means as in nowait_ssp
    extra_weight: Callable[[jax.Array], Any] = _nothing
    # (work, memory) -> message
    send: Callable[[Work, PyTree], PyTree] = _send_delta
    # (message, memory, receipt) -> (summand, memory)
    receive: Callable[[PyTree, PyTree, Receipt], tuple[PyTree, PyTree]] = _weigh_by_share
    # (params, state, the sum of the summands since the last time) -> (params, state)
    apply: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]] = _add_total
    needs_gradient: bool = False
    # (loss_latest, loss_copy) -> whether the copy replaces the model; None means if its loss is strictly lower
    accept: Callable[[jax.Array, jax.Array], Any] | None = None
    upload: Channel | None = None  # for what `send` returns; None sends it as it is, in the model's own types
    download: Channel | None = None  # for the parameters
    aggregator: Aggregator = SUM
    gradient: Gradient = plain_gradient
    # What the message's first part with the model's shapes is, for clipping and compression: a change of the model,
    # one that has been multiplied by the share, or a model.
    sends: Literal["change", "weighted change", "model"] = "change"

    @property
    def has_memory(self) -> bool:
        return self.init_memory is not _nothing


def sends_extra_work(method: Method, params: PyTree) -> bool:
    """Whether its message changes when a device has kept extra work, all else being equal."""

    @jax.jit
    def message(params: PyTree, size: jax.Array) -> PyTree:
        def wave(phase: int) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.cos(phase * jnp.arange(1, leaf.size + 1)).reshape(leaf.shape), params)

        delta, kept, one = wave(1), trees.scale(size, wave(2)), jnp.ones(())
        gradient = (wave(3), one) if method.needs_gradient else (None, None)
        end = trees.add(trees.add(params, kept), delta)
        return method.send(
            Work(delta, end, one / 2, jnp.int32(5), 5 * one, kept, *gradient), method.init_memory(params)
        )

    without, with_it = (jax.tree.leaves(message(params, size)) for size in (0.0, 3.0))
    return not all(jnp.array_equal(*pair, equal_nan=True) for pair in zip(without, with_it, strict=True))
