"""Finds optax's optimisers and schedules by name."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedjax_ssp.errors import InputError, suggest


def _names_taking(module: Any, *parameters: str) -> list[str]:
    functions = inspect.getmembers(module, inspect.isfunction)
    return [name for name, function in functions if set(parameters) & set(inspect.signature(function).parameters)]


def make_optimizer(key: str, name: str, rate: Any, options: Mapping[str, Any]) -> optax.GradientTransformation:
    """`key` is the config key to blame."""
    known = [found for found in _names_taking(optax, "learning_rate") if not found.startswith("scale_by")]
    if name not in known:
        raise InputError(f"{key}: optax has no optimiser {name!r}.{suggest(name, known)}")
    try:
        optimizer = getattr(optax, name)(learning_rate=rate, **options)
        probe = jnp.ones(2)
        optimizer.update(probe, optimizer.init(probe), probe)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} = {name!r} with {key}_options = {dict(options)}: {error}") from error
    return optimizer


def momentum_of(optimizer: optax.GradientTransformation, params: Any) -> float:
    """Under a constant gradient, each step of SGD with momentum grows by that share of the last one's growth."""

    @jax.jit
    def first_steps() -> jax.Array:
        zeros = optax.tree.zeros_like(params, jnp.float32)
        state, sizes = optimizer.init(zeros), []
        for _ in range(3):
            updates, state = optimizer.update(optax.tree.ones_like(zeros), state, zeros)
            sizes.append(optax.tree.norm(updates))
        return jnp.array(sizes)

    first, second, third = first_steps().tolist()
    ratio = (third - second) / (second - first) if second > 1.001 * first else 0.0
    return ratio if 0 < ratio < 0.9995 else 0.0


def has_schedule(optimizer: optax.GradientTransformation, params: Any) -> bool:
    def is_schedule(node: Any) -> bool:
        return isinstance(node, optax.ScaleByScheduleState) or bool(getattr(node, "hyperparams_states", None))

    return any(map(is_schedule, jax.tree.leaves(jax.eval_shape(optimizer.init, params), is_leaf=is_schedule)))


def make_schedule(key: str, name: str, rate: Any, options: Mapping[str, Any]) -> optax.Schedule:
    """`rate` is the schedule's peak or first value; a warm-up starts from zero."""
    known = _names_taking(optax.schedules, "init_value", "peak_value", "value")
    found = next((option for option in (name, f"{name}_schedule", f"{name}_decay_schedule") if option in known), None)
    if found is None:
        raise InputError(f"{key}: optax has no schedule {name!r}.{suggest(name, known)}")
    factory = getattr(optax.schedules, found)
    parameters = inspect.signature(factory).parameters
    rates = {"init_value": 0.0 if "peak_value" in parameters else rate, "peak_value": rate, "value": rate}
    try:
        # A table in a schedule is keyed by step, and TOML has only text for that.
        given = {
            option: {int(step): item for step, item in value.items()} if isinstance(value, dict) else value
            for option, value in options.items()
        }
        schedule = factory(**{option: value for option, value in rates.items() if option in parameters} | given)
        schedule(0)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} = {name!r} with {key}_options = {dict(options)}: {error}") from error
    return schedule
