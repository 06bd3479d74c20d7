"""What travels between a device and the server, through which channel, and how many bytes that is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Work
from fedjax_ssp.core.seams import Channel
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.errors import InputError
from fedjax_ssp.transforms.compression import difference_channel


class Snapshot(NamedTuple):
    """What a device downloads."""

    params: PyTree
    stats: PyTree
    shared: PyTree


class ChannelStates(NamedTuple):
    up: PyTree  # on the device
    down: PyTree  # on the server
    copy: PyTree = None  # on both sides: the model as the device last decoded it, if messages build on it


class Report(NamedTuple):
    """What the log is told about a message."""

    finite: Any  # 1, 0 or MALFORMED
    loss_latest: Any
    loss_copy: Any
    replaced: Any
    factor: Any = 1.0  # by which the server clipped it; the device reports only the rest


MALFORMED = -1


class Upload(NamedTuple):
    message: PyTree  # as the channel encoded it
    stats: PyTree
    report: Any  # a Report, as floats
    channels: Any  # the ChannelStates that hold once it has arrived; they do not travel


class Messages:
    """Built inside a traced function."""

    def __init__(self, task: Task, method: Method) -> None:
        self._method, self._params, self._narrows = method, task.start.params, not task.format_1_messages
        plain = Channel(lambda zeros: None, lambda message, state, key: (self.narrowed(message), None), _widened)
        self._up, self._down = method.upload or plain, method.download or plain
        self._difference = difference_channel(task.config.compression, self._params)
        self._compresses_uploads = task.config.compression.upload != "none"
        # A whole model would not survive compression, so only its change from the download is encoded.
        self._relative = method.sends == "model" and self._compresses_uploads

        params, change = (jax.eval_shape(convert, self._params) for convert in (lambda tree: tree, trees.zeros))
        number, count = jnp.ones(()), jnp.ones((), jnp.int32)
        extra, gradient = (change if task.takes_extra_steps else None), (change, number)
        work = Work(
            change, params, number, count, number, extra, *(gradient if method.needs_gradient else (None, None))
        )
        self._message = jax.eval_shape(method.send, work, jax.eval_shape(method.init_memory, params))
        if self._compresses_uploads:
            self.update_in(self._message)
        self._shared = jax.eval_shape(lambda params: method.broadcast(method.init_server(params)), params)
        self._sends_extra_work = task.sends_extra_work

    def first_states(self) -> ChannelStates:
        model = zeros_of(self._params)
        copy = model if self._difference or self._relative else None
        return ChannelStates(self._up.init(self.zeros()), self._down.init(model), copy)

    def zeros(self) -> PyTree:
        """Like what `Method.send` returns."""
        return zeros_of(self._message)

    def encode_download(self, latest: Snapshot, state: PyTree, key: jax.Array) -> tuple[Snapshot, PyTree]:
        wire, state = self._down.encode(latest.params, state, key)
        return Snapshot(wire, latest.stats, self.narrowed(latest.shared)), state

    def decode_download(self, wire: Snapshot) -> Snapshot:
        params = _widened(self._down.decode(wire.params, zeros_of(self._params)), self._params)
        return Snapshot(params, wire.stats, _widened(wire.shared, self._shared))

    def encode_difference(self, params: PyTree, copy: PyTree, key: jax.Array) -> PyTree:
        assert self._difference
        return self._difference.encode(trees.subtract(params, copy), [None], key)[0]

    def decode_difference(self, wire: PyTree, copy: PyTree) -> PyTree:
        assert self._difference
        return trees.add(copy, self._difference.decode(wire, trees.zeros(copy)))

    def compose(self, work: Work, memory: PyTree) -> PyTree:
        if work.replacement is not None and not self._sends_extra_work:
            # Or it would be counted as kept, and never reach the server.
            work = work._replace(delta=trees.add(work.delta, work.replacement, 1 / work.share))
        return self._method.send(work, memory)

    def update_in(self, message: PyTree) -> PyTree:
        if not (parts := trees.parts_like(message, self._params)[0]):
            raise InputError("method: clipping, compression and faults need a message that holds a model's shapes")
        return parts[0]

    def with_update(self, message: PyTree, update: PyTree) -> PyTree:
        return _widened(trees.parts_like(message, self._params)[1]([update]), message)

    def encode_upload(self, message: PyTree, channels: ChannelStates, key: jax.Array) -> tuple[PyTree, PyTree, Any]:
        """Return the wire, the upload channel's next state, and whether the message is finite."""
        finite = jnp.array(True)
        if self._relative:
            message = self.with_update(message, trees.subtract(self.update_in(message), channels.copy))
        if self._method.upload:  # an encoding could hide a NaN
            finite = trees.all_finite(message)
            message = trees.zero_unless(finite, message)
        wire, state = self._up.encode(message, channels.up, key)
        return wire, state, finite & trees.all_finite(wire)

    def decode_upload(self, wire: PyTree, copy: PyTree) -> PyTree:
        message = self._up.decode(wire, self.zeros())
        trees.require_shapes("method: what the upload channel decodes", message, self._message)
        if self._relative:
            message = self.with_update(message, trees.add(self.update_in(message), copy))
        return _widened(message, self._message)

    def encode_offer(self, offer: PyTree, key: jax.Array) -> PyTree:
        """What compression loses of it is not kept for later, since the server may reject the whole."""
        if not self._compresses_uploads:
            return self.narrowed(offer)
        return self._up.encode(trees.zero_unless(trees.all_finite(offer), offer), self._up.init(zeros_of(offer)), key)[
            0
        ]

    def decode_offer(self, wire: PyTree) -> PyTree:
        return self._up.decode(wire, trees.zeros(self._params)) if self._compresses_uploads else wire

    def narrowed(self, message: PyTree) -> PyTree:
        """Sums are taken in float32, but whatever has the model's shapes travels in the model's own types."""

        def narrow(leaf: jax.Array, param: jax.Array) -> jax.Array:
            return (
                leaf.astype(param.dtype)
                if trees.is_float(leaf) and leaf.dtype.itemsize > param.dtype.itemsize
                else leaf
            )

        def convert(part: PyTree) -> PyTree:
            return jax.tree.map(narrow, part, self._params) if self._narrows and self._is_model(part) else part

        return jax.tree.map(convert, message, is_leaf=self._is_model)

    def charge(self, wire: PyTree, channel: Channel | None) -> int:
        """The few loose numbers in a method's own message count as its header, which is free."""
        parts = jax.tree.leaves(wire, is_leaf=self._is_model)
        return trees.nbytes([part for part in parts if channel or getattr(part, "shape", None) != ()])

    def _is_model(self, part: PyTree) -> bool:
        return trees.is_like(part, self._params)


def zeros_of(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def _widened(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: jnp.asarray(leaf, model.dtype), tree, like)
