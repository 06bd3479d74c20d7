"""The precision of a model's matrix products and convolutions.

JAX's default for float32 arrays is bfloat16 on a TPU and TF32 on a GPU, so each use of a model states what it needs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core.rewriting import rewritten, sums_nothing


def full_precision() -> Any:
    """Return a context in which products keep every digit of float32. It is for predictions and scores."""
    return jax.default_matmul_precision("highest")


def training_precision() -> Any:
    """Return a context in which products use TF32 on a GPU and three bfloat16 passes on a TPU.

    A precision that the user has set in JAX's config takes priority.
    """
    return jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "high")


def with_bfloat16_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with products that take bfloat16 and return float32, in its gradient too."""
    return rewritten(function, _differentiable_bfloat16_form)


def for_comparing(function: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """Return `function` with products that are exact to about five digits, and still use an accelerator's matrix units.

    Each float32 product becomes three of bfloat16. A CPU keeps float32, and so does a user who has asked for "highest".
    """
    if platform == "cpu" or jax.config.values["jax_default_matmul_precision"] in ("highest", "float32"):
        return function
    return rewritten(function, _three_pass_form)


def _three_pass_form(equation: Any) -> Callable[..., jax.Array] | None:
    narrow_product = _bfloat16_form(equation)
    if narrow_product is None:
        return None

    def halves(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A compiler may drop a cast to bfloat16 and back, but never this.
        high = jax.lax.reduce_precision(factor, exponent_bits=8, mantissa_bits=7)
        return high, factor - high

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        (left_high, left_low), (right_high, right_low) = halves(left), halves(right)
        corrections = narrow_product(left_low, right_high) + narrow_product(left_high, right_low)
        return narrow_product(left_high, right_high) + corrections

    return product


def _bfloat16_form(equation: Any) -> Callable[..., jax.Array] | None:
    """Return a replacement for a product that casts its factors to bfloat16, or None to keep the equation."""
    is_product = equation.primitive.name in ("dot_general", "conv_general_dilated")
    if not is_product or any(variable.aval.dtype != jnp.float32 for variable in (*equation.invars, *equation.outvars)):
        return None
    if equation.primitive.name == "dot_general" and sums_nothing(equation):
        return None  # an outer product gains nothing, and often makes positional encodings, which need float32
    # A result in bfloat16 would lose the small differences between large attention scores.
    options = equation.params | {"precision": None, "preferred_element_type": jnp.dtype(jnp.float32)}

    def product(*factors: jax.Array) -> jax.Array:
        return equation.primitive.bind(*(factor.astype(jnp.bfloat16) for factor in factors), **options)

    return product


def _differentiable_bfloat16_form(equation: Any) -> Callable[..., jax.Array] | None:
    """Return `_bfloat16_form` with a custom gradient.

    JAX's own gradient would multiply float32 by bfloat16, which is slow, and round the result to bfloat16.
    """
    narrow_product = _bfloat16_form(equation)
    if narrow_product is None:
        return None
    wide_product = functools.partial(equation.primitive.bind, **equation.params)

    def forward(*factors: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        narrow_factors = [factor.astype(jnp.bfloat16) for factor in factors]
        return narrow_product(*narrow_factors), narrow_factors

    def backward(narrow_factors: list[jax.Array], cotangent: jax.Array) -> tuple[jax.Array, ...]:
        _, pull_back = jax.vjp(wide_product, *(factor.astype(jnp.float32) for factor in narrow_factors))
        return pull_back(cotangent)

    product = jax.custom_vjp(narrow_product)
    product.defvjp(forward, rewritten(backward, _bfloat16_form))
    return product
