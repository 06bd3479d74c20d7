"""What a method is, and what a transform is: records of pure functions. `chain` joins them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.conflicts import NEEDS, Claim
from fedjax_ssp.core.local import plain_gradient
from fedjax_ssp.core.seams import SUM, Aggregator, Channel, ExtraWork, Gradient, Sampler
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError, suggest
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
    extra: Any = 0  # 1 for the message of an extra job


def _nothing(*_: Any) -> None:
    return None


def _send_delta(work: Work, memory: PyTree) -> PyTree:
    return work.delta


def _weigh_by_share(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
    return trees.scale(receipt.share, message), memory


def _add_total(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
    return aggregate(params, total, 1.0, check_finite=False), state


class Method(NamedTuple):
    """A federated method: a pace, and pure functions that JAX traces. The defaults add `share * delta` as it arrives.

    The server keeps a `state`. Each device may have a `memory`, which the server knows too, and which changes only when
    its message arrives. A message with a non-finite value arrives as zeros and meets a memory of zeros, which together
    must mean "no change".

    Args:
        pace: Who works when.
        init_server: `params -> state`.
        init_memory: `params -> memory`, which starts as zeros of that shape.
        broadcast: `state -> shared`, which is downloaded with the model.
        tilt: `(shared, memory) -> correction`, which is added to every local gradient, as a control variate is.
        penalty: `(params, latest) -> scalar`, which is added to the local loss, as a proximal term is.
        extra_weight: `share -> factor`, which turns extra work into an extra update. Default: as in `nowait_ssp`.
        send: `(work, memory) -> message`, on the device. `work` has `delta`, `end`, `share`, `steps` and `replacement`.
        receive: `(message, memory, receipt) -> (summand, memory)`, on the server. `receipt` has `share`,
            `population_share`, `staleness`, `version` and `devices`.
        apply: `(params, state, total) -> (params, state)`, after each arrival, buffer or round.
        needs_gradient: Whether `work.gradient` holds the job's mean raw gradient.
        accept: `(loss_latest, loss_copy) -> bool`: whether extra work is kept. Default: if the copy's loss is lower.
        upload: How the message travels. Default: as it is, in the model's own types.
        download: How the parameters travel.
        aggregator: How the summands are combined. Default: they are summed.
        gradient: `(loss, params, batch, key) -> ((value, aux), gradient)`, as `jax.value_and_grad` with `has_aux`.
        sends: What the message's first part with the model's shapes is: a `"change"` of the model, a
            `"weighted change"`, which has been multiplied by the share, or a `"model"`.
        transforms: Those that `chain` has added.

    Example:
        >>> def halved(config):
        ...     return fs.Method(fs.Pace(rounds=True), send=lambda work, memory: optax.tree.scale(0.5, work.delta))
        >>> fs.train(config=config, method=halved).summary["updates"]
        20
    """

    pace: Pace = Pace()
    init_server: Callable[[PyTree], PyTree] = _nothing
    init_memory: Callable[[PyTree], PyTree] = _nothing
    broadcast: Callable[[PyTree], PyTree] = _nothing
    tilt: Callable[[PyTree, PyTree], PyTree] = _nothing
    penalty: Callable[[PyTree, PyTree], Any] | None = None
    extra_weight: Callable[[jax.Array], Any] = _nothing
    send: Callable[[Work, PyTree], PyTree] = _send_delta
    receive: Callable[[PyTree, PyTree, Receipt], tuple[PyTree, PyTree]] = _weigh_by_share
    apply: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]] = _add_total
    needs_gradient: bool = False
    accept: Callable[[jax.Array, jax.Array], Any] | None = None
    upload: Channel | None = None
    download: Channel | None = None
    aggregator: Aggregator = SUM
    gradient: Gradient = plain_gradient
    sends: Literal["change", "weighted change", "model"] = "change"
    transforms: tuple["Transform", ...] = ()
    # Built-in transforms set these.
    extra_work: ExtraWork | None = None
    sampler: Sampler | None = None
    weighs_refused: bool = False  # whether the aggregator is given a refused update's share, and not 0
    built_on: str | None = None  # the name that `get_method` was given, whose defaults a run then takes

    @property
    def has_memory(self) -> bool:
        return self.init_memory is not _nothing


class Sending(NamedTuple):
    """What a device knows when it sends."""

    device: Any  # its number
    share: Any
    key: jax.Array


class Arriving(NamedTuple):
    sender: Any
    at_work: Any  # the numbers of the devices at work, filled up with -1
    extra: Any = 0


class Change(NamedTuple):
    """When the global model changes, in the run's seconds."""

    time: Any
    since_last: Any


