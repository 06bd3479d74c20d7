"""Orthogonalised server steps (`method.orthogonalise`), as in the Muon optimiser (Jordan et al., 2024)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt, Transform
from fedjax_ssp.core.trees import PyTree
from fedjax_ssp.transforms import whitening
from fedjax_ssp.transforms.matrices import matrices_by_shape, orthogonalise_and_whiten, with_outputs_last

_ROUNDING = 1e-5  # of a sum of shares in float32


class OrthogonalisationState(NamedTuple):
    inner: PyTree  # the method's own state
    covariances: list[jax.Array | None]  # for whitening: one stack for each shape of matrix
    change: PyTree = None  # the sum of the steps that are not yet added to the model
    shares: Any = None  # the sum of their senders' shares


def orthogonalise(gain: Any, quorum: Any, boost: Any = None, output_axes: PyTree = None) -> Transform:
    """Return a transform that evens out the singular values of the server's step for each weight matrix.

    The server sums the method's steps over a round or a buffer, or else until their shares reach `quorum`. It then
    orthogonalises the sum (`matrices.py`), and adds it to the model. With a `boost`, the matrices are also whitened
    (`whitening.py`). `output_axes` is for matrices in another layout than Flax's.

    Muon does this to each gradient. Here it is done to a sum over devices, so that no single device's skew is
    amplified.
    """

    def wrap(method: Method) -> Method:
        applies_in_groups = method.pace.rounds or method.pace.buffer is not None

        def init_server(params: PyTree) -> OrthogonalisationState:
            covariances = [
                jnp.zeros((len(indices), rows, rows)) if boost is not None and rows <= whitening.MAX_INPUTS else None
                for (rows, _), indices in matrices_by_shape(with_outputs_last(params, output_axes)).items()
            ]
            state = OrthogonalisationState(method.init_server(params), covariances)
            return state if applies_in_groups else state._replace(change=trees.zeros(params), shares=jnp.zeros(()))

        def receive(message: PyTree, memory: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
            summand, memory = method.receive(message, memory, receipt)
            return (summand, None if applies_in_groups else receipt.share), memory

        def apply(
            params: PyTree, state: OrthogonalisationState, total: PyTree
        ) -> tuple[PyTree, OrthogonalisationState]:
            summands, shares = total
            change, inner = _change_of(method, params, state.inner, summands)
            if applies_in_groups:
                return add_to_model(params, OrthogonalisationState(inner, state.covariances), change)
            state = OrthogonalisationState(
                inner, state.covariances, trees.add(state.change, change), state.shares + shares
            )
            emptied = state._replace(change=trees.zeros(change), shares=0 * state.shares)
            is_due = state.shares >= quorum * (1 - _ROUNDING)
            return jax.lax.cond(is_due, lambda: add_to_model(params, emptied, state.change), lambda: (params, state))

        return method._replace(
            init_server=init_server,
            broadcast=lambda state: method.broadcast(state.inner),
            metrics=lambda state: method.metrics(state.inner),
            receive=receive,
            apply=apply,
        )

    def add_to_model(
        params: PyTree, state: OrthogonalisationState, change: PyTree
    ) -> tuple[PyTree, OrthogonalisationState]:
        change = with_outputs_last(change, output_axes)
        step, covariances = orthogonalise_and_whiten(change, gain, state.covariances, boost)
        step = with_outputs_last(step, output_axes, undo=True)
        return trees.add(params, step), state._replace(covariances=covariances)

    return Transform("orthogonalisation", wrap, key="method.orthogonalise")


def _change_of(method: Method, params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
    """Return what the method would add to the model, and the method's next state.

    `after - before` holds the model's rounding errors, which the iteration would amplify 500 times. Most methods add
    the same step to a model of zeros, so that more precise step is used wherever the two agree.
    """

    def more_precise(before: jax.Array, after: jax.Array, from_zero: jax.Array) -> jax.Array:
        rounding = 2 * jnp.finfo(before.dtype).eps * jnp.maximum(jnp.abs(before), jnp.abs(after))
        return jnp.where(jnp.abs(after - before - from_zero) <= rounding, from_zero, after - before)

    wide = jax.tree.map(trees.widen, params)
    moved, next_state = method.apply(wide, state, total)
    return jax.tree.map(more_precise, wide, moved, method.apply(trees.zeros(wide), state, total)[0]), next_state
