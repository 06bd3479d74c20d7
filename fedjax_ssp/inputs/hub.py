"""Finds the files of a pretrained model or a tokenizer, in a folder or on the Hugging Face hub. None of them is run."""

import functools
import importlib
import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import InputError, as_input_error, missing_extra

DECODERS, VISION = ("llama", "qwen2", "qwen3"), ("vit", "dinov2")
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "gpt2", *DECODERS, *VISION)
_KEY = "model.pretrained"


class _NoSuchFile(InputError):
    """The folder or the hub says that the file does not exist."""


def extra_module(name: str, key: str = _KEY) -> Any:
    """Import a module of the `pretrained` extra, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra(key, "pretrained") from error


def is_folder(model: str) -> bool:
    """Return whether `model` is a path on this machine, and so never a name on the hub."""
    return Path(model).is_absolute() or Path(model).exists()


def split_revision(model: str) -> tuple[str, str | None]:
    """Split a hub name such as `org/model@v2` into its repository and its revision."""
    if is_folder(model):
        return model, None
    repository, _, revision = model.partition("@")
    return repository, revision or None


def commit_of(model: str, name: str, key: str = _KEY) -> str:
    """Return the commit from which the hub serves this file of the model."""
    return model_file(model, name, key).parent.name  # the hub's cache has a folder for each commit


def model_file(model: str, name: str, key: str = _KEY) -> Path:
    """Return the path of one of the model's files, downloading it if need be. `key` is the config key to blame."""
    if not is_folder(model):
        path = _downloaded(model, name, key)
    elif Path(model).is_file():
        raise InputError(
            f"{key}: {model} is a file. Name a folder with a config.json and safetensors, as save_pretrained writes it."
        )
    else:
        path = Path(model, name)
    if path is None:
        raise _NoSuchFile(f"{key}: {model} is no folder, and the hub has no {name} under that name")
    if not path.is_file():
        raise _NoSuchFile(f"{key}: {model} has no {name}")
    return path


def optional_file(model: str, name: str, key: str = _KEY) -> Path | None:
    """Return None only if the file is known not to exist. A failed download is an error."""
    try:
        return model_file(model, name, key)
    except _NoSuchFile:
        return None


@functools.cache
def _downloaded(model: str, name: str, key: str) -> Path | None:
    """Download a file, or return None if the hub does not have it. A failure is not cached."""
    client = extra_module("huggingface_hub", key)
    repository, revision = split_revision(model)
    with as_input_error(f"{key}: {model} is no folder, and its {name} cannot be fetched from the hub"):
        try:
            return Path(client.hf_hub_download(repository, name, revision=revision))
        except Exception as error:
            if _says_not_found(error):
                return None
            # Offline, the hub's cache remembers the files that were not found before.
            if client.try_to_load_from_cache(repository, name, revision=revision) is client._CACHED_NO_EXIST:
                return None
            raise


def _says_not_found(error: BaseException) -> bool:
    """Return whether the answer was HTTP 404. The client wraps a mirror's plain 404 in another error."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return any(response is not None and response.status_code == HTTPStatus.NOT_FOUND for response in responses)


def read_settings(path: Path | None) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty dict for None."""
    with as_input_error(f"{path}: damaged"):
        return {**json.loads(path.read_text(encoding="utf-8"))} if path else {}


def model_config(model: str) -> dict[str, Any]:
    """Return the model's `config.json`. Refuse an unknown family and a quantised model."""
    config = read_settings(path := model_file(model, "config.json"))
    with as_input_error(f"{path}: damaged"):
        if config["model_type"] not in FAMILIES:
            raise InputError(f"{_KEY}: {model} is a {config['model_type']}, not {', '.join(FAMILIES)}")
        if config.get("quantization_config"):
            raise InputError(f"{_KEY}: {model} is quantised. Name the model that it was made from.")
        return config if config["model_type"] in VISION else config | {"vocab_size": int(config["vocab_size"])}


def family(model: str | None) -> str | None:
    return model_config(model)["model_type"] if model else None


def weight_files(model: str) -> list[Path]:
    """Return the model's `model.safetensors`, or the shards that its index names."""
    if optional_file(model, "model.safetensors") or not (index := optional_file(model, "model.safetensors.index.json")):
        return [model_file(model, "model.safetensors")]
    with as_input_error(f"{index}: damaged"):
        names = sorted(set(read_settings(index)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{outside[0]!r} is no file beside it")
    return [model_file(model, name) for name in names]
