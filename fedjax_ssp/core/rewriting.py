"""Replaces operations in the jaxpr of a function whose source we cannot edit, such as a user's model."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

# equation -> a function of the equation's inputs to call instead, or None to keep the equation
Rule = Callable[[Any], Callable[..., jax.Array] | None]


def rewritten(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """Return `function` with the rule applied to each of its equations.

    The rule reaches into jitted functions, rematerialised functions and scans, but not into custom gradients.
    """

    def with_rule(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = core.jaxpr_as_fun(_rewrite(closed, rule))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return with_rule


def sums_nothing(product: Any) -> bool:
    """Return whether a `dot_general` equation is an outer product: every axis that it contracts has length 1."""
    (summed, _), _ = product.params["dimension_numbers"]
    return all(product.invars[0].aval.shape[axis] == 1 for axis in summed)


def _rewrite(closed: Any, rule: Rule) -> Any:
    equations = []
    for equation in closed.jaxpr.eqns:
        if replacement := rule(equation):
            inputs = [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in equation.invars]
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*inputs).eqns
            equation = call.replace(invars=equation.invars, outvars=equation.outvars)
        elif equation.primitive.name in ("jit", "scan"):
            equation = equation.replace(params=equation.params | {"jaxpr": _rewrite(equation.params["jaxpr"], rule)})
        elif equation.primitive.name in ("checkpoint", "remat2"):
            inner = _rewrite(core.ClosedJaxpr(equation.params["jaxpr"], ()), rule)
            equation = equation.replace(params=equation.params | {"jaxpr": inner.jaxpr})
        equations.append(equation)
    return core.ClosedJaxpr(closed.jaxpr.replace(eqns=equations), closed.consts)
