"""Writes a trained model as PEFT or `transformers` loads it."""

import filecmp
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fedjax_ssp.buckets.mirror import Layout, mirror_of, mirrored
from fedjax_ssp.core.variables import Tree, Variables
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.sources.images.decoding import Preprocessing
from fedjax_ssp.data.sources.text.chat_templates import TEMPLATE_FILES
from fedjax_ssp.data.sources.text.conventions import text_conventions
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs import hub
from fedjax_ssp.inputs.paths import Url
from fedjax_ssp.models.blocks import IN_BLOCK, unstacked
from fedjax_ssp.models.decoder import Decoder
from fedjax_ssp.models.network import Network
from fedjax_ssp.models.vit import VisionTransformer
from fedjax_ssp.models.weights import HEAD, as_published

# By name, the bytes of a file, or the arrays of a safetensors file.
Files = dict[str, bytes | dict[str, np.ndarray]]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *TEMPLATE_FILES.values())
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"


def for_peft(network: Network, variables: Variables, encoding: Encoding) -> Files:
    """Return the files of the LoRA adapters, and of a new head as a `torch.nn.Linear`."""
    params = variables.collections()["params"]
    if network.pretrained is None:
        raise InputError("export: the run has no model.pretrained, and so no adapter")
    if "lora" not in params:
        raise InputError("export: the run has no adapter, since model.lora_rank was 0 or model.tuning was full")
    assert network.backbone
    name = network.pretrained.name
    is_language_model = "head" not in params
    if hub.family(name) in hub.VISION:
        raise InputError("export: releases of transformers name a ViT's layers differently, so export it whole")
    prefix = "base_model.model." + (network.backbone.model.prefix if is_language_model else "")
    rank = next(iter(params["lora"].values()))["a"].shape[1]
    repository, revision = hub.split_revision(name)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if is_language_model else "FEATURE_EXTRACTION",
        "base_model_name_or_path": repository,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({IN_BLOCK.findall(layer)[0][2] for layer in params["lora"]}),
        "fan_in_fan_out": hub.family(name) == "gpt2",
    }
    adapters = {
        f"{prefix}{layer}.lora_{side.upper()}.weight": array.T
        for layer, pair in params["lora"].items()
        for side, array in pair.items()
    }
    files: Files = {"adapter_model.safetensors": adapters, "adapter_config.json": _json(settings)}
    if is_language_model:
        files["generation_config.json"] = _json(_generation_settings(name, encoding))
    else:
        files |= {"head.safetensors": _linear(params["head"], encoding), "classes.json": _json(encoding.classes)}
        files |= _class_weights(encoding)
    return files


def for_transformers(network: Network, variables: Variables, encoding: Encoding, tokenizer: str | None) -> Files:
    """Return the whole model's files in float32, with adapters merged. `tokenizer` names a model or a folder."""
    backbone = network.backbone
    is_language_model = bool(backbone and isinstance(backbone.model, Decoder) and backbone.head)
    if not backbone or not (is_language_model or isinstance(backbone.model, VisionTransformer)):
        raise InputError("export: transformers is for a ViT, and for a transformer, Llama or Qwen that predicts tokens")
    weights = _merged(
        {name: np.asarray(array, np.float32) for name, array in unstacked(backbone.weights(variables)).items()}
    )
    arrays = {
        backbone.model.prefix + name: as_published(name, array) for name, array in weights.items() if name != HEAD
    }
    settings = {name: value for name, value in backbone.model.config.items() if name not in ("torch_dtype", "auto_map")}
    settings["dtype"] = "float32"
    if backbone.head:
        head = np.asarray(backbone.head(variables))
        if len(head) != settings["vocab_size"]:
            raise InputError("export: the model's labels are not its own tokens, so it is no language model")
        settings["tie_word_embeddings"] = bool(network.pretrained) and HEAD not in weights
        if not settings["tie_word_embeddings"]:
            arrays[HEAD] = head
        files = _tokenizer_files(tokenizer, encoding)
        if not network.pretrained:
            settings |= {"architectures": ["LlamaForCausalLM"], "bos_token_id": None, "eos_token_id": None}
        if tokenizer:
            generation = _generation_settings(tokenizer, encoding)
            files["generation_config.json"] = _json(generation)
            settings["eos_token_id"] = generation.get("eos_token_id", settings.get("eos_token_id"))
    else:
        head_arrays = _linear(variables.collections()["params"]["head"], encoding)
        arrays |= {f"classifier.{name}": array for name, array in head_arrays.items()}
        labels = [str(label) for label in encoding.classes or range(encoding.outputs)]
        settings |= {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
        }
        settings["architectures"] = [f"{'ViT' if settings['model_type'] == 'vit' else 'Dinov2'}ForImageClassification"]
        files = {"preprocessor_config.json": _preprocessor(network, encoding)} | _class_weights(encoding)
    return files | {"model.safetensors": arrays, "config.json": _json(settings)}