class Transform(NamedTuple):
    """One feature, for any method. It keeps its own states, and the functions that it leaves out do nothing.

    A device's state moves on when its update arrives, so a lost or refused job leaves it as it was. It is checkpointed,
    and a real device keeps it on its own disk. An *update* is a message's first part with the model's shapes.

    Args:
        name: Under which its states are saved.
        wrap: `method -> method`, to change any of the method's own parts.
        init_device: `params -> state`, for each device.
        on_example: `(x, y, device) -> (x, y)`, for each example that a device uses.
        on_send: `(update, state, sending) -> (update, state)`, on the device. `sending` has `device`, `share`
            and `key`.
        init_server: `(model, devices) -> state`. A `model` is the parameters and the running statistics.
        measure: `change -> a few numbers`, of the change that an update asks for, without its weight.
        weigh: `(state, numbers, arriving) -> (factor, state)`. The server scales the update by the factor. `arriving`
            has the `sender`, the devices `at_work`, filled up with -1, and `extra`, which is 1 for an extra job.
        on_change: `(state, model, change) -> state`, after each change of the global model. `change` has its
            `time`, and the seconds `since_last`.
        evaluated: `(state, model) -> model`: the one to evaluate and save.
        needs: Any of `"single updates"`, `"groups"` (rounds or a buffer), `"influence"` (of one device on the others'
            terms) and `"simulator"`. A run that rules one out is refused.
        rules_out: Such needs, each with the reason.
        key: The config key that a refusal names.

    Example:
        >>> signs = fs.Transform("signs", on_send=lambda update, state, _: (jax.tree.map(jnp.sign, update), state))
        >>> [one.name for one in fs.chain(fs.Method(), signs).transforms]
        ['signs']
    """

    name: str
    wrap: Callable[[Method], Method] | None = None
    init_device: Callable[[PyTree], PyTree] = _nothing
    on_example: Callable[[Any, Any, Any], tuple[Any, Any]] | None = None
    on_send: Callable[[PyTree, PyTree, Sending], tuple[PyTree, PyTree]] | None = None
    init_server: Callable[[PyTree, int], PyTree] = _nothing
    measure: Callable[[PyTree], PyTree] = _nothing
    weigh: Callable[[PyTree, PyTree, Arriving], tuple[Any, PyTree]] | None = None
    on_change: Callable[[PyTree, PyTree, Change], PyTree] | None = None
    evaluated: Callable[[PyTree, PyTree], PyTree] | None = None
    needs: Sequence[str] = ()
    rules_out: Mapping[str, str] = {}
    key: str = "method"

    def claim(self) -> Claim:
        implied = ("single updates", "influence", "scaling") if self.weigh else ()
        return Claim(self.key, self.name, (*self.needs, *implied), self.rules_out)


def chain(method: Method, *transforms: Transform | None) -> Method:
    """Return the method with the transforms, whose functions run in this order. Those of the config come after them.

    Args:
        method: A `Method`, perhaps from `get_method` or from another `chain`.
        transforms: Each a `Transform` with a name of its own. None is skipped.

    Example:
        >>> half = fs.Transform("half", on_send=lambda update, state, _: (optax.tree.scale(0.5, update), state))
        >>> result = fs.train(config=config, method=lambda keys: fs.chain(fs.get_method("fedavg", keys), half))
        >>> result.summary["updates"]
        20
    """
    for transform in transforms:
        if transform is None:
            continue
        if not isinstance(transform, Transform):
            raise InputError(f"chain: expected a fedjax_ssp.Transform, but got {type(transform).__name__}")
        if transform.name in (one.name for one in method.transforms):
            raise InputError(f"chain: two transforms are called {transform.name!r}; give yours another name")
        for need in (*transform.needs, *transform.rules_out):
            if need not in NEEDS:
                raise InputError(f"chain: {transform.name} names the unknown need {need!r}.{suggest(need, NEEDS)}")
        chained = (*method.transforms, transform)
        method = (transform.wrap(method) if transform.wrap else method)._replace(transforms=chained)
    return method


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
