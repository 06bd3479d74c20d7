"""Builds the module that `[model]` names."""

import inspect
from typing import Any

import jax
from flax import nnx

from fedjax_ssp.config import Config, ModelConfig
from fedjax_ssp.core.precision import full_precision, training_precision
from fedjax_ssp.core.variables import Tree, Variables
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.errors import InputError, as_input_error, suggest
from fedjax_ssp.inputs import plugins
from fedjax_ssp.models import from_scratch, zoo
from fedjax_ssp.models.formula import FormulaModel, Products
from fedjax_ssp.models.kinds import by_kind
from fedjax_ssp.models.network import Apply, Network, make_network
from fedjax_ssp.models.pretrained import pretrained_network

_NAMES = ("auto", "linear", "mlp", "table", "lenet", "resnet", "transformer", "vit", "char_transformer")
_FROM_SCRATCH = {"transformer": from_scratch.transformer, "vit": from_scratch.vit}


def build_network(config: Config, encoding: Encoding, module: Any = None, weightless: bool = False) -> Network:
    """Return the user's module, or else the model that the config names, as a `Network` with its first weights.

    If `weightless`, stand-ins take the place of those weights whose shapes are known without making or reading them.
    """
    if config.model.pretrained and module is not None:
        raise InputError("model.pretrained: is the model, so pass no module")
    if encoding.text.tokenizer:
        tokenizer = HubTokenizer.of(config)
        if not tokenizer or tokenizer.digest() != encoding.text.tokenizer:
            raise InputError(f"data.tokenizer: {config.data.tokenizer} is not the one that the run began with")
    if config.model.pretrained:
        network = pretrained_network(config, encoding, weightless)
    elif module is None and config.model.name in _FROM_SCRATCH:
        with as_input_error(f"model.name: {config.model.name} does not take examples of shape {encoding.input_shape}"):
            network = _FROM_SCRATCH[config.model.name](config.model, encoding, None if weightless else config.seed)
    else:
        network = _from_module(config, encoding, module, weightless)
    if config.model.rematerialise and not hasattr(network.backbone and network.backbone.model, "rematerialise"):
        raise InputError("model.rematerialise: is for the decoders and the ViTs. In your own module, use Flax's remat.")
    start = by_kind(network.start, config.model, encoding.rules)
    return network._replace(start=start, apply=_with_stated_precision(network.apply))


def _with_stated_precision(apply: Apply) -> Apply:
    """Wrap `apply`, so that evaluation multiplies in full precision and training in the training precision."""

    def with_precision(variables: Variables, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Tree]:
        with full_precision() if key is None else training_precision():
            return apply(variables, x, key)

    return with_precision


def require_known_model(config: ModelConfig) -> None:
    if config.name not in _NAMES and ":" not in config.name:
        hint = suggest(config.name, _NAMES)
        raise InputError(f"model.name: {config.name!r} is not {', '.join(_NAMES)} or package.module:factory.{hint}")


def _from_module(config: Config, encoding: Encoding, module: Any, weightless: bool) -> Network:
    sample = encoding.sample()
    shape = jax.tree.map(lambda leaf: leaf.shape[1:], sample)
    sequence = bool(encoding.classes and encoding.label_shape)
    if module is None and config.model.formula:
        module = FormulaModel(encoding.outputs, Products.of(config, encoding))
    if module is None:
        with as_input_error(f"model.name: {config.model.name} fails"):
            module = _build_module(config.model, shape, encoding.outputs, encoding.text.tokens, sequence, config.seed)
    with as_input_error(f"model: {type(module).__name__} does not take examples of shape {shape}"):
        network = make_network(module, sample, config.seed, weightless)
    return network._replace(is_piecewise=type(module) is zoo.ResNet and module.norm == "group")


def _build_module(
    config: ModelConfig, input_shape: tuple[int, ...], outputs: int, tokens: int | None, sequence: bool, seed: int
) -> Any:
    """Return a built-in module, or call the user's factory with the arguments that it asks for."""
    size = {name: value for name in ("depth", "width") if (value := getattr(config, name))}
    match config.name:
        case "linear":
            return zoo.Linear(outputs)
        case "mlp":
            return zoo.MLP(outputs, tuple(config.hidden))
        case "table":
            return zoo.TableModel(outputs)
        case "lenet":
            return zoo.LeNet(outputs)
        case "resnet":
            if config.depth and (config.depth < 8 or config.depth % 6 != 2):
                raise InputError(f"model.depth: a resnet has 6n + 2 layers (8, 14, 20, ...), not {config.depth}")
            return zoo.ResNet(outputs, norm=config.norm, **size)
        case "char_transformer":
            if tokens is None or len(input_shape) != 1:
                raise InputError("model.name: char_transformer needs text, or rows of whole-number codes")
            return zoo.CharTransformer(outputs, tokens, sequence, **size)
    require_known_model(config)
    factory = plugins.load(config.name, "model.name")
    offered = {"num_classes": outputs, "outputs": outputs, "input_shape": input_shape, "rngs": nnx.Rngs(seed)}
    try:
        wanted = inspect.signature(factory.__init__ if inspect.isclass(factory) else factory).parameters
        return factory(**{name: value for name, value in offered.items() if name in wanted} | config.options)
    except TypeError as error:
        raise InputError(
            f"model.name: cannot call {config.name}: {error}. A factory may ask for {', '.join(offered)}, "
            "and gets model.options."
        ) from error
