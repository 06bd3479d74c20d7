"""Orthogonalises and whitens the matrices of an update, as pure functions."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.spreading import spread
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.transforms import whitening

_NEWTON_SCHULZ_STEPS = 5
_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Muon's


def orthogonalise(update: PyTree, gain: Any = 1.0) -> PyTree:
    """Return the update with the singular values of each matrix evened out, as in the Muon optimiser.

    For a matrix `D = U S V^T`, five Newton-Schulz iterations give `O`, which is close to `U V^T`. The result is
    `gain * |D| * O / |O|`. All axes of a leaf but the last count as rows. Vectors and scalars stay as they are.
    `method.orthogonalise` does this to the server's steps.

    Args:
        update: A pytree of arrays, such as the sum of several devices' updates. The result is in at least float32.
        gain: A factor for the matrices.

    Example:
        >>> step = fs.orthogonalise({"kernel": jnp.diag(jnp.array([10.0, 1.0])), "bias": jnp.ones(2)})
        >>> jnp.diag(step["kernel"]).round().tolist(), step["bias"].tolist()
        ([7.0, 7.0], [1.0, 1.0])
    """
    update = jax.tree.map(trees.widen, update)
    return orthogonalise_and_whiten(update, gain, [None] * len(matrices_by_shape(update)), None)[0]


def orthogonalise_and_whiten(
    update: PyTree, gain: Any, covariances: Sequence[jax.Array | None], boost: Any
) -> tuple[PyTree, list[jax.Array | None]]:
    """Return the update as `orthogonalise` describes it, and the new covariances.

    `covariances` has a stack for each of `matrices_by_shape`, or None where the matrices are not to be whitened.
    """
    leaves, structure = jax.tree.flatten(update)
    by_shape = matrices_by_shape(update)
    stacks = [jnp.stack([leaves[index].reshape(shape) for index in indices]) for shape, indices in by_shape.items()]
    with jax.default_matmul_precision("highest"):
        results = spread(lambda pair: _matrix_steps(pair[0], pair[1], boost), [*zip(stacks, covariances, strict=True)])
    for indices, (steps, _) in zip(by_shape.values(), results, strict=True):
        for index, step in zip(indices, steps, strict=True):
            leaves[index] = gain * step.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves), [covariances for _, covariances in results]


def with_outputs_last(tree: PyTree, output_axes: PyTree, undo: bool = False) -> PyTree:
    """Return the leaves in Flax's layout. `output_axes` has the axis of each leaf's outputs, or is None for Flax's."""

    def moved(leaf: jax.Array, axis: int) -> jax.Array:
        return jnp.moveaxis(leaf, *((-1, axis) if undo else (axis, -1))) if leaf.ndim > 1 else leaf

    return tree if output_axes is None else jax.tree.map(moved, tree, output_axes)


def matrices_by_shape(tree: PyTree) -> dict[tuple[int, int], list[int]]:
    """Return the indices of the leaves that are matrices, grouped by shape.

    All axes but the last count as rows. A single row or column is not a matrix.
    """
    by_shape = defaultdict(list)
    for index, leaf in enumerate(jax.tree.leaves(tree)):
        if leaf.ndim > 1 and min(shape := (math.prod(leaf.shape[:-1]), leaf.shape[-1])) > 1:
            by_shape[shape].append(index)
    return by_shape


def _matrix_steps(changes: jax.Array, covariances: jax.Array | None, boost: Any) -> tuple[jax.Array, jax.Array | None]:
    """Return the orthogonalised and whitened steps for a stack of matrices, and their new covariances."""
    units, steps, norms = jax.vmap(_orthogonalised)(changes)
    if covariances is not None:
        covariances = jax.vmap(whitening.updated_covariance)(covariances, units).astype(covariances.dtype)
        # One at a time: on a CPU, a batch of factorisations waits for threads that other accelerators may all hold.
        steps = jax.lax.map(lambda pair: whitening.whitened(pair[0], pair[1], boost), (steps, covariances))
    return steps * norms[:, None, None], covariances


def _orthogonalised(change: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the change scaled to norm 1, its orthogonalised form at norm 1, and the change's norm."""
    largest = jnp.abs(change).max()  # divided out first, so that no square overflows or vanishes
    change = change / jnp.where(largest > 0, largest, 1)
    norm = jnp.linalg.norm(change)
    unit = change / jnp.maximum(norm, 1)
    step = _newton_schulz(unit) if len(unit) >= len(unit.T) else _newton_schulz(unit.T).T
    return unit, step / jnp.maximum(jnp.linalg.norm(step), 1e-30), norm * largest


def _newton_schulz(tall: jax.Array) -> jax.Array:
    """Return a nearly orthogonal form of a tall matrix. Each step is `X <- X Q`, with `Q` a polynomial in `X^T X`."""
    rows, columns = tall.shape
    identity = jnp.eye(columns, dtype=tall.dtype)

    def polynomial(gram: jax.Array) -> jax.Array:
        constant, linear, square = _COEFFICIENTS
        return constant * identity + linear * gram + square * (gram @ gram)

    if rows < 2 * columns:
        return jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, lambda _, x: x @ polynomial(x.T @ x), tall)

    # Iterate on the small Gram matrix, so that only two products involve the long side.
    def step(_: jax.Array, carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        gram, factor, product = carry
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        return gram, factor, product @ factor

    gram = tall.T @ tall
    first = polynomial(gram)
    return tall @ jax.lax.fori_loop(1, _NEWTON_SCHULZ_STEPS, step, (gram, first, first))[2]
