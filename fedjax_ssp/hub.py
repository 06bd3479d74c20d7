"""The files of a pretrained model or a tokenizer, from a folder or the Hugging Face hub. None of them is run."""

import functools
import importlib
import json
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import InputError, blaming, missing_extra

DECODERS, VISION = ("llama", "qwen2", "qwen3"), ("vit", "dinov2")
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "gpt2", *DECODERS, *VISION)
_KEY = "model.pretrained"


def extra_module(name: str, key: str = _KEY) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra(key, "pretrained") from error


def model_file(model: str, name: str, key: str = _KEY) -> Path:
    """`key` is the config key to blame."""
    if Path(model).is_absolute() or Path(model).is_dir():
        if not Path(model, name).is_file():
            raise InputError(f"{key}: {model} has no {name}")
        return Path(model, name)
    extra_module("huggingface_hub", key)
    if isinstance(found := _downloaded(model, name), Exception):
        with blaming(f"{key}: {model} is no folder, and its {name} cannot be fetched from the hub"):
            raise found
    return found


def optional_file(model: str, name: str) -> Path | None:
    try:
        return model_file(model, name)
    except InputError:
        return None


@functools.cache
def _downloaded(model: str, name: str) -> Path | Exception:
    """A failure is kept too, or the hub would be asked for an optional file again and again."""
    try:
        return Path(extra_module("huggingface_hub").hf_hub_download(model, name))
    except Exception as error:
        return error


def read_settings(path: Path | None) -> dict[str, Any]:
    with blaming(f"{path}: damaged"):
        return {**json.loads(path.read_text(encoding="utf-8"))} if path else {}


def model_config(model: str) -> dict[str, Any]:
    config = read_settings(path := model_file(model, "config.json"))
    with blaming(f"{path}: damaged"):
        if config["model_type"] not in FAMILIES:
            raise InputError(f"{_KEY}: {model} is a {config['model_type']}, not {', '.join(FAMILIES)}")
        if config.get("quantization_config"):
            raise InputError(f"{_KEY}: {model} is quantised. Name the model that it was made from.")
        return config if config["model_type"] in VISION else config | {"vocab_size": int(config["vocab_size"])}


def family(model: str | None) -> str | None:
    return model_config(model)["model_type"] if model else None


def weight_files(model: str) -> list[Path]:
    """One `model.safetensors`, or the shards that its index names."""
    if optional_file(model, "model.safetensors") or not (index := optional_file(model, "model.safetensors.index.json")):
        return [model_file(model, "model.safetensors")]
    with blaming(f"{index}: damaged"):
        names = sorted(set(read_settings(index)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{outside[0]!r} is no file beside it")
    return [model_file(model, name) for name in names]
