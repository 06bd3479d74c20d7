"""`Method` and `Transform`, which are records of pure functions, and `chain`, which joins them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.aggregation import aggregate
from fedjax_ssp.core.conflicts import NEEDS, Claim
from fedjax_ssp.core.interfaces import SUM, Aggregator, Channel, ExtraWorkRules, Gradient, Sampler, SteeringRules
from fedjax_ssp.core.local import plain_gradient
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.schedule.pace import Pace


class Work(NamedTuple):
    """What a device did in a job. `Method.send` makes the message from it."""

    # `end - latest`, where `latest` is the download plus `replacement`. If `send` reads neither `replacement` nor
    # `end`, the accepted extra update would be lost, so `delta` then has `replacement / share` added.
    delta: PyTree
    end: PyTree  # the parameters after the last step
    share: jax.Array  # the device's share of the examples of all devices at work, at the download
    steps: jax.Array
    effective_steps: jax.Array  # the number of plain SGD steps that would go as far as these did with momentum
    replacement: PyTree  # the accepted extra update, or zeros; None if the method takes no extra steps
    gradient: PyTree  # the mean raw gradient; None unless `needs_gradient`
    gradient_variance: Any  # the sampling variance of `gradient`, summed over coordinates; -1 after a single step
    device: Any = 0  # the device's number
    personal: PyTree = None  # its personal weights after the last step
    fragment: Any = 0  # under `method.fragments`; `delta` and `replacement` are zero outside it


class Receipt(NamedTuple):
    """What the server knows about a message when it arrives."""

    share: Any  # the sender's share of the examples of all devices at work, at the download
    population_share: Any  # the sender's share of the examples of all devices
    staleness: Any  # how many times the global model has changed since the download
    version: Any  # how many times it has changed in all
    devices: Any  # the number of devices, at work or not
    extra: Any = 0  # 1 for the message of an extra job


def _nothing(*_: Any) -> None:
    return None


def _no_metrics(state: PyTree) -> Mapping[str, Any]:
    return {}


def _send_delta(work: Work, memory: PyTree) -> PyTree:
    return work.delta


def _weigh_by_share(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
    return trees.scale(receipt.share, message), memory


def _add_total(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
    return aggregate(params, total, 1.0, check_finite=False), state


class Method(NamedTuple):
    """A federated learning algorithm: a `Pace`, and pure functions that JAX traces.

    Every part has a default. Together the defaults are asynchronous SGD: `w += share * delta` for each update as it
    arrives. One update goes through the parts in this order:

    1. The device (a client) downloads the global model and `broadcast(state)`.
    2. It takes its local steps, which `start`, `tilt`, `penalty` and `gradient` can change.
    3. `send` makes its message.
    4. On the server, `receive` turns the message into a summand, and the `aggregator` adds up the summands.
    5. `apply` changes the global model, after each arrival, full buffer or round.

    The server keeps a `state`. Each device may have a `memory`, such as a control variate. The server knows the memory
    too, and it changes only when the device's message arrives.

    `start`, `tilt`, `penalty` and `gradient` may name two more parameters: `device`, which is the device's number, and
    `personal`, which holds its personal weights (`model.personal`). A penalty on those weights trains them.

    If an update contains NaN or infinity, the server discards it. It still calls your `receive`, with zeros for both
    the message and the memory. Make sure that `receive` returns a zero update in that case.

    Args:
        pace: When devices work and wait, and when the server applies their updates.
        init_server: `params -> state`, the server's initial state.
        init_memory: `params -> memory`. Only the shapes are used: each device's memory starts as zeros.
        broadcast: `state -> shared`. Devices download `shared` with the model.
        tilt: `(shared, memory) -> correction`. The correction is added to every local gradient, as a control variate
            is.
        penalty: `(params, latest) -> scalar`, which is added to the local loss, as a proximal term is. `latest` is the
            model from which the local steps began.
        extra_weight: `share -> factor`. The change that a device's extra steps made is multiplied by the factor.
            Default: as in `nowait_ssp`.
        send: `(work, memory) -> message`, on the device. `work` has `end` (the parameters after the local steps),
            `delta` (their change from the download), `share` (of the data), `steps`, `replacement` (the accepted extra
            update), `device`, `personal` and `fragment` (its number, under `method.fragments`).
        receive: `(message, memory, receipt) -> (summand, memory)`, on the server. `receipt` has `share`,
            `population_share`, `staleness`, `version` and `devices`.
        apply: `(params, state, total) -> (params, state)`, where `total` combines the summands.
        needs_gradient: Whether `work.gradient` should hold the job's mean raw gradient.
        accept: `(loss_latest, loss_copy) -> bool`, which decides whether an extra update is kept. Default: if the
            copy's loss is lower.
        upload: A `Channel` that encodes the message. Default: uncompressed, in the model's dtypes.
        download: A `Channel` that encodes the parameters.
        aggregator: An `Aggregator` that combines the summands. Default: their sum.
        gradient: `(loss, params, batch, key) -> ((value, aux), gradient)`. Default: `jax.value_and_grad` with
            `has_aux`.
        sends: What the message's update is, which clipping and compression must know. The update is the first part with
            the model's shapes. It is a `"change"` of the model, a `"weighted change"` (already multiplied by the
            share), or a `"model"`.
        transforms: The transforms that `chain` has added.
        metrics: `state -> {name: scalar}`, on the server. Each number becomes a column of the run's metrics. To log a
            device's number, send it in the message, and keep it in the state.
        start: `(latest, own) -> params`, from which a job's steps begin. `latest` is the download, and `own` is the
            device's own model: where its last job ended, with any steps that have overlapped the transfers since.
            Default: `latest`, plus `method.overlap` times those steps.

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
    tilt: Callable[..., PyTree] = _nothing
    penalty: Callable[..., Any] | None = None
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
    metrics: Callable[[PyTree], Mapping[str, Any]] = _no_metrics
    start: Callable[..., PyTree] | None = None
    # The library sets the rest.
    overlap: Any = None
    fragments: int = 1
    extra_work: ExtraWorkRules | None = None
    steering: SteeringRules | None = None
    sampler: Sampler | None = None  # DP-SGD's, in place of shuffled batches
    weighs_refused: bool = False  # for device-level privacy: the aggregator gets a discarded update's share, and not 0
    built_on: str | None = None  # the name that `get_method` was given; a run takes that method's defaults

    def __repr__(self) -> str:
        return _summary(self, pace=_summary(self.pace), transforms=str([each.name for each in self.transforms]))

    @property
    def has_memory(self) -> bool:
        return self.init_memory is not _nothing

    @property
    def has_tilt(self) -> bool:
        return self.tilt is not _nothing


