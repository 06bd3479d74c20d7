"""Gives Flax NNX and Linen modules one functional form."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_ssp.core import trees
from fedjax_ssp.core.sharding import GivenSharding
from fedjax_ssp.core.variables import FROZEN_STATISTICS, Tree, Variables
from fedjax_ssp.errors import InputError
from fedjax_ssp.trainers.weights import TrainerModel


class Pretrained(NamedTuple):
    name: str
    digest: str  # of its weights, its config and, if the run reads text, its tokenizer


class Backbone(NamedTuple):
    """The parts of a model whose architecture this package implements."""

    model: Any  # a `Decoder`, `VisionTransformer` or `Transformer`
    weights: Callable[[Variables], Mapping[str, Any]]  # by their published names
    head: Callable[[Variables], jax.Array] | None  # of a model that labels each token: a row for each label


# (variables, inputs, a key in training or None in evaluation) -> (outputs, stats)
Apply = Callable[[Variables, jax.Array, jax.Array | None], tuple[jax.Array, Tree]]


class Network(NamedTuple):
    """A model as a pure function, with its initial variables."""

    start: Variables
    apply: Apply
    # variables -> a module of the user's kind that is ready to call
    bind: Callable[[Variables], Any]
    pretrained: Pretrained | None = None
    sown_losses: Sequence[str] = ()  # collections in which the module sows losses that training would ignore
    backbone: Backbone | None = None
    given_sharding: GivenSharding | None = None
    is_piecewise: bool = False  # whether it suits a `PiecewiseObjective`
    of_trainer: TrainerModel | None = None  # if the model is the user's own trainer's, and so cannot be applied


def make_network(module: Any, sample: Any, seed: int, weightless: bool = False) -> Network:
    if isinstance(module, nnx.Module):
        return _from_nnx(module)
    if isinstance(module, nn.Module):
        return _from_linen(module, sample, seed, weightless)
    raise InputError(f"model: expected a Flax NNX or Linen module, but got {type(module).__name__}")


def stand_in(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Return zeros that take no memory, for a model of which only the shapes are needed."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def require_room(size: int) -> None:
    """Refuse a model of so many bytes if it would take over a quarter of the memory."""
    if size > psutil.virtual_memory().total / 4:
        raise InputError(f"model: its {size / 2**30:,.0f} GiB are more than a quarter of this machine's memory")


class _FrozenBatchNorm(nnx.BatchNorm):
    def __call__(self, x: jax.Array, use_running_average: bool | None = None, **options: Any) -> jax.Array:
        return super().__call__(x, True, **options)


def _normalising_as_in_evaluation(layers: set[tuple[str, ...]]) -> Any:
    """Return a context in which these Linen BatchNorm layers use their running statistics, even in training."""

    def intercept(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        module = context.module
        if isinstance(module, nn.BatchNorm) and context.method_name == "__call__" and module.path in layers:
            object.__setattr__(module, "use_running_average", True)
            return call(*arguments[:1], **options | {"use_running_average": None})
        return call(*arguments, **options)

    return nn.intercept_methods(intercept) if layers else contextlib.nullcontext()


def _mode_arguments(module: Any, train: bool) -> dict[str, Any]:
    """Return the arguments that put the module in training or evaluation mode, however it spells them."""
    spellings = dict.fromkeys(("train", "training", "is_training"), train)
    spellings |= dict.fromkeys(("deterministic", "use_running_average"), not train)
    accepted = inspect.signature(type(module).__call__).parameters
    return {name: value for name, value in spellings.items() if name in accepted}


def _from_linen(module: nn.Module, sample: jax.Array, seed: int, weightless: bool) -> Network:
    @jax.jit
    def init(key: jax.Array, x: jax.Array) -> Tree:
        return dict(nn.unbox(module.init(key, x, **_mode_arguments(module, False))))

    shapes = init.eval_shape(jax.random.key(seed), sample)
    if weightless:
        stats = jax.tree.map(lambda leaf: stand_in(leaf.shape, leaf.dtype), shapes)
    else:
        require_room(trees.nbytes(shapes))
        stats = init(jax.random.key(seed), sample)
    params = stats.pop("params", {})
    stats.pop("intermediates", None)

    def apply(variables: Variables, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Tree]:
        # Flax derives every stream that is not named, such as "dropout", from "params".
        rngs = {"params": jax.random.key(0) if key is None else key}
        mode = _mode_arguments(module, key is not None)
        with _normalising_as_in_evaluation(variables.frozen_layers()):
            outputs, changed = module.apply(variables.collections(), x, rngs=rngs, mutable=list(stats), **mode)
        still = flatten_dict(variables.frozen.get(FROZEN_STATISTICS, {}))
        if still:
            changed = unflatten_dict({path: leaf for path, leaf in flatten_dict(changed).items() if path not in still})
        return outputs, dict(changed)

    sown = []
    if stats:
        # What a module sows grows with each call, so it is a record and not state.
        after = jax.eval_shape(apply, Variables(params, stats, {}), sample, None)[1]
        sown = [name for name in stats if len(jax.tree.leaves(after[name])) != len(jax.tree.leaves(stats[name]))]
        for name in sown:
            del stats[name]
    start, losses = Variables(params, stats, {}), [name for name in sown if "loss" in name]
    return Network(start, apply, lambda variables: module.bind(variables.collections()), sown_losses=losses)


def _is_sown(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Variable) and isinstance(leaf.get_value(), tuple)


def _from_nnx(module: nnx.Module) -> Network:
    graphs = {}
    for train in (True, False):
        clone = nnx.clone(module)
        if train:
            clone.train()
        else:
            clone.eval()
        graphs[train] = nnx.graphdef(clone)
    template = list(nnx.to_flat_state(nnx.state(module)))

    def flat_path(path: tuple, variable: Any) -> tuple[str, ...]:
        kind = "params" if isinstance(variable, nnx.Param) else "state"
        return ("batch_stats" if isinstance(variable, nnx.BatchStat) else kind, *map(str, path))

    def values(model: nnx.Module) -> Tree:
        entries = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
        return unflatten_dict(
            {flat_path(path, leaf): jnp.asarray(leaf[...]) for path, leaf in entries if not _is_sown(leaf)}
        )

    def build(variables: Variables, key: jax.Array | None) -> Any:
        flat, entries = flatten_dict(variables.collections()), []
        for number, (path, leaf) in enumerate(template):
            value: Any = () if _is_sown(leaf) else flat.get(flat_path(path, leaf), leaf[...])
            if isinstance(leaf, nnx.RngKey) and key is not None:
                value = jax.random.split(jax.random.fold_in(key, number), value.shape)
            entries.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
        return nnx.merge(graphs[key is not None], nnx.from_flat_state(entries), copy=True)

    def apply(variables: Variables, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Tree]:
        model, still = build(variables, key), variables.frozen_layers()
        if still:
            for path, layer in nnx.iter_modules(model):
                if type(layer) is nnx.BatchNorm and tuple(map(str, path)) in still:
                    object.__setattr__(layer, "__class__", _FrozenBatchNorm)
        arguments: dict[str, Any] = _mode_arguments(module, key is not None)
        if "rngs" in inspect.signature(type(module).__call__).parameters:
            arguments["rngs"] = nnx.Rngs(0 if key is None else jax.random.fold_in(key, len(template)))
        outputs = model(x, **arguments)
        changed = flatten_dict(values(model))
        return outputs, unflatten_dict({path: changed[path] for path in flatten_dict(variables.stats)})

    stats = values(module)
    return Network(Variables(stats.pop("params", {}), stats, {}), apply, lambda variables: build(variables, None))
