"""Finds optax's optimisers and schedules by name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedjax_ssp.errors import InputError, suggest


@functools.cache
def _names_taking(module: Any, *parameters: str) -> list[str]:
    # Some optimisers, such as nadam, are partial applications of others.
    functions = inspect.getmembers(module, lambda member: isinstance(member, FunctionType | functools.partial))
    return [name for name, function in functions if set(parameters) & set(inspect.signature(function).parameters)]


def find_optimizer(key: str, name: str) -> Callable[..., optax.GradientTransformation]:
    """`key` is the config key to blame."""
    names = {found: module for module in (optax.contrib, optax) for found in _names_taking(module, "learning_rate")}
    known = [found for found in names if not found.startswith("scale_by")]
    if name not in known and (hasattr(optax, name) or hasattr(optax.contrib, name)):
        raise InputError(
            f"{key}: optax has {name!r}, but it is not an optimiser that takes a learning_rate, as this key needs."
        )
    if name not in known:
        raise InputError(f"{key}: optax has no optimiser {name!r}.{suggest(name, known)}")
    return getattr(names[name], name)


def make_optimizer(key: str, name: str, rate: Any, options: Mapping[str, Any]) -> optax.GradientTransformation:
    factory = find_optimizer(key, name)
    try:
        optimizer = factory(learning_rate=rate, **options)
        probe = jnp.ones(2)
        optimizer.update(probe, optimizer.init(probe), probe)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} = {name!r} with {key}_options = {dict(options)}: {error}") from error
    return optimizer


def first_step(optimizer: optax.GradientTransformation, params: Any) -> float:
    """Under a gradient of ones. For SGD and Adam alike, that is the learning rate."""
    zeros = optax.tree.zeros_like(params)
    updates, _ = optimizer.update(optax.tree.ones_like(params), optimizer.init(zeros), zeros)
    return float(optax.tree.norm(updates, ord="inf"))


def updates_within(optimizer: optax.GradientTransformation, params: Any, steps: int) -> bool:
    """Whether it moves the weights within so many steps."""
    ones = optax.tree.ones_like(params)

    def step(carry: tuple) -> tuple:
        updates, state = optimizer.update(ones, carry[1], ones)
        return carry[0] + 1, optax.tree.cast_like(state, carry[1]), optax.tree.norm(updates) != 0

    def has_moved() -> jax.Array:
        start: tuple = 0, optimizer.init(ones), False
        return jax.lax.while_loop(lambda carry: (carry[0] < steps) & ~carry[2], step, start)[2]

    return bool(jax.jit(has_moved)())


def decays_weights(optimizer: optax.GradientTransformation, params: Any) -> bool:
    ones = optax.tree.ones_like(params)
    return bool(optax.tree.norm(optimizer.update(optax.tree.zeros_like(params), optimizer.init(ones), ones)[0]))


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


def holds_its_rate(optimizer: optax.GradientTransformation, params: Any) -> bool:
    """In its state, as under `optax.inject_hyperparams`."""
    paths = jax.tree.leaves_with_path(jax.eval_shape(optimizer.init, params))
    return any("hyperparams['learning_rate']" in jax.tree_util.keystr(path) for path, _ in paths)


def make_schedule(key: str, name: str, rate: Any, options: Mapping[str, Any]) -> optax.Schedule:
    """`rate` is the schedule's peak or first value; a warm-up starts from zero."""
    known = _names_taking(optax.schedules, "init_value", "peak_value", "value")
    found = next((option for option in (name, f"{name}_schedule", f"{name}_decay_schedule") if option in known), None)
    if found is None and hasattr(optax.schedules, name):
        raise InputError(f"{key}: optax has {name!r}, but it takes no first or peak value, as this key needs.")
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
