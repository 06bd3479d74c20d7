"""The files of a pretrained model, from a folder or the Hugging Face hub. None of them is code."""

import functools
import importlib
import json
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import InputError, blaming, missing_extra

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "gpt2")


def extra_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra("model.pretrained", "pretrained") from error


def model_file(model: str, name: str) -> Path:
    if Path(model).is_absolute() or Path(model).is_dir():
        if not Path(model, name).is_file():
            raise InputError(f"model.pretrained: {model} has no {name}")
        return Path(model, name)
    return _downloaded(model, name)


@functools.cache
def _downloaded(model: str, name: str) -> Path:
    hub = extra_module("huggingface_hub")
    with blaming(f"model.pretrained: {model} is no folder, and its {name} cannot be fetched from the hub"):
        return Path(hub.hf_hub_download(model, name))


def model_config(model: str) -> dict[str, Any]:
    path = model_file(model, "config.json")
    with blaming(f"{path}: damaged"):
        config = json.loads(path.read_text(encoding="utf-8"))
        if config["model_type"] not in FAMILIES:
            raise InputError(f"model.pretrained: {model} is a {config['model_type']}, not {', '.join(FAMILIES)}")
        return config | {"vocab_size": int(config["vocab_size"])}
