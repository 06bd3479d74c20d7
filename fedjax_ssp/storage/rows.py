"""Saves the per-device arrays of a checkpoint. They go to the disk row by row, since a copy would double the memory."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedjax_ssp.simulate.executor import Rows
from fedjax_ssp.simulate.hosts import is_first_host

# An array's name, shape and type.
Index = list[tuple[str, list[int], str]]


def write_rows(folder: Path, stores: Mapping[str, Rows]) -> Index:
    """Write each array as a file of raw values, named by its number in the index, and return the index."""
    index: Index = []
    try:
        if is_first_host():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        for store in stores.values():
            with ExitStack() as stack:
                paths = [folder / str(len(index) + number) for number in range(len(store.like))]
                files = [stack.enter_context(path.open("xb")) for path in paths] if is_first_host() else []
                for row in store.rows:
                    for file, leaf in zip(files, row.values(), strict=False):
                        file.write(leaf.tobytes())
            index += [(name, [store.length, *like.shape], like.dtype.name) for name, like in store.like.items()]
    finally:  # fetching is collective, so even a host that has failed must finish it
        for store in stores.values():
            for _ in store.rows:
                pass
    return index


def sync_rows(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("ab") as file:
            os.fsync(file.fileno())


def read_rows(folder: Path, index: Index) -> dict[str, Any]:
    return {
        name: np.fromfile(folder / str(number), np.uint8).view(jnp.dtype(dtype)).reshape(shape)
        for number, (name, shape, dtype) in enumerate(index)
    }
