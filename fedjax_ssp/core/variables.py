"""A model's arrays, and a batch of examples."""

from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict, unflatten_dict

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


def joined(tree: Tree, more: Tree | None) -> Tree:
    return tree if more is None else unflatten_dict(flatten_dict(tree) | flatten_dict(more))


def parted(whole: Tree, like: Tree | None) -> tuple[Tree, Tree | None]:
    """Undo `joined`, where `like` has the paths of the second part."""
    if like is None:
        return whole, None
    rest = flatten_dict(whole)
    part = {path: rest.pop(path) for path in flatten_dict(like)}
    return unflatten_dict(rest), unflatten_dict(part)
