"""Packs a pytree of arrays into one row of bytes for each example, so that the engine moves it like any array.

A layout says how to undo that. It is plain JSON, to be saved with the model.
"""

import dataclasses
import functools
import math
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedjax_ssp.data.pixels import are_pixels
from fedjax_ssp.errors import InputError

Layout = dict[str, Any]


def is_record(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "_fields") or dataclasses.is_dataclass(value)


def is_tree(value: Any, other: Any) -> bool:
    """Return whether `value` is a pytree of arrays, and not a list of examples.

    A list of arrays could be either. The length of `other`, the inputs or labels beside it, decides.
    """
    if is_record(value):
        return True
    if not (isinstance(value, list | tuple) and value and all(is_record(item) or _has_rows(item) for item in value)):
        return False
    if isinstance(value, tuple) and len(value) <= 3:
        return True
    examples = len(other) if hasattr(other, "__len__") else None
    if is_record(other):
        examples = _examples(other)
    return len(value) != examples == _examples(value)


def _has_rows(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _examples(tree: Any) -> int | None:
    """Return the length of the tree's first leaf."""
    if branches := _branches(tree):
        return _examples(branches[1][0][1]) if branches[1] else None
    return len(tree) if hasattr(tree, "__len__") else None


def _branches(tree: Any) -> tuple[str, list[tuple[Any, Any]]] | None:
    """Return a node's kind and its children by key, or None for a leaf."""
    if isinstance(tree, Mapping):
        return "dict", sorted(tree.items(), key=lambda pair: str(pair[0]))
    if is_record(tree):
        names = getattr(tree, "_fields", None) or [field.name for field in dataclasses.fields(tree)]
        return "fields", [(name, getattr(tree, name)) for name in names]
    if tree is None:
        return "none", []
    if isinstance(tree, list | tuple) and tree and all(is_record(item) or _has_rows(item) for item in tree):
        return "list" if isinstance(tree, list) else "tuple", list(enumerate(tree))
    return None


def pack(
    origin: str, name: str, tree: Any, checked: Callable[[str, Any], np.ndarray], like: Layout | None = None
) -> tuple[np.ndarray, Layout]:
    """Return the rows of bytes and their layout.

    `checked(name, leaf)` makes an array of a leaf. A leaf takes the type that it has in `like`, if its numbers fit
    that.
    """
    leaves: dict[str, np.ndarray] = {}
    kinds = _kinds(like) if like else iter(())

    def visit(path: str, node: Any) -> Layout:
        if branches := _branches(node):
            return {
                "kind": branches[0],
                "parts": [[key, visit(f"{path}[{key!r}]", child)] for key, child in branches[1]],
            }
        leaves[path] = leaf = _narrowed(f"{origin}: {path}", checked(path, node), next(kinds, None), name == "x")
        return {"kind": leaf.dtype.name, "shape": list(leaf.shape[1:])}

    layout = visit(name, tree)
    if len({len(leaf) for leaf in leaves.values()}) != 1:
        lengths = ", ".join(f"{path} has {len(leaf)}" for path, leaf in list(leaves.items())[:8])
        raise InputError(f"{origin}: every array in {name} needs one entry an example, but {lengths or 'it has none'}")
    rows = [np.ascontiguousarray(leaf).reshape(len(leaf), -1).view(np.uint8) for leaf in leaves.values()]
    return np.concatenate(rows, axis=1), layout


def _kinds(layout: Layout) -> Iterator[str]:
    if "parts" not in layout:
        yield layout["kind"]
    for _, part in layout.get("parts", ()):
        yield from _kinds(part)


def _narrowed(where: str, leaf: np.ndarray, wanted: str | None, is_input: bool) -> np.ndarray:
    """Return the leaf in the type in which it is stored. Among the inputs, uint8 with several axes marks pixels."""
    if leaf.dtype.kind == "U":
        raise InputError(f"{where} must hold numbers, but holds text")
    if wanted and (wanted == "float32" or (leaf.astype(wanted) == leaf).all()):
        return leaf.astype(wanted, copy=False)
    if is_input and leaf.ndim > 2 and leaf.dtype.kind != "b":
        if are_pixels(leaf):
            return leaf.astype(np.uint8, copy=False)
    elif leaf.dtype.kind == "b" or leaf.dtype == np.uint8:
        return leaf
    if leaf.dtype.kind != "f" and not -(2**31) <= int(leaf.min()) <= int(leaf.max()) < 2**31:
        raise InputError(f"{where} holds a whole number too large for int32")
    return leaf.astype(np.float32 if leaf.dtype.kind == "f" else np.int32, copy=False)


def unpack(layout: Layout, rows: Any, scale_images: bool = False) -> Any:
    """Undo `pack`. Works on JAX arrays."""
    end = 0

    def build(node: Layout) -> Any:
        nonlocal end
        if "parts" in node:
            parts = {key: build(part) for key, part in node["parts"]}
            if node["kind"] == "fields":
                return _record_type(tuple(parts))(*parts.values())
            return {"dict": parts, "list": list(parts.values()), "tuple": tuple(parts.values())}.get(node["kind"])
        dtype, shape = np.dtype(node["kind"]), node["shape"]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        leaf = (rows[:, start:end] > 0 if dtype.kind == "b" else rows[:, start:end].view(dtype)).reshape(-1, *shape)
        return leaf.astype(np.float32) / 255 if scale_images and dtype == np.uint8 and len(shape) > 1 else leaf

    return build(layout)


@functools.cache
def _record_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Record", names)


def describe(layout: Layout | None) -> str:
    """Return the layout in words, for a message."""
    if layout is None:
        return "one array"
    if "parts" in layout:
        return "{" + ", ".join(f"{key}: {describe(part)}" for key, part in layout["parts"]) + "}"
    return f"{layout['kind']}{layout['shape']}"
