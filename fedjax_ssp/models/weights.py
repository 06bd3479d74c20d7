"""Reads a pretrained model's safetensors into our layout."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs import hub
from fedjax_ssp.inputs.paths import file_digest
from fedjax_ssp.models.blocks import IN_BLOCK, Shapes

HEAD = "lm_head.weight"  # of a language model: a row for each token
Arrays = dict[str, np.ndarray]
# Each file, with when it was changed.
_Files = tuple[tuple[Path, int], ...]


def read_encoder(model: str, family: str) -> tuple[Arrays, str]:
    """Return a BERT or GPT-2 model's weights, without the prefix of its task, and the files' digest."""
    return _encoder(_files(model), family)


def read_stacked(model: str, prefix: str, shapes: Shapes, keeps_bfloat16: bool) -> tuple[Arrays, str]:
    """Return exactly the weights in `shapes`, with the blocks stacked, and the files' digest."""
    return _stacked(_files(model), prefix, tuple(shapes.items()), keeps_bfloat16)


def as_ours(name: str, array: np.ndarray) -> np.ndarray:
    """Transpose a weight from PyTorch's layout, which has a layer's outputs first."""
    if array.ndim == 4:
        return array.transpose(2, 3, 1, 0)
    return array.T if IN_BLOCK.fullmatch(name) else array


def as_published(name: str, array: np.ndarray) -> np.ndarray:
    """Undo `as_ours`."""
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else as_ours(name, array)


def _files(model: str) -> _Files:
    return tuple((path, path.stat().st_mtime_ns) for path in hub.weight_files(model))


def _digest(files: _Files) -> str:
    first, *rest = (file_digest(path) for path, _ in files)
    return hashlib.sha256("".join([first, *rest]).encode()).hexdigest() if rest else first


def _tensors(files: _Files) -> Iterator[tuple[str, np.ndarray]]:
    for path, _ in files:
        with as_input_error(f"{path}: damaged; is it cut short?"), safetensors.safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


@functools.lru_cache(maxsize=1)
def _encoder(files: _Files, family: str) -> tuple[Arrays, str]:
    weights = {}
    for saved, array in _tensors(files):
        name = re.sub(r"^transformer\." if family == "gpt2" else r"^(bert|distilbert|roberta)\.", "", saved)
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        is_buffer = name.endswith((".attn.bias", ".attn.masked_bias", "_ids"))
        is_needed = re.match(r"(embeddings|encoder|transformer|wte|wpe|h|ln_f)\.", name) and not is_buffer
        if is_needed or (family, name) == ("gpt2", HEAD):
            is_transposed = family != "gpt2" and not name.startswith("embeddings.")
            weights[name] = np.ascontiguousarray(array.T if is_transposed else array, np.float32)
    return weights, _digest(files)


@functools.lru_cache(maxsize=1)
def _stacked(files: _Files, prefix: str, listed: tuple, keeps_bfloat16: bool) -> tuple[Arrays, str]:
    shapes, weights, folder = dict(listed), Arrays(), files[0][0].parent
    lacking = {name.replace("*", str(row)) for name in shapes for row in range(shapes[name][0] if "*" in name else 1)}
    for saved, array in _tensors(files):
        if (name := saved.removeprefix(prefix)) not in lacking:
            continue
        lacking.remove(name)
        found = IN_BLOCK.fullmatch(name)
        whole, row = (f"{found[1]}.*.{found[3]}", int(found[2])) if found else (name, ...)
        if whole not in weights:
            is_narrow = keeps_bfloat16 and array.dtype == jnp.bfloat16
            weights[whole] = np.empty(shapes[whole], array.dtype if is_narrow else np.float32)
        if as_ours(name, array).shape != weights[whole][row].shape:
            raise InputError(f"model.pretrained: in {folder}, the shape of {saved} does not fit config.json")
        weights[whole][row] = as_ours(name, array)
    if lacking:
        raise InputError(f"model.pretrained: the weights in {folder} lack {min(lacking)}, which config.json calls for")
    return weights, _digest(files)
