"""Sorts a model's arrays into shared, frozen and personal ones, and loads given values into them."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_ssp.config import ModelConfig
from fedjax_ssp.core.variables import FROZEN_STATISTICS, Tree, Variables, split_off
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.errors import InputError


def by_kind(variables: Variables, keys: ModelConfig, rules: Rules) -> Variables:
    """Apply `model.frozen`, `model.trainable` and `model.personal` to a new model's variables."""
    variables = _freeze(variables, keys.frozen, keys.trainable, rules)
    if rules.freezes_statistics:
        variables = _with_frozen_statistics(variables)
    return _with_personal(variables, keys.personal)


def with_values(variables: Variables, given: Any, key: str) -> Variables:
    """Return the variables with the given parameters, or whole collections, put in. `key` is the key to blame."""
    given = nnx.to_pure_dict(given) if isinstance(given, nnx.State) else given
    if not isinstance(given, Mapping):
        raise InputError(f"{key}: expected a nested dict of arrays, but got {type(given).__name__}")
    frozen = {"params": {name: part for name, part in variables.frozen.items() if name != FROZEN_STATISTICS}}
    kinds = {"params": variables.params}, variables.stats, frozen, variables.frozen.get(FROZEN_STATISTICS, {})
    parts = [flatten_dict(part) for part in (*kinds, {"params": variables.personal or {}})]
    for path, value in flatten_dict(given if "params" in given else {"params": given}).items():
        path = tuple(map(str, path))
        part = next((part for part in parts if path in part), None)
        if part is None:
            raise InputError(f"{key}: the model has no {'/'.join(path)}")
        if np.shape(value) != part[path].shape:
            raise InputError(f"{key}: {'/'.join(path)} has shape {np.shape(value)}, not {part[path].shape}")
        if np.iscomplexobj(value) and not np.iscomplexobj(part[path]):
            raise InputError(f"{key}: {'/'.join(path)} is complex, but the model's is {part[path].dtype}")
        # An array on the host stays there, since it may be too large for one accelerator.
        is_on_host = isinstance(part[path], np.ndarray) and not isinstance(value, jax.Array)
        part[path] = (np if is_on_host else jnp).asarray(value, part[path].dtype)
    params, stats, frozen, still, personal = map(unflatten_dict, parts)
    frozen = frozen.get("params", {}) | ({FROZEN_STATISTICS: still} if still else {})
    return Variables(params["params"], stats, frozen, personal.get("params"))


def _matching(params: Tree, key: str, pattern: str) -> set[tuple[str, ...]]:
    """Return the paths of the parameters that a pattern names. Refuse a pattern that names none."""
    paths = list(flatten_dict(params))
    matches = {path for path in paths if fnmatch.fnmatchcase("/".join(path) + "/", pattern.rstrip("/") + "/*")}
    if not matches:
        raise InputError(f"model.{key}: {pattern!r} matches none of {', '.join(map('/'.join, paths[:20]))}")
    return matches


def _with_personal(variables: Variables, patterns: Sequence[str]) -> Variables:
    """Move the parameters that `model.personal` names to `Variables.personal`. They never leave their device."""
    if not patterns:
        return variables
    paths = set().union(*(_matching(variables.params, "personal", pattern) for pattern in patterns))
    params, personal = split_off(variables.params, unflatten_dict(dict.fromkeys(sorted(paths), 0)))
    if not params:
        raise InputError("model.personal: leaves no weight for the devices to share. See compare --methods alone.")
    return variables._replace(params=params, personal=personal)


def _freeze(variables: Variables, frozen: Sequence[str], trainable: Sequence[str], rules: Rules) -> Variables:
    """Move the parameters that are not to be trained to `Variables.frozen`."""
    flat = flatten_dict(variables.params)
    matching = functools.partial(_matching, variables.params)
    trained = set().union(*(matching("trainable", pattern) for pattern in trainable)) if trainable else set(flat)
    trained = trained.difference(*(matching("frozen", pattern) for pattern in frozen))
    complex_names = sorted("/".join(path) for path in trained if jnp.iscomplexobj(flat[path]))
    if complex_names and rules.is_current:
        raise InputError(
            f"model: the parameter {complex_names[0]} is complex, and only real ones can be trained. Store its real "
            "and imaginary parts as two parameters, or name it in model.frozen."
        )
    trained = {path for path in trained if jnp.issubdtype(flat[path].dtype, jnp.floating)}
    if not trained:
        raise InputError("model.frozen: the model has no parameter left to train")
    params = {path: leaf for path, leaf in flat.items() if path in trained}
    rest = {path: leaf for path, leaf in flat.items() if path not in trained}
    return Variables(unflatten_dict(params), variables.stats, variables.frozen | unflatten_dict(rest))


def _with_frozen_statistics(variables: Variables) -> Variables:
    """Freeze the running statistics of frozen layers. A layer without parameters follows the module around it."""
    trained, frozen = list(flatten_dict(variables.params)), list(flatten_dict(variables.without_pretrained().frozen))

    def is_frozen(module: tuple[str, ...]) -> bool:
        if any(path[: len(module)] == module for path in trained):
            return False
        return any(path[: len(module)] == module for path in frozen) or is_frozen(module[:-1])

    flat = flatten_dict(variables.stats)
    still = {path: leaf for path, leaf in flat.items() if path[0] == "batch_stats" and is_frozen(path[1:-1])}
    if not still:
        return variables
    stats = unflatten_dict({path: leaf for path, leaf in flat.items() if path not in still})
    return Variables(variables.params, stats, variables.frozen | {FROZEN_STATISTICS: unflatten_dict(still)})
