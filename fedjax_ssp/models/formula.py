"""The saved model of a formula: a linear model of the products of a table's features and of its splines' pieces.

The arithmetic is written once, in ONNX's operators, which NumPy and JAX also carry out.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.errors import Declined
from fedjax_ssp.expressions.formula import Factor, Term

LAYER = "terms"
_MAX_PRODUCTS = 20_000

# (an operator's name, its inputs, its attributes) -> its output
Apply = Callable[..., Any]


def _operators(xp: Any) -> Apply:
    functions: dict[str, Apply] = {
        **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "MatMul": operator.matmul},
        **{"Min": xp.minimum, "Max": xp.maximum, "Gather": xp.take},
        "Concat": lambda *parts, axis: xp.concatenate(parts, axis),
        "Pad": lambda x, pads, value: xp.pad(x, np.reshape(pads, (2, -1)).T, constant_values=value),
    }
    return lambda name, *inputs, **attributes: functions[name](*inputs, **attributes)


with_numpy, _with_jax = _operators(np), _operators(jnp)


def spline_pieces(apply: Apply, x: Any, knots: Sequence[float], dtype: Any) -> Any:
    """Return the curved terms of a natural cubic spline in Harrell's basis, for a matrix `x` of one column.

    The straight line beyond the last knot is computed as one, since the usual difference of cubes loses its digits.
    """
    *_, last_but_one, last = knots
    starts, scale = np.array(knots[:-2]), (last - knots[0]) ** 2
    mixture = np.vstack([np.eye(len(starts)), (starts - last) / (last - last_but_one)]) / scale
    slopes = 3 * (last - starts) * (last_but_one - starts) / scale
    zero, end = np.array(0, dtype), np.array(last, dtype)
    inside = apply("Max", apply("Sub", apply("Min", x, end), np.array(knots[:-1], dtype)), zero)
    curves = apply("MatMul", apply("Mul", apply("Mul", inside, inside), inside), mixture.astype(dtype))
    return apply("Add", curves, apply("Mul", apply("Max", apply("Sub", x, end), zero), slopes.astype(dtype)))


class Products(NamedTuple):
    """The numbers that a formula's model weighs.

    They are made of a row's *inputs*: 1, its features, and the pieces of its splines. Each factor has a block of
    inputs: 1 and its levels, or 1, its standardised value and any pieces. A term has all the products of its factors'
    blocks, so the model does not depend on the reference levels, nor on how the fit has centred its terms.
    """

    splines: tuple[tuple[int, tuple[float, ...]], ...]  # the feature of each, and its knots in standardised units
    blocks: tuple[tuple[tuple[int, ...], ...], ...]  # for each term, and last for any offset

    @staticmethod
    def of(config: Config, encoding: Encoding) -> "Products":
        columns = encoding.tabular.columns or []
        *starts, features = itertools.accumulate((column.width for column in columns), initial=0)
        known = {column.name: place for place, column in enumerate(columns)}
        splines: dict[tuple[int, tuple[float, ...]], range] = {}

        def block(factor: Factor) -> tuple[int, ...]:
            if factor.column not in known:
                raise Declined(f"model.formula: the model has no column {factor.column}")
            place = known[factor.column]
            own = range(1 + starts[place], 1 + starts[place] + len(columns[place].categories or [None]))
            if not factor.knots:
                return (0, *own)
            centre, unit = encoding.scaling_of_columns[place]
            spline = starts[place], tuple((knot - centre) / unit for knot in factor.knots)
            first = 1 + features + sum(map(len, splines.values()))
            return (0, *own, *splines.setdefault(spline, range(first, first + len(factor.knots) - 2)))

        blocks = tuple(tuple(map(block, term)) for term in terms_with_offset(config))
        products = Products(tuple(splines), blocks)
        if sum(products.widths) > _MAX_PRODUCTS:
            raise Declined(f"model.formula: its interactions have over {_MAX_PRODUCTS:,} cells. Take fewer.")
        return products

    @property
    def widths(self) -> list[int]:
        """The number of each term's products."""
        return [math.prod(map(len, term)) for term in self.blocks]

    def values(self, apply: Apply, features: Any, dtype: Any = np.float32) -> Any:
        """Return the products of each row of features, term after term."""
        inputs = [apply("Pad", features, np.array([0, 1, 0, 0]), np.array(1, dtype))]
        for feature, knots in self.splines:
            inputs.append(spline_pieces(apply, apply("Gather", features, np.array([feature]), axis=1), knots, dtype))
        joined = apply("Concat", *inputs, axis=1)
        products = [places for term in self.blocks for places in itertools.product(*term)] or [(0,)]
        factors = np.array(list(itertools.zip_longest(*products, fillvalue=0)))
        return functools.reduce(
            functools.partial(apply, "Mul"), (apply("Gather", joined, places, axis=1) for places in factors)
        )


class FormulaModel(nn.Module):
    outputs: int
    products: Products

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name=LAYER)(self.products.values(_with_jax, x))


def terms_with_offset(config: Config) -> list[Term]:
    """Return the terms of a config's formula, and then any offset as one more."""
    formula, offset = config.expressions.formula, config.expressions.offset
    return [*(formula.terms if formula else ()), *([(Factor(offset.text, offset),)] if offset else [])]


def factor_name(factor: Factor, config: Config) -> str:
    """Return what a factor is called: a column as keys spell it, and anything derived as it was written."""
    is_column = not factor.knots and factor.column not in config.expressions.variables
    return factor.column if is_column else factor.written
