"""Finds a method by its name, and gives a built-in one the keys that it reads."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from fedjax_ssp import plugins
from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core.method import Method, chain
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.methods import METHODS, BuiltIn

MethodFactory = Callable[[MethodConfig], Method]
_EXTRA_WORK_KEYS = ("extra_scale", "extra_weight", "judge_examples")


def find_method(name: str) -> MethodFactory:
    if name in ("pooled", "alone"):
        raise InputError(f"method.name: {name} is no federated method; give it to compare --methods")
    if name == "newton":
        raise InputError("method.name: newton has no fleet and no clock, so only train and serve take it")
    return plugins.load(name, "method.name") if ":" in name else partial(get_method, _known(name))


def get_method(name: str, config: MethodConfig) -> Method:
    """Return a built-in method, to build on.

    Args:
        name: Such as `"nowait_ssp"` or `"fedavg"`. The defaults that `method.name` would bring are not applied.
        config: The `[method]` section, as your own method is given it.

    Example:
        >>> fs.get_method("ssp", fs.Config(method={"threshold": 3}).method).pace.threshold
        3
    """
    if not isinstance(config, MethodConfig):
        raise InputError(f"get_method: expected the method section of a config, but got {type(config).__name__}")

    def call(function: Callable[..., Any], *first: Any) -> Any:
        return function(*first, **{key: getattr(config, key) for key in _keys_of(function)})

    recipe = METHODS[_known(name)]
    method = call(recipe.variant, call(recipe.base)) if recipe.variant else call(recipe.base)
    return chain(method, *map(call, recipe.transforms))


def keys_read_by(recipe: BuiltIn) -> set[str]:
    """Beside those that every method reads."""
    keys = {key for one in (recipe.base, recipe.variant, *recipe.transforms) if one for key in _keys_of(one)}
    return keys | set(_EXTRA_WORK_KEYS if "max_extra_steps" in keys else ())


def _keys_of(function: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name in MethodConfig.model_fields]


def _known(name: str) -> str:
    if name not in METHODS:
        known = [*METHODS, *["newton"] * (name != "newton")]
        raise InputError(f"method.name: no method {name!r} among {', '.join(known)}.{suggest(name, known)}")
    return name
