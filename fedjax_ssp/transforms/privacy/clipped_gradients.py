"""The sum of the examples' gradients, each clipped by itself.

One example's gradient of a dense layer is an outer product. Its length is that of its two factors, and the clipped sum
is one matrix product, so it is never formed (Goodfellow, 2015). Such products are found in the traced gradient, which
makes this work for any model. Every other gradient is computed whole.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from fedjax_ssp.core import trees
from fedjax_ssp.core.rewriting import sums_nothing
from fedjax_ssp.core.trees import PyTree


class _Leaf(NamedTuple):
    """It is the outer product of the factors in this shape, with its axes in this order."""

    factors: list[Any]
    shape: tuple[int, ...]
    axes: tuple[int, ...]


class ClippedGradients:
    def __init__(self, loss: Callable[[PyTree, Any], jax.Array], params: PyTree, example: Any) -> None:
        """`loss(params, example)` is that of one example."""
        traced = jax.make_jaxpr(lambda example: jax.grad(loss)(params, example))(example)
        made_by = {variable: equation for equation in traced.jaxpr.eqns for variable in equation.outvars}
        self._leaves, self._structure = (
            [_factored(one, made_by) for one in traced.jaxpr.outvars],
            jax.tree.structure(params),
        )
        factors = [factor for leaf in self._leaves for factor in leaf.factors]
        self._factors = core.jaxpr_as_fun(core.ClosedJaxpr(traced.jaxpr.replace(outvars=factors), traced.consts))
        self.numbers_an_example = sum(math.prod(factor.aval.shape) for factor in factors)

    def sum(self, examples: Any, counts: jax.Array, clip: Any) -> PyTree:
        """An example whose gradient is not finite counts as zero, or it alone would show in the sum."""
        computed = (
            trees.widen(one).reshape(len(one), -1) for one in jax.vmap(self._factors)(*jax.tree.leaves(examples))
        )
        factors = [[next(computed) for _ in leaf.factors] for leaf in self._leaves]
        lengths = jnp.sqrt(sum(math.prod(map(_squared_lengths, own)) for own in factors))
        counts = (counts & jnp.isfinite(lengths))[:, None]
        weights = jnp.where(counts, clip / jnp.maximum(lengths, clip)[:, None], 0)

        def total(leaf: _Leaf, own: list[jax.Array]) -> jax.Array:
            first, *second = (jnp.where(counts, one, 0) for one in own)
            # At an accelerator's default precision, rounding could take a gradient past its clip.
            clipped = weights * first
            whole = jnp.matmul(clipped.T, second[0], precision="highest") if second else clipped.sum(axis=0)
            return whole.reshape(leaf.shape).transpose(leaf.axes)

        return jax.tree.unflatten(self._structure, map(total, self._leaves, factors))


def _squared_lengths(rows: jax.Array) -> jax.Array:
    """Never too low: a square that underflows may belong to a factor whose partner is huge."""
    return jnp.sum(rows * rows, axis=1) + rows.shape[1] * jnp.finfo(rows.dtype).tiny


def _factored(variable: Any, made_by: dict[Any, Any]) -> _Leaf:
    def maker(variable: Any, name: str) -> Any:
        equation = made_by.get(variable) if isinstance(variable, core.Var) else None
        return equation if equation and equation.primitive.name == name else None

    axes = tuple(range(variable.aval.ndim))
    if transpose := maker(variable, "transpose"):
        variable, axes = transpose.invars[0], transpose.params["permutation"]
    if product := maker(variable, "dot_general"):
        _, (batched, _) = product.params["dimension_numbers"]
        if not batched and sums_nothing(product):
            return _Leaf(list(product.invars), variable.aval.shape, axes)
    return _Leaf([variable], variable.aval.shape, axes)
