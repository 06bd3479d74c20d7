"""What travels between a device and the server, how it is encoded, and how many bytes it costs.

A *message* is what `Method.send` returns. Its *update* is its first part with the model's shapes. The *wire* is a
message after its channel has encoded it.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.fragments import Fragments
from fedjax_ssp.core.interfaces import Channel, DeltaChannel
from fedjax_ssp.core.method import Method, Work
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import DeviceRate, DeviceState
from fedjax_ssp.errors import InputError


class Snapshot(NamedTuple):
    """What a device downloads: the global model at one moment."""

    params: PyTree
    stats: PyTree
    shared: PyTree  # from `Method.broadcast`
    rate: Any = None  # the steered learning rate, as a multiple of the run's first


class Report(NamedTuple):
    """What the event log records about an update."""

    finite: Any  # 1, 0, or one of the codes below
    loss_latest: Any = 0.0
    loss_copy: Any = 0.0
    replaced: Any = 0.0
    train_loss: Any = math.nan  # the mean over the job's steps; NaN under DP-SGD, which keeps it secret
    factor: Any = 1.0  # by which the server scaled the update, as in clipping

    def as_sent(self) -> jax.Array:
        """Return the fields that a device sends, as one array: all but `factor`."""
        return jnp.array(self[:-1], jnp.float32)


MALFORMED = -1
OVERSHOT, EXPLODED = -2, -3  # under `method.steer`: the job raised its loss, or raised it manyfold
FAILED = -4  # the user's own trainer raised, or did not return


class Upload(NamedTuple):
    """The result of a job, on its way to the server."""

    message: PyTree  # as the channel encoded it
    stats: PyTree
    report: Any  # from `Report.as_sent`
    state: Any  # the sender's next `DeviceState`, which takes effect when the upload arrives

    @property
    def is_finite(self) -> Any:
        """Whether the update is well formed, finite, and has not overshot. If not, the server discards it."""
        return self.report[0] > 0


class MessageCodec:
    """Encodes and decodes a method's downloads, uploads and offers. Build it inside a traced function."""

    def __init__(self, task: Task, method: Method) -> None:
        self._method = method
        self._params = task.start.params
        self._sends_extra_work = task.sends_extra_work

        uncompressed = Channel(
            init=lambda zeros: None,
            encode=lambda message, state, key: (self._to_model_dtypes(message), None),
            decode=_cast,
        )
        self._upload_channel = method.upload or uncompressed
        self._download_channel = method.download or uncompressed
        self._difference_channel: Channel | None = None
        if isinstance(method.download, DeltaChannel):  # a device's first download is the whole model, uncompressed
            self._difference_channel = method.download
            self._download_channel = uncompressed
        if method.fragments > 1:
            fragments = Fragments(self._params, method.fragments)
            self._upload_channel = fragments.channel(method.upload)
            self._difference_channel = fragments.channel(method.download)
        self._uploads_deltas = isinstance(method.upload, DeltaChannel)
        self._uploads_model_as_delta = self._uploads_deltas and method.sends == "model"

        # Trace the method once, to learn the shapes of what it sends and broadcasts.
        params = jax.eval_shape(lambda tree: tree, self._params)
        delta = jax.eval_shape(trees.zeros, self._params)
        number = jnp.ones(())
        work = Work(
            delta=delta,
            end=params,
            share=number,
            steps=jnp.ones((), jnp.int32),
            effective_steps=number,
            replacement=delta if task.takes_extra_steps else None,
            gradient=delta if method.needs_gradient else None,
            gradient_variance=number if method.needs_gradient else None,
            device=jnp.zeros((), jnp.int32),
            personal=task.start.personal,
            fragment=jnp.zeros((), jnp.int32),
        )
        self._message = jax.eval_shape(method.send, work, jax.eval_shape(method.init_memory, params))
        if self._uploads_deltas or method.fragments > 1:
            self.update_of(self._message)  # raises if there is nothing to compress
        self._shared = jax.eval_shape(lambda params: method.broadcast(method.init_server(params)), params)

    @property
    def downloads_differences(self) -> bool:
        """Whether a device that has a copy of the model downloads only a difference from that copy."""
        return self._difference_channel is not None

    def first_state(self, params: PyTree) -> DeviceState:
        """Return a `DeviceState` that holds the channels' initial states, the initial model and the first rate."""
        model = zeros_of(self._params)
        copy = params if self._difference_channel or self._uploads_model_as_delta else None
        rate = DeviceRate(*jnp.array([1, 0, jnp.inf])) if self._method.steering else None
        return DeviceState(
            up=self._upload_channel.init(self.zeros()), down=self._download_channel.init(model), copy=copy, rate=rate
        )

    def zeros(self) -> PyTree:
        """Return a message of zeros."""
        return zeros_of(self._message)

    def encode_download(
        self, latest: Snapshot, state: DeviceState, steps: Any, key: jax.Array
    ) -> tuple[Snapshot, DeviceState]:
        """Return the wire of a whole download for a job of so many steps, and the device's state once it is sent."""
        params, down = self._download_channel.encode(latest.params, state.down, key)
        wire = Snapshot(params, latest.stats, self._to_model_dtypes(latest.shared))
        if state.rate is None:
            return wire, state._replace(down=down)
        rate = jnp.minimum(latest.rate, state.rate.ceiling)
        return wire._replace(rate=rate), state._replace(
            down=down, rate=state.rate._replace(job=rate, steps=jnp.asarray(steps * self._method.fragments, rate.dtype))
        )

    def decode_download(self, wire: Snapshot) -> Snapshot:
        params = _cast(self._download_channel.decode(wire.params, zeros_of(self._params)), self._params)
        return wire._replace(params=params, shared=_cast(wire.shared, self._shared))

    def encode_difference(self, params: PyTree, copy: PyTree, key: jax.Array, fragment: Any = 0) -> PyTree:
        """Return the wire of `params - copy`, where `copy` is the model that the device last decoded.

        A job that will upload `fragment` downloads the one before it.
        """
        assert self._difference_channel
        difference = self._numbered(fragment - 1, trees.subtract(params, copy))
        return self._difference_channel.encode(difference, [None], key)[0]

    def _numbered(self, fragment: Any, message: PyTree) -> PyTree:
        return (fragment, message) if self._method.fragments > 1 else message

    def decode_difference(self, wire: PyTree, copy: PyTree) -> PyTree:
        assert self._difference_channel
        return trees.add(copy, self._difference_channel.decode(wire, trees.zeros(copy)))

    def compose(self, work: Work, memory: PyTree) -> PyTree:
        """Return the method's message for a job."""
        if work.replacement is not None and not self._sends_extra_work:
            # This method's `send` ignores the accepted extra update, which would be lost. So fold it into `delta`.
            work = work._replace(delta=trees.add(work.delta, work.replacement, 1 / work.share))
        return self._method.send(work, memory)

    def update_of(self, message: PyTree) -> PyTree:
        """Return the message's update: its first part with the model's shapes."""
        parts = trees.parts_like(message, self._params)
        if not parts:
            raise InputError("method: its transforms need a message that holds a model's shapes")
        return parts[0]

    def with_update(self, message: PyTree, update: PyTree) -> PyTree:
        """Return the message with its update replaced."""
        return _cast(trees.replace_parts(message, self._params, [update]), message)

    def encode_upload(
        self, message: PyTree, state: DeviceState, key: jax.Array, fragment: Any = 0
    ) -> tuple[PyTree, PyTree, Any]:
        """Return the wire, the upload channel's next state, and whether the message is finite."""
        finite = jnp.array(True)
        if self._uploads_model_as_delta:
            message = self.with_update(message, trees.subtract(self.update_of(message), state.copy))
        if self._method.upload:  # an encoding could hide a NaN
            finite = trees.all_finite(message)
            message = trees.zero_unless(finite, message)
        wire, up = self._upload_channel.encode(self._numbered(fragment, message), state.up, key)
        return wire, up, finite & trees.all_finite(wire)

    def decode_upload(self, wire: PyTree, copy: PyTree) -> PyTree:
        message = self._upload_channel.decode(wire, self.zeros())
        trees.require_shapes("method: what the upload channel decodes", message, self._message)
        if self._uploads_model_as_delta:
            message = self.with_update(message, trees.add(self.update_of(message), copy))
        return _cast(message, self._message)

    def encode_offer(self, offer: PyTree, key: jax.Array) -> PyTree:
        """Return the wire of an extra update that the server will judge.

        There is no error feedback, since the server may reject the whole offer.
        """
        if not self._uploads_deltas:
            return self._to_model_dtypes(offer)
        finite_offer = trees.zero_unless(trees.all_finite(offer), offer)
        return self._upload_channel.encode(finite_offer, self._upload_channel.init(zeros_of(offer)), key)[0]

    def decode_offer(self, wire: PyTree) -> PyTree:
        return self._upload_channel.decode(wire, trees.zeros(self._params)) if self._uploads_deltas else wire

    def _to_model_dtypes(self, message: PyTree) -> PyTree:
        """Cast each model-shaped part down to the model's dtypes, in which it travels. Sums stay in float32."""

        def narrow(leaf: jax.Array, param: jax.Array) -> jax.Array:
            if trees.is_float(leaf) and leaf.dtype.itemsize > param.dtype.itemsize:
                return leaf.astype(param.dtype)
            return leaf

        def convert(part: PyTree) -> PyTree:
            return jax.tree.map(narrow, part, self._params) if self._is_model(part) else part

        return jax.tree.map(convert, message, is_leaf=self._is_model)

    def count_bytes(self, wire: PyTree, channel: Channel | None) -> int:
        """Return the size of a wire. Without a channel, a message's scalars count as its header, which is free."""
        parts = jax.tree.leaves(wire, is_leaf=self._is_model)
        return trees.nbytes([part for part in parts if channel or getattr(part, "shape", None) != ()])

    def _is_model(self, part: PyTree) -> bool:
        return trees.is_like(part, self._params)


def zeros_of(shapes: PyTree) -> PyTree:
    """Return zeros with exactly the given shapes and dtypes."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def cast_like(tree: PyTree, old: PyTree) -> PyTree:
    """Return a method's new state in the dtypes of its old state. Raise `InputError` if a shape has changed."""
    trees.require_shapes("method: each array that it keeps from one step to the next", tree, old)
    return jax.tree.map(lambda leaf, was: jnp.asarray(leaf, jnp.result_type(was)), tree, old)


def _cast(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: jnp.asarray(leaf, model.dtype), tree, like)
