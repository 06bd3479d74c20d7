"""Builds a pretrained model, with LoRA adapters or for full fine-tuning, and gives it a head."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.config import Config, ModelConfig
from fedjax_ssp.core.variables import PRETRAINED, Tree, Variables
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.images.decoding import Preprocessing
from fedjax_ssp.data.sources.text.chat_templates import templates_of
from fedjax_ssp.data.sources.text.conventions import text_conventions
from fedjax_ssp.errors import InputError, as_input_error, suggest
from fedjax_ssp.inputs import hub
from fedjax_ssp.inputs.paths import file_digest
from fedjax_ssp.models.blocks import IN_BLOCK, Weights, unstacked
from fedjax_ssp.models.decoder import Decoder
from fedjax_ssp.models.network import Backbone, Network, Pretrained, stand_in
from fedjax_ssp.models.transformers import Transformer, mean_of_tokens, standardised
from fedjax_ssp.models.vit import VisionTransformer
from fedjax_ssp.models.weights import HEAD, Arrays, read_encoder, read_stacked
from fedjax_ssp.models.zoo import as_images

_HEAD_EPSILON = 1e-5
Architecture = Transformer | Decoder | VisionTransformer


def pretrained_network(config: Config, encoding: Encoding, weightless: bool = False) -> Network:
    """Return the model that `model.pretrained` names. Its base weights are frozen unless `model.tuning` is full."""
    keys = config.model
    name = keys.pretrained or ""
    predicts_tokens = config.data.task == "next_token"
    with as_input_error(f"model.pretrained: the config.json of {name} cannot be used"):
        settings = text_conventions(encoding.rules).model_config(name)
        model = _architecture(settings, keys.rematerialise)
    _refuse_misfits(config, model, encoding)
    base, digest = _read(config, model, encoding, weightless)
    features = _features_of(model, name, encoding)

    def apply(variables: Variables, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Tree]:
        weights = _weights_of(variables)
        if predicts_tokens:
            return _states(model, name, weights, x) @ token_head(variables).T, {}
        head = variables.collections()["params"]["head"]
        return features(weights, x) @ head["kernel"] + head["bias"], {}

    def token_head(variables: Variables) -> jax.Array:
        assert not isinstance(model, VisionTransformer)
        weights = _weights_of(variables)
        return weights[HEAD if HEAD in weights else model.embedding].astype(jnp.float32)

    params: Tree = unstacked(base) if keys.tuning == "full" else {}
    frozen: Tree = {} if params else {PRETRAINED: base}
    if keys.lora_rank and keys.tuning != "full":
        params["lora"] = _adapters(base, model, keys, np.random.default_rng(config.seed))
        if keys.tuning == "lora" and encoding.rules.freezes_lora_inputs:
            frozen["lora"] = {layer: {"a": pair.pop("a")} for layer, pair in params["lora"].items()}
    with as_input_error(f"model.pretrained: the weights of {name} do not fit its config.json, or its inputs the data"):
        width = jax.eval_shape(features, base, encoding.sample()).shape[-1]
    if not predicts_tokens:
        params["head"] = {"kernel": np.zeros((width, encoding.outputs)), "bias": np.zeros(encoding.outputs)}
    start = Variables(jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params), {}, frozen)
    return Network(
        start,
        apply,
        lambda variables: lambda x: apply(variables, x, None)[0],
        Pretrained(name, digest),
        backbone=Backbone(model, _weights_of, token_head if predicts_tokens else None),
    )


def _architecture(settings: Mapping[str, Any], rematerialise: bool) -> Architecture:
    if settings["model_type"] not in (*hub.DECODERS, *hub.VISION):
        return Transformer.from_config(settings)
    model = (Decoder if settings["model_type"] in hub.DECODERS else VisionTransformer)(settings, rematerialise)
    model.shapes()
    return model


def _refuse_misfits(config: Config, model: Architecture, encoding: Encoding) -> None:
    name, keys = config.model.pretrained, config.model
    if keys.tuning == "full" and isinstance(model, Transformer):
        raise InputError(f"model.tuning: full is for {', '.join((*hub.DECODERS, *hub.VISION))}, not {model.family}")
    if config.data.task == "next_token":
        if hub.family(name) not in ("gpt2", *hub.DECODERS):
            raise InputError("data.task: next_token needs a model of the Llama, Qwen or GPT-2 family")
        if not keys.lora_rank and keys.tuning != "full":
            raise InputError("model.lora_rank: at 0, next_token has nothing to train. See model.tuning.")
    if not isinstance(model, VisionTransformer) and encoding.input_shape[0] > model.max_tokens:
        raise InputError(f"data.max_tokens: {name} takes {model.max_tokens} tokens, not {encoding.input_shape[0]}")


def _read(config: Config, model: Architecture, encoding: Encoding, weightless: bool) -> tuple[Arrays, str]:
    """Return the weights, and a digest of all the files that decide what they mean."""
    name = config.model.pretrained or ""
    is_whole = encoding.rules.reads_whole_hub_model
    is_tied = hub.model_config(name).get("tie_word_embeddings", isinstance(model, Transformer))
    has_own_head = is_whole and config.data.task == "next_token" and not is_tied
    if isinstance(model, Transformer):
        base, digest = read_encoder(name, model.family)
        if has_own_head and HEAD not in base:
            raise InputError(f"model.pretrained: {name} has no {HEAD}, though its config.json says that it is not tied")
        base = {key: array for key, array in base.items() if key != HEAD or has_own_head}
    else:
        shapes = model.shapes()
        if has_own_head:
            shapes[HEAD] = shapes[Decoder.embedding]
        keeps_bfloat16 = config.local.precision == "bfloat16"
        if weightless:
            settings = hub.model_config(name)
            is_narrow = keeps_bfloat16 and settings.get("dtype", settings.get("torch_dtype")) == "bfloat16"
            dtype = jnp.bfloat16 if is_narrow and config.model.tuning != "full" else np.float32  # a cast would allocate
            return {key: stand_in(shape, dtype) for key, shape in shapes.items()}, ""
        base, digest = read_stacked(name, model.prefix, shapes, keeps_bfloat16)
    if not is_whole:
        return base, digest
    parts = [digest, file_digest(hub.model_file(name, "config.json"))]
    if encoding.text.column or encoding.form in ("text", "chat"):
        parts.append(file_digest(hub.model_file(name, "tokenizer.json")))
    if encoding.form == "chat":
        templates = text_conventions(encoding.rules).chat_format.TEMPLATES
        parts += templates_of(name, templates, "model.pretrained").values()
    if isinstance(model, VisionTransformer):
        parts.append(Preprocessing.of_model(name).digest_text())
    return base, hashlib.sha256("".join(parts).encode()).hexdigest()


def _weights_of(variables: Variables) -> Weights:
    """Return the base, trained and adapter weights together, by their published names."""
    params = variables.collections()["params"]
    adapters = {
        f"{layer}.lora_{side}": array for layer, pair in params.get("lora", {}).items() for side, array in pair.items()
    }
    trained = {name: array for name, array in params.items() if name not in ("lora", "head")}
    return variables.frozen.get(PRETRAINED, {}) | trained | adapters


def _states(model: Any, name: str, weights: Weights, x: jax.Array) -> jax.Array:
    if x.shape[1] > model.max_tokens:
        raise InputError(f"x: {name} takes {model.max_tokens} tokens, not {x.shape[1]}")
    return model.hidden_states(weights, x.astype(jnp.int32))


def _features_of(model: Architecture, name: str, encoding: Encoding) -> Callable[[Weights, jax.Array], jax.Array]:
    """Return the function that computes a new head's inputs."""

    def of_text(weights: Weights, x: jax.Array) -> jax.Array:
        states, for_each_token = _states(model, name, weights, x), bool(encoding.classes and encoding.label_shape)
        # Models differ a hundredfold in the size of their states, and one learning rate should suit them all.
        return standardised(states if for_each_token else mean_of_tokens(states, x), _HEAD_EPSILON)

    if not isinstance(model, VisionTransformer):
        return of_text
    how = Preprocessing.of_model(name)
    is_raw = (encoding.images.pixels or encoding.images.fractions) and encoding.arrays.mean is None

    def of_images(weights: Weights, x: jax.Array) -> jax.Array:
        x = as_images(x).astype(jnp.float32)
        x = jax.image.resize(x, (len(x), how.side, how.side, x.shape[3]), "bilinear")
        x = jnp.broadcast_to(x, (*x.shape[:3], model.channels))
        return model.features(weights, (x - jnp.array(how.mean)) / jnp.array(how.deviation) if is_raw else x)

    return of_images


