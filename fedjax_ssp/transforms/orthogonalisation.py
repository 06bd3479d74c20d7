"""Orthogonalised updates: the server evens out the singular values of what it adds to each weight matrix.

The iteration and its coefficients are those of the Muon optimiser (Jordan et al., 2024), which applies it to each
gradient. Here it is applied to a sum over devices, so that no device's skew is amplified by itself.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt, Transform
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.transforms import whitening

_STEPS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
_ROUNDING = 1e-5  # of a sum of shares in float32


class Gathered(NamedTuple):
    inner: PyTree  # the method's own state
    covariances: list[jax.Array | None]  # for whitening: those of each shape of matrix, stacked
    change: PyTree = None  # not yet added to the model
    shares: Any = None


def orthogonalise(gain: Any, quorum: Any, boost: Any = None) -> Transform:
    """With a `boost`, the result is whitened too."""

    def wrap(method: Method) -> Method:
        goes_at_once = method.pace.rounds or method.pace.buffer is not None

        def init_server(params: PyTree) -> Gathered:
            covariances = [
                jnp.zeros((len(places), rows, rows)) if boost is not None and rows <= whitening.MAX_INPUTS else None
                for (rows, _), places in _matrices(params).items()
            ]
            state = Gathered(method.init_server(params), covariances)
            return state if goes_at_once else state._replace(change=trees.zeros(params), shares=jnp.zeros(()))

        def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
            summand, memory = method.receive(message, memory, receipt)
            return (summand, None if goes_at_once else receipt.share), memory

        def apply(params: PyTree, state: Gathered, total: PyTree) -> tuple[PyTree, Gathered]:
            change, inner = _change_of(method, params, state.inner, total[0])
            if goes_at_once:
                return added(params, Gathered(inner, state.covariances), change)
            state = Gathered(inner, state.covariances, trees.add(state.change, change), state.shares + total[1])
            emptied = state._replace(change=trees.zeros(change), shares=0 * state.shares)
            is_due = state.shares >= quorum * (1 - _ROUNDING)
            return jax.lax.cond(is_due, lambda: added(params, emptied, state.change), lambda: (params, state))

        return method._replace(
            init_server=init_server, broadcast=lambda state: method.broadcast(state.inner), receive=receive, apply=apply
        )

    def added(params: PyTree, state: Gathered, change: PyTree) -> tuple[PyTree, Gathered]:
        leaves, structure = jax.tree.flatten(change)
        covariances = []
        for (shape, places), old in zip(_matrices(change).items(), state.covariances, strict=True):
            stacked = jnp.stack([leaves[place].reshape(shape) for place in places])
            with jax.default_matmul_precision("highest"):
                steps, new = _steps(stacked, old, boost)
            covariances.append(new)
            for place, step in zip(places, steps, strict=True):
                leaves[place] = gain * step.reshape(leaves[place].shape)
        return trees.add(params, jax.tree.unflatten(structure, leaves)), state._replace(covariances=covariances)

    return Transform("orthogonalisation", wrap, key="method.orthogonalise")


def _change_of(method: Method, params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
    """What the method would add to the model, and its next state.

    Subtracting the model leaves its rounding errors, which the iteration would amplify 500 times. Most methods add the
    same to a model of zeros, so that is taken wherever the two agree.
    """

    def finer(before: jax.Array, after: jax.Array, from_zero: jax.Array) -> jax.Array:
        rounding = 2 * jnp.finfo(before.dtype).eps * jnp.maximum(jnp.abs(before), jnp.abs(after))
        return jnp.where(jnp.abs(after - before - from_zero) <= rounding, from_zero, after - before)

    wide = jax.tree.map(trees.widen, params)
    moved, next_state = method.apply(wide, state, total)
    return jax.tree.map(finer, wide, moved, method.apply(trees.zeros(wide), state, total)[0]), next_state


def _matrices(tree: PyTree) -> dict[tuple[int, int], list[int]]:
    """The leaves' places, by their shapes as all axes but the last, by the last. A single row or column is none."""
    by_shape = defaultdict(list)
    for place, leaf in enumerate(jax.tree.leaves(tree)):
        if leaf.ndim > 1 and min(shape := (math.prod(leaf.shape[:-1]), leaf.shape[-1])) > 1:
            by_shape[shape].append(place)
    return by_shape


def _steps(changes: jax.Array, covariances: jax.Array | None, boost: Any) -> tuple[jax.Array, jax.Array | None]:
    """For a stack of matrices."""
    units, steps, norms = jax.vmap(_evened_out)(changes)
    if covariances is not None:
        covariances = jax.vmap(whitening.observed)(covariances, units).astype(covariances.dtype)
        # One at a time: on a CPU, a batch of factorisations waits for threads that other accelerators may all hold.
        steps = jax.lax.map(lambda pair: whitening.whitened(pair[0], pair[1], boost), (steps, covariances))
    return steps * norms[:, None, None], covariances


def _evened_out(change: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the change and its orthogonalised form, both at norm 1, and its norm."""
    largest = jnp.abs(change).max()  # divided out first, so that no square overflows or vanishes
    change = change / jnp.where(largest > 0, largest, 1)
    norm = jnp.linalg.norm(change)
    unit = change / jnp.maximum(norm, 1)
    step = _newton_schulz(unit) if len(unit) >= len(unit.T) else _newton_schulz(unit.T).T
    return unit, step / jnp.maximum(jnp.linalg.norm(step), 1e-30), norm * largest


def _newton_schulz(tall: jax.Array) -> jax.Array:
    """Each step is `X <- X Q`, where `Q` is a polynomial in `X^T X`."""
    rows, columns = tall.shape
    identity = jnp.eye(columns, dtype=tall.dtype)

    def polynomial(gram: jax.Array) -> jax.Array:
        constant, linear, square = _COEFFICIENTS
        return constant * identity + linear * gram + square * (gram @ gram)

    if rows < 2 * columns:
        return jax.lax.fori_loop(0, _STEPS, lambda _, x: x @ polynomial(x.T @ x), tall)

    # The Gram matrix alone is iterated, so that the long side is met only twice.
    def step(_: jax.Array, carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        gram, factor, product = carry
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        return gram, factor, product @ factor

    first = polynomial(gram := tall.T @ tall)
    return tall @ jax.lax.fori_loop(1, _STEPS, step, (gram, first, first))[2]