def write_files(files: Files, place: Path | Url) -> None:
    """Write the files into a folder or a bucket. No file of the user's is replaced."""
    with mirrored(place, Layout(), only=files) as folder:
        _write_files(files, folder)


def _write_files(files: Files, folder: Path) -> None:
    """Write the files under a hidden name, then move them into the folder."""
    if folder.is_file():
        raise InputError(f"{folder}: is a file; choose another --out")
    present = [name for name in files if os.path.lexists(folder / name)]
    if len(present) == len(files):
        raise InputError(f"{folder}: holds {present[0]} already; choose another --out")
    staging = folder / f".{min(files)}.partial"
    try:
        shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
        staging.mkdir(parents=True)
        for name, content in files.items():
            _write(content, staging / name)
        for name in present:
            if mirror := mirror_of(folder):
                mirror.fetch(folder / name)
            # An equal file was moved there by this same export, before it was interrupted.
            if not (folder / name).is_file() or not filecmp.cmp(folder / name, staging / name, shallow=False):
                raise InputError(f"{folder}: holds {name} already; choose another --out")
        for name in files:
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"{folder}: cannot be written: {getattr(error, 'strerror', None) or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write(content: bytes | dict[str, np.ndarray], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        arrays = {key: np.ascontiguousarray(array) for key, array in content.items()}
        safetensors.numpy.save_file(arrays, path, {"format": "pt"})


def _merged(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add each LoRA adapter to its layer's weight, and remove the adapter."""
    for layer in [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]:
        change = weights.pop(f"{layer}.lora_a") @ weights.pop(f"{layer}.lora_b")
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + change
    return weights


def _linear(head: Tree, encoding: Encoding) -> dict[str, np.ndarray]:
    """Return the head as a `torch.nn.Linear` that gives the label's own units, or the logits of `probabilities`."""
    kernel = np.asarray(head["kernel"]) * np.asarray(encoding.labels.deviation, np.float32)
    bias = encoding.in_label_units(np.asarray(head["bias"]))
    if weights := encoding.class_weight_correction:
        bias = bias - np.log(weights, dtype=np.float32)
    return {"weight": kernel.T, "bias": bias}


def _class_weights(encoding: Encoding) -> Files:
    """Return the file with which to get the class that `predict` gives: the largest of probability times weight."""
    weights = encoding.class_weight_correction
    return {"class_weights.json": _json(weights)} if weights else {}


def _generation_settings(model: str, encoding: Encoding) -> dict[str, Any]:
    """Return the model's settings for generating, with every token at which our own `generate` stops."""
    settings = hub.read_settings(hub.optional_file(model, "generation_config.json"))
    if hub.optional_file(model, "tokenizer.json"):
        conventions = text_conventions(encoding.rules)
        tokenizer = conventions.tokenizer(model)
        ends = conventions.chat_format(tokenizer).ends if encoding.form == "chat" else tokenizer.ends
        if ends:
            settings["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    return settings


def _tokenizer_files(tokenizer: str | None, encoding: Encoding) -> Files:
    """Return the tokenizer's own files or, for a model of characters, equivalent ones."""
    if tokenizer:
        paths = {name: hub.optional_file(tokenizer, name) for name in _TOKENIZER_FILES}
        return {name: path.read_bytes() for name, path in paths.items() if path}
    if encoding.text.alphabet is None:
        return {}
    codes = {letter: code for code, letter in enumerate([f"<{_UNKNOWN}>", *encoding.text.alphabet])}
    # With no merges, byte-pair encoding gives a token a character.
    model = {"type": "BPE", "vocab": codes, "merges": [], "unk_token": f"<{_UNKNOWN}>"}
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"))
    whole = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}} | unused
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    return {"tokenizer.json": _json(whole), "tokenizer_config.json": _json(settings)}


def _preprocessor(network: Network, encoding: Encoding) -> bytes:
    if network.pretrained and encoding.arrays.mean is None:
        return hub.model_file(network.pretrained.name, Preprocessing.FILE).read_bytes()
    size = dict(
        zip(("height", "width"), [side // encoding.images.pool for side in encoding.input_shape[:2]], strict=False)
    )
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "size": size,
        "do_normalize": encoding.arrays.mean is not None,
    }
    return _json(settings | {"image_mean": encoding.arrays.mean, "image_std": encoding.arrays.deviation})


def _json(document: Any) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()