def _adapters(base: Arrays, model: Architecture, keys: ModelConfig, rng: np.random.Generator) -> Tree:
    """Return a new LoRA pair for each target layer: `a` is random, and `b` is zero."""
    layers = {
        name.removesuffix(".weight"): array.shape
        for name, array in unstacked(base).items()
        if IN_BLOCK.fullmatch(name) and array.ndim == 2
    }
    targets = keys.lora_targets or model.usual_targets
    known = sorted({layer.rpartition(".")[2] for layer in layers})
    for target in targets:
        if not any(layer.endswith(f".{target}") for layer in layers):
            hint = suggest(target, known)
            raise InputError(f"model.lora_targets: no layer {target!r} among {', '.join(known)}.{hint}")

    def block_and_name(layer: str) -> tuple[int, str]:
        return int(IN_BLOCK.findall(layer)[0][1]), layer

    adapters = {}
    endings = tuple(f".{target}" for target in targets)
    for layer in sorted((layer for layer in layers if layer.endswith(endings)), key=block_and_name):
        inputs, outputs = layers[layer]
        a = rng.uniform(-1, 1, (inputs, keys.lora_rank)) / np.sqrt(inputs)
        adapters[layer] = {"a": a.astype(np.float32), "b": np.zeros((keys.lora_rank, outputs))}
    return adapters
