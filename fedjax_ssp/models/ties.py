"""Gives equal examples equal outputs.

A matrix product rounds a row differently depending on its place in the batch. Scores that rank examples, such as the
AUC and the C-index, would then order equal examples by chance instead of counting them as ties.
"""

from typing import Any

import jax
import numpy as np

from fedjax_ssp.data.hashing import row_hashes


def example_hashes(x: np.ndarray) -> np.ndarray:
    """Return a hash of each example's inputs."""
    if x.dtype.kind == "f":
        x = x + 0.0  # turns -0.0 into 0.0
    return row_hashes(x, None, {})


def first_equal_examples(hashes: np.ndarray) -> np.ndarray:
    """Return, for each example, the index of the first example with the same hash."""
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[groups]


def tied(outputs: Any, first_equal: np.ndarray) -> Any:
    """Return `outputs`, in which each example has the outputs of the first example that equals it."""
    if np.array_equal(first_equal, np.arange(len(first_equal))):
        return outputs  # they can be large, so avoid a copy
    return jax.tree.map(lambda leaf: leaf[first_equal], outputs)
