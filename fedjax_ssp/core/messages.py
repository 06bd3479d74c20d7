"""What travels between a device and the server, through which channel, and how many bytes that is."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Work
from fedjax_ssp.core.seams import ChangeChannel, Channel
from fedjax_ssp.core.task import Task
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.core.variables import DeviceState
from fedjax_ssp.errors import InputError


class Snapshot(NamedTuple):
    """What a device downloads."""

    params: PyTree
    stats: PyTree
    shared: PyTree


class Report(NamedTuple):
    """What the log is told about a message."""

    finite: Any  # 1, 0 or MALFORMED
    loss_latest: Any = 0.0
    loss_copy: Any = 0.0
    replaced: Any = 0.0
    train_loss: Any = math.nan  # the mean over the job's steps, if the sampler lets it be known
    factor: Any = 1.0  # by which the server scaled it

    def as_sent(self) -> jax.Array:
        """A device reports all but the factor."""
        return jnp.array(self[:-1], jnp.float32)


MALFORMED = -1


class Upload(NamedTuple):
    message: PyTree  # as the channel encoded it
    stats: PyTree
    report: Any  # a Report, as floats
    state: Any  # the DeviceState that holds once it has arrived


class Messages:
    """Built inside a traced function."""

    def __init__(self, task: Task, method: Method) -> None:
        self._method = method
        self._params = task.start.params
        plain = Channel(lambda zeros: None, lambda message, state, key: (self.narrowed(message), None), _widened)
        self._difference = method.download if isinstance(method.download, ChangeChannel) else None
        self._down = plain if self._difference else method.download or plain
        self._up = method.upload or plain
        self._uploads_changes = isinstance(method.upload, ChangeChannel)
        self._relative = method.sends == "model" and self._uploads_changes

        params, change = (jax.eval_shape(convert, self._params) for convert in (lambda tree: tree, trees.zeros))
        number, count = jnp.ones(()), jnp.ones((), jnp.int32)
        extra, gradient = (change if task.takes_extra_steps else None), (change, number)
        work = Work(
            change, params, number, count, number, extra, *(gradient if method.needs_gradient else (None, None))
        )
        self._message = jax.eval_shape(method.send, work, jax.eval_shape(method.init_memory, params))
        if self._uploads_changes:
            self.update_in(self._message)
        self._shared = jax.eval_shape(lambda params: method.broadcast(method.init_server(params)), params)
        self._sends_extra_work = task.sends_extra_work

    @property
    def downloads_differences(self) -> bool:
        return self._difference is not None

    def first_state(self) -> DeviceState:
        """Of the channels."""
        model = zeros_of(self._params)
        copy = model if self._difference or self._relative else None
        return DeviceState(up=self._up.init(self.zeros()), down=self._down.init(model), copy=copy)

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
            raise InputError("method: its transforms need a message that holds a model's shapes")
        return parts[0]

    def with_update(self, message: PyTree, update: PyTree) -> PyTree:
        return _widened(trees.parts_like(message, self._params)[1]([update]), message)

    def encode_upload(self, message: PyTree, state: DeviceState, key: jax.Array) -> tuple[PyTree, PyTree, Any]:
        """Return the wire, the upload channel's next state, and whether the message is finite."""
        finite = jnp.array(True)
        if self._relative:
            message = self.with_update(message, trees.subtract(self.update_in(message), state.copy))
        if self._method.upload:  # an encoding could hide a NaN
            finite = trees.all_finite(message)
            message = trees.zero_unless(finite, message)
        wire, up = self._up.encode(message, state.up, key)
        return wire, up, finite & trees.all_finite(wire)

    def decode_upload(self, wire: PyTree, copy: PyTree) -> PyTree:
        message = self._up.decode(wire, self.zeros())
        trees.require_shapes("method: what the upload channel decodes", message, self._message)
        if self._relative:
            message = self.with_update(message, trees.add(self.update_in(message), copy))
        return _widened(message, self._message)

    def encode_offer(self, offer: PyTree, key: jax.Array) -> PyTree:
        """What the channel loses of it is not kept for later, since the server may reject the whole."""
        if not self._uploads_changes:
            return self.narrowed(offer)
        sound = trees.zero_unless(trees.all_finite(offer), offer)
        return self._up.encode(sound, self._up.init(zeros_of(offer)), key)[0]

    def decode_offer(self, wire: PyTree) -> PyTree:
        return self._up.decode(wire, trees.zeros(self._params)) if self._uploads_changes else wire

    def narrowed(self, message: PyTree) -> PyTree:
        """Sums are taken in float32, but whatever has the model's shapes travels in the model's own types."""

        def narrow(leaf: jax.Array, param: jax.Array) -> jax.Array:
            return (
                leaf.astype(param.dtype)
                if trees.is_float(leaf) and leaf.dtype.itemsize > param.dtype.itemsize
                else leaf
            )

        def convert(part: PyTree) -> PyTree:
            return jax.tree.map(narrow, part, self._params) if self._is_model(part) else part

        return jax.tree.map(convert, message, is_leaf=self._is_model)

    def charge(self, wire: PyTree, channel: Channel | None) -> int:
        """The few loose numbers in a method's own message count as its header, which is free."""
        parts = jax.tree.leaves(wire, is_leaf=self._is_model)
        return trees.nbytes([part for part in parts if channel or getattr(part, "shape", None) != ()])

    def _is_model(self, part: PyTree) -> bool:
        return trees.is_like(part, self._params)


def zeros_of(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def typed_like(tree: PyTree, old: PyTree) -> PyTree:
    trees.require_shapes("method: each array that it keeps from one step to the next", tree, old)
    return jax.tree.map(lambda leaf, was: jnp.asarray(leaf, jnp.result_type(was)), tree, old)


def _widened(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: jnp.asarray(leaf, model.dtype), tree, like)
