"""Mixed precision for any model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_ssp.core.rewriting import rewritten, sums_nothing


def with_bfloat16_products(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its matrix products and convolutions, and their gradients, take bfloat16. All between them stays float32."""
    return rewritten(function, _narrower_form)


def _narrower_form(equation: Any) -> Callable[..., jax.Array] | None:
    is_product = equation.primitive.name in ("dot_general", "conv_general_dilated")
    if not is_product or any(one.aval.dtype != jnp.float32 for one in (*equation.invars, *equation.outvars)):
        return None
    if equation.primitive.name == "dot_general" and sums_nothing(equation):
        return None  # an outer product gains nothing, and often makes position codes, which need their digits
    options = equation.params | {"precision": None, "preferred_element_type": None}

    def product(*factors: jax.Array) -> jax.Array:
        return equation.primitive.bind(*(one.astype(jnp.bfloat16) for one in factors), **options).astype(jnp.float32)

    return product
