"""The weights of the user's own trainer as a safetensors file, by their own names."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from fedjax_ssp.errors import RunError, as_input_error
from fedjax_ssp.storage.folder import writing
from fedjax_ssp.trainers.weights import Arrays, Weight


def write_weights(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write the file atomically."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.unlink(missing_ok=True)  # it could be a link
        try:
            safetensors.numpy.save_file({name: np.asarray(each, order="C") for name, each in arrays.items()}, partial)
        except safetensors.SafetensorError as error:
            raise RunError(f"{path}: cannot be written: {error}") from error
        partial.replace(path)


def read_weights(path: Path, weights: Sequence[Weight]) -> Arrays:
    """Return the arrays that are not tied. The library's own reader for NumPy knows no bfloat16."""
    with as_input_error(f"{path}: damaged"):
        stored = dict(safetensors.deserialize(path.read_bytes()))
        return {
            name: np.frombuffer(stored[name]["data"], jnp.dtype(dtype)).reshape(shape)
            for name, shape, dtype, role, *_ in weights
            if role != "tied"
        }