def given(function: Callable[..., Any], **offered: Any) -> Callable[..., Any]:
    """Return the function with those of the offered arguments that it names."""
    named = {name: offered[name] for name in inspect.signature(function).parameters if name in offered}
    return partial(function, **named) if named else function


class Sending(NamedTuple):
    """What a device knows when it sends an update. `Transform.on_send` gets it."""

    device: Any  # the device's number
    share: Any
    key: jax.Array


class Arriving(NamedTuple):
    """Who sent an update, and who else is at work. `Transform.weigh` gets it."""

    sender: Any
    at_work: Any  # the numbers of the devices at work, padded with -1
    extra: Any = 0  # 1 for the message of an extra job


class Change(NamedTuple):
    """The time of a change of the global model, in the run's seconds. `Transform.on_change` gets it."""

    time: Any
    since_last: Any


class Transform(NamedTuple):
    """An addition to any method, such as clipping, compression or a moving average. `chain` attaches it.

    Give only the functions that you need. In them, an *update* is the first part of a message that has the model's
    shapes, and a *model* is the pair of parameters and running statistics.

    A transform may keep one state on the server and one on each device. Both are checkpointed, and a real device keeps
    its state on its own disk. A device's state advances only when its update arrives, so a job that is lost or
    discarded leaves the state as it was.

    Args:
        name: The name under which the transform's states are saved.
        wrap: `method -> method`, to replace any of the method's parts. If it nests the method's state in one of its
            own, it must hand that state to the method's `broadcast` and `metrics`.
        init_device: `params -> state`, each device's initial state.
        on_example: `(x, y, device) -> (x, y)`, applied to each example that a device uses.
        on_send: `(update, state, sending) -> (update, state)`, on the device, before the upload. `sending` has
            `device`, `share` and a random `key`.
        init_server: `(model, devices) -> state`, the server's initial state. `devices` is their number.
        measure: `change -> a few numbers` for `weigh`, such as a norm. `change` is the change of the model that an
            update asks for, before it is multiplied by the share.
        weigh: `(state, numbers, arriving) -> (factor, state)`, on the server, which multiplies the update by the
            factor. `arriving` has the `sender`, the devices `at_work` (padded with -1), and `extra` (1 for an extra
            job).
        on_change: `(state, model, change) -> state`, called after each change of the global model. `change` has its
            `time`, and the seconds `since_last`.
        evaluated: `(state, model) -> model`, which returns the model to evaluate and save.
        needs: What the transform cannot work without: any of `"single updates"`, `"groups"` (rounds or a buffer),
            `"influence"` (of one device on the others' terms) and `"simulator"`. A run is refused if another of its
            parts rules one out.
        rules_out: The needs of other parts that this transform makes impossible, each with the reason.
        key: The config key to name when a run is refused.
        metrics: `state -> {name: scalar}`, of the server's state. Each number becomes a column of the run's metrics.

    Example:
        >>> signs = fs.Transform("signs", on_send=lambda update, state, _: (jax.tree.map(jnp.sign, update), state))
        >>> [transform.name for transform in fs.chain(fs.Method(), signs).transforms]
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
    metrics: Callable[[PyTree], Mapping[str, Any]] = _no_metrics

    def __repr__(self) -> str:
        return _summary(self)

    def claim(self) -> Claim:
        """Return what the transform needs and rules out, including what its `weigh` implies."""
        implied = ("single updates", "influence", "scaling") if self.weigh else ()
        on_examples = ("examples",) if self.on_example else ()
        return Claim(self.key, self.name, (*self.needs, *implied, *on_examples), self.rules_out)


def _summary(record: Any, **texts: str) -> str:
    """Return a short `repr` of a record: the fields that are not at their defaults, with functions by name."""
    fields = []
    for name, value in record._asdict().items():
        if name in record._field_defaults and value == record._field_defaults[name]:
            continue
        if name in texts:
            text = texts[name]
        elif callable(value):
            text = f"<function {getattr(value, '__name__', type(value).__name__)}>"
        elif hasattr(value, "_fields"):
            text = f"{type(value).__name__}(...)"
        else:
            text = repr(value)
        fields.append(f"{name}={text}")
    return f"{type(record).__name__}({', '.join(fields)})"


def chain(method: Method, *transforms: Transform | None) -> Method:
    """Return the method with the transforms attached.

    Their functions run in the order given. The transforms that the config turns on come after them.

    Args:
        method: A `Method`, perhaps from `get_method` or from another `chain`.
        transforms: `Transform`s with distinct names. None is skipped.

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
        if transform.name in (earlier.name for earlier in method.transforms):
            raise InputError(f"chain: two transforms are called {transform.name!r}; give yours another name")
        for need in (*transform.needs, *transform.rules_out):
            if need not in NEEDS:
                raise InputError(f"chain: {transform.name} names the unknown need {need!r}.{suggest(need, NEEDS)}")
        chained = (*method.transforms, transform)
        method = (transform.wrap(method) if transform.wrap else method)._replace(transforms=chained)
    return method


def sends_extra_work(method: Method, params: PyTree, personal: PyTree = None) -> bool:
    """Return whether the method's message includes an accepted extra update.

    This calls `send` on made-up work, with and without an extra update, and compares the two messages.
    """

    @jax.jit
    def message(params: PyTree, extra_size: jax.Array) -> PyTree:
        def pattern(frequency: int) -> PyTree:
            return jax.tree.map(
                lambda leaf: jnp.cos(frequency * jnp.arange(1, leaf.size + 1)).reshape(leaf.shape), params
            )

        delta = pattern(1)
        extra = trees.scale(extra_size, pattern(2))
        one = jnp.ones(())
        gradient = (pattern(3), one) if method.needs_gradient else (None, None)
        end = trees.add(trees.add(params, extra), delta)
        work = Work(delta, end, one / 2, jnp.int32(5), 5 * one, extra, *gradient)._replace(personal=personal)
        return method.send(work, method.init_memory(params))

    without_extra = jax.tree.leaves(message(params, 0.0))
    with_extra = jax.tree.leaves(message(params, 3.0))
    return not all(jnp.array_equal(*pair, equal_nan=True) for pair in zip(without_extra, with_extra, strict=True))
