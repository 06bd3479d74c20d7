"""A model's arrays: as a whole, on a device at work, and on one between jobs. And a batch of examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_ssp.core.trees import PyTree

Tree = dict[str, Any]
# The key of a pretrained model's weights among the frozen ones. They are never saved or sent.
BASE = "<pretrained>"
# That of the running statistics of frozen layers, by collection.
STILL = "<statistics>"


class Batch(NamedTuple):
    x: Any
    y: Any
    counts: Any  # false for padding


class Variables(NamedTuple):
    """A model's arrays, by how training treats them."""

    params: Tree  # trained, and shared by all devices
    stats: Tree  # changed by the model itself, by collection, as BatchNorm's are
    frozen: Tree  # parameters that are not trained
    personal: Tree | None = None  # trained by each device for itself

    @property
    def trained(self) -> Tree:
        """All that a device's optimiser moves."""
        return joined(self.params, self.personal)

    @property
    def differs_by_device(self) -> bool:
        return self.personal is not None

    def moved_to(self, model: "Variables") -> "Variables":
        """With what the server's training has made of them."""
        return self._replace(params=model.params, stats=model.stats)

    def on(self, device: "DeviceState") -> "Variables":
        return self._replace(personal=device.personal)

    def on_all(self, states: "StatesOfAll") -> "Variables":
        """What differs by device gets a row for each."""
        return self._replace(personal=states(lambda state: state.personal))

    def with_personal_row(self, device: Any) -> "Variables":
        """Return the model of one device, where `personal` has a row for every device."""
        return self._replace(personal=jax.tree.map(lambda leaf: leaf[device], self.personal))

    def row(self, device: Any) -> "Variables":
        """Undo `on_all`."""
        return self._replace(personal=jax.tree.map(lambda leaf: leaf[device], self.personal))

    def without_base(self) -> "Variables":
        return self._replace(frozen={name: part for name, part in self.frozen.items() if name != BASE})

    def changing(self) -> "Variables":
        """What the server's training changes."""
        return Variables(self.params, self.stats, {})

    def collections(self) -> Tree:
        """The usual Flax layout: `{"params": ..., "batch_stats": ...}`."""
        frozen = {name: part for name, part in self.frozen.items() if name not in (BASE, STILL)}
        params = joined(self.trained, frozen)
        return {"params": params, **joined(self.stats, self.frozen.get(STILL))}

    def still_layers(self) -> set[tuple[str, ...]]:
        return {path[1:-1] for path in flatten_dict(self.frozen.get(STILL, {}))}


class TrainState(NamedTuple):
    """A model in local training. A device keeps the last one, to go on from it at the gate."""

    params: PyTree
    stats: PyTree
    opt_state: PyTree
    correction: PyTree  # added to every gradient
    updates: Any
    personal: PyTree = None

    @property
    def trained(self) -> Tree:
        return joined(self.params, self.personal)

    def with_trained(self, whole: Tree) -> "TrainState":
        params, personal = parted(whole, self.personal)
        return self._replace(params=params, personal=personal)

    def learnt(self, with_optimizer: bool) -> "DeviceState":
        """What can last beyond the job."""
        return DeviceState(optimizer=self.opt_state if with_optimizer else None, personal=self.personal)


class DeviceState(NamedTuple):
    """What lasts from one of a device's jobs to the next. It moves on when the update arrives, and never travels."""

    up: PyTree = None  # of the upload's channel
    optimizer: PyTree = None
    personal: PyTree = None
    transforms: PyTree = None  # by name
    down: PyTree = None  # of the download's channel, on the server
    copy: PyTree = None  # on both sides: the model as the device last decoded it, if messages build on it

    def beginning(self, start: Variables, optimizer: PyTree) -> "DeviceState":
        return self._replace(optimizer=optimizer, personal=start.personal)

    def at_work(self, params: PyTree, stats: PyTree, correction: PyTree, updates: Any) -> TrainState:
        return TrainState(params, stats, self.optimizer, correction, updates, self.personal)

    def learnt(self) -> "DeviceState":
        """The part that training moves."""
        return DeviceState(optimizer=self.optimizer, personal=self.personal)

    def having(self, learnt: "DeviceState") -> "DeviceState":
        return self._replace(optimizer=learnt.optimizer, personal=learnt.personal)

    def on_device(self) -> "DeviceState":
        """What the device alone knows."""
        return self._replace(down=None, copy=None)

    def on_server(self) -> "DeviceState":
        return DeviceState(down=self.down, copy=self.copy)


# Given which part of a device's state, that part with a row for each device. None if they keep it to themselves.
StatesOfAll = Callable[[Callable[[DeviceState], PyTree]], PyTree]


def joined(tree: Tree, more: Tree | None) -> Tree:
    return tree if more is None else unflatten_dict(flatten_dict(tree) | flatten_dict(more))


def parted(whole: Tree, like: Tree | None) -> tuple[Tree, Tree | None]:
    """Undo `joined`, where `like` has the paths of the second part."""
    if like is None:
        return whole, None
    rest = flatten_dict(whole)
    part = {path: rest.pop(path) for path in flatten_dict(like)}
    return unflatten_dict(rest), unflatten_dict(part)
