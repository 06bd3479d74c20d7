"""A frozen pretrained model with adapters and a head, and its export for PEFT."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp import hub
from fedjax_ssp.config import Config
from fedjax_ssp.core.variables import BASE, Tree, Variables
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.errors import InputError, blaming
from fedjax_ssp.models.network import Network, Pretrained
from fedjax_ssp.models.transformers import Transformer, mean_of_tokens, standardised
from fedjax_ssp.paths import file_digest

_HEAD_EPSILON = 1e-5
_HEAD = "lm_head.weight"  # of a GPT-2 model


def pretrained_network(config: Config, encoding: Encoding) -> Network:
    name, rank, predicts_tokens = (
        config.model.pretrained or "",
        config.model.lora_rank,
        config.data.task == "next_token",
    )
    with blaming(f"model.pretrained: the config.json of {name} cannot be used"):
        model = Transformer.from_config(hub.model_config(name))
    if encoding.input_shape[0] > model.max_tokens:
        raise InputError(f"data.max_tokens: {name} takes {model.max_tokens} tokens, not {encoding.input_shape[0]}")
    if predicts_tokens and (model.family != "gpt2" or not rank):
        raise InputError("data.task: next_token needs a model of the GPT-2 family, and a model.lora_rank above 0")
    path = hub.model_file(name, "model.safetensors")
    base, digest = read_weights(path, model.family)
    is_whole = encoding.rules.reads_whole_hub_model
    is_tied = not (is_whole and predicts_tokens) or hub.model_config(name).get("tie_word_embeddings", True)
    if not is_tied and _HEAD not in base:
        raise InputError(f"{path}: has no {_HEAD}, though its config.json says that the head is not tied")
    base = {key: array for key, array in base.items() if key != _HEAD or not is_tied}
    if is_whole:
        files = ["config.json", *["tokenizer.json"] * bool(encoding.text_column)]
        digests = [digest, *(file_digest(hub.model_file(name, file)) for file in files)]
        digest = hashlib.sha256("".join(digests).encode()).hexdigest()
    for_each_token = bool(encoding.classes and encoding.label_shape)

    def apply(variables: Variables, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Tree]:
        base, params, ids = variables.frozen[BASE], variables.collections()["params"], x.astype(jnp.int32)
        if ids.shape[1] > model.max_tokens:
            raise InputError(f"x: {name} takes {model.max_tokens} tokens, not {ids.shape[1]}")
        states = model.hidden_states(base, params.get("lora", {}), ids)
        if predicts_tokens:
            return states @ base["wte.weight" if is_tied else _HEAD].T, {}
        # Models differ a hundredfold in the size of their states, and one learning rate should suit them all.
        features = standardised(states if for_each_token else mean_of_tokens(states, ids), _HEAD_EPSILON)
        return features @ params["head"]["kernel"] + params["head"]["bias"], {}

    rng, params = np.random.default_rng(config.seed), dict[str, Any]()
    with blaming(f"{path}: does not fit its config.json"):
        ids = jax.ShapeDtypeStruct((1, 1), jnp.int32)
        width = jax.eval_shape(model.hidden_states, base, {}, ids).shape[-1]
    for layer in model.adapted_layers() if rank else ():
        a = rng.uniform(-1, 1, (width, rank)) / np.sqrt(width)
        b = np.zeros((rank, base[f"{layer}.weight"].shape[1]))
        params.setdefault("lora", {})[layer] = {"a": a, "b": b}
    if not predicts_tokens:
        params["head"] = {"kernel": np.zeros((width, encoding.outputs)), "bias": np.zeros(encoding.outputs)}
    start = Variables(jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), params), {}, {BASE: base})
    return Network(start, apply, lambda variables: lambda x: apply(variables, x, None)[0], Pretrained(name, digest))


def read_weights(path: Path, family: str) -> tuple[dict[str, np.ndarray], str]:
    """The encoder's weights without the prefix of the task that they were saved for, and the file's digest."""
    return _weights(path, path.stat().st_mtime_ns, family)


@functools.lru_cache(maxsize=1)
def _weights(path: Path, modified: int, family: str) -> tuple[dict[str, np.ndarray], str]:
    safetensors, weights = hub.extra_module("safetensors"), {}
    with blaming(f"{path}: damaged; is it cut short?"), safetensors.safe_open(path, "numpy") as file:
        for saved in file.keys():  # noqa: SIM118
            name = re.sub(r"^transformer\." if family == "gpt2" else r"^(bert|distilbert|roberta)\.", "", saved)
            name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
            is_buffer = name.endswith((".attn.bias", ".attn.masked_bias", "_ids"))
            is_needed = re.match(r"(embeddings|encoder|transformer|wte|wpe|h|ln_f)\.", name) and not is_buffer
            if is_needed or (family, name) == ("gpt2", _HEAD):
                array = file.get_tensor(saved).astype(np.float32, copy=False)
                is_transposed = family != "gpt2" and not name.startswith("embeddings.")
                weights[name] = np.ascontiguousarray(array.T) if is_transposed else array
    return weights, file_digest(path)


def export_adapter(name: str, params: Tree, classes: list[Any] | None, folder: Path) -> None:
    """Write the adapters as PEFT does, and the head as a `torch.nn.Linear` would be."""
    save, config = hub.extra_module("safetensors.numpy").save, hub.model_config(name)
    if "lora" not in params:
        raise InputError("model.lora_rank: was 0, so there is no adapter to export")

    def transposed(arrays: dict[str, Any]) -> bytes:
        return save({key: np.ascontiguousarray(np.asarray(array).T) for key, array in arrays.items()})

    is_language_model, rank = "head" not in params, next(iter(params["lora"].values()))["a"].shape[1]
    prefix = "base_model.model." + "transformer." * is_language_model
    adapters = {
        f"{prefix}{layer}.lora_{side.upper()}.weight": array
        for layer, pair in params["lora"].items()
        for side, array in pair.items()
    }
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if is_language_model else "FEATURE_EXTRACTION",
        "base_model_name_or_path": name,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({layer.rpartition(".")[2] for layer in params["lora"]}),
        "fan_in_fan_out": config["model_type"] == "gpt2",
    }
    files = {"adapter_model.safetensors": transposed(adapters), "adapter_config.json": _json(settings)}
    if not is_language_model:
        files["head.safetensors"] = transposed({"weight": params["head"]["kernel"], "bias": params["head"]["bias"]})
        files["classes.json"] = _json(classes)
    if taken := [file for file in files if (folder / file).exists() or (folder / file).is_symlink()]:
        raise InputError(f"{folder}: holds {taken[0]} already; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).write_bytes(content)


def _json(document: Any) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()
