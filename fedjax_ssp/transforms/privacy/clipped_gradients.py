"""Per-example gradient clipping for DP-SGD, without forming most per-example gradients.

One example's gradient of a dense layer is an outer product. Its norm is the product of its two factors' norms, and the
clipped sum is one matrix product (Goodfellow, 2015). Such products are found in the traced gradient, so this works for
any model. Every other gradient is computed whole.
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


class _FactoredLeaf(NamedTuple):
    """A leaf of the gradient: the outer product of `factors`, reshaped to `shape` and transposed by `axes`."""

    factors: list[Any]
    shape: tuple[int, ...]
    axes: tuple[int, ...]


class ClippedGradients:
    """Computes the sum of per-example gradients, each clipped by itself."""

    def __init__(self, loss: Callable[[PyTree, Any], jax.Array], params: PyTree, example: Any) -> None:
        """Trace the gradient of `loss(params, example)`, the loss of one example."""
        traced = jax.make_jaxpr(lambda example: jax.grad(loss)(params, example))(example)
        producers = {variable: equation for equation in traced.jaxpr.eqns for variable in equation.outvars}
        self._leaves = [_factored(variable, producers) for variable in traced.jaxpr.outvars]
        self._structure = jax.tree.structure(params)
        factors = [factor for leaf in self._leaves for factor in leaf.factors]
        self._factors = core.jaxpr_as_fun(core.ClosedJaxpr(traced.jaxpr.replace(outvars=factors), traced.consts))
        self.numbers_an_example = sum(math.prod(factor.aval.shape) for factor in factors)

    def sum(self, examples: Any, counts: jax.Array, clip: Any) -> PyTree:
        """Return the sum of the gradients, each clipped to the norm `clip`, of the examples for which `counts` is true.

        A gradient that is not finite counts as zero. Otherwise that one example would show in the sum.
        """
        computed = (
            trees.widen(factor).reshape(len(factor), -1)
            for factor in jax.vmap(self._factors)(*jax.tree.leaves(examples))
        )
        factors = [[next(computed) for _ in leaf.factors] for leaf in self._leaves]
        norms = jnp.sqrt(sum(math.prod(map(_squared_norms, leaf_factors)) for leaf_factors in factors))
        counts = (counts & jnp.isfinite(norms))[:, None]
        weights = jnp.where(counts, clip / jnp.maximum(norms, clip)[:, None], 0)

        def total(leaf: _FactoredLeaf, leaf_factors: list[jax.Array]) -> jax.Array:
            first, *second = (jnp.where(counts, factor, 0) for factor in leaf_factors)
            # At an accelerator's default precision, rounding could take a gradient past its clip.
            clipped = weights * first
            whole = jnp.matmul(clipped.T, second[0], precision="highest") if second else clipped.sum(axis=0)
            return whole.reshape(leaf.shape).transpose(leaf.axes)

        return jax.tree.unflatten(self._structure, map(total, self._leaves, factors))


def _squared_norms(rows: jax.Array) -> jax.Array:
    """Return an upper bound on each row's squared norm. A square may underflow while the other factor is huge."""
    return jnp.sum(rows * rows, axis=1) + rows.shape[1] * jnp.finfo(rows.dtype).tiny


def _factored(variable: Any, producers: dict[Any, Any]) -> _FactoredLeaf:
    """Return a gradient's leaf as two factors if it is an outer product, and else as one."""

    def producer(variable: Any, name: str) -> Any:
        equation = producers.get(variable) if isinstance(variable, core.Var) else None
        return equation if equation and equation.primitive.name == name else None

    axes = tuple(range(variable.aval.ndim))
    if transpose := producer(variable, "transpose"):
        variable, axes = transpose.invars[0], transpose.params["permutation"]
    if product := producer(variable, "dot_general"):
        _, (batched, _) = product.params["dimension_numbers"]
        if not batched and sums_nothing(product):
            return _FactoredLeaf(list(product.invars), variable.aval.shape, axes)
    return _FactoredLeaf([variable], variable.aval.shape, axes)
