"""Reads, merges and writes configurations, and words their errors."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedjax_ssp.config.problems import unknown_key
from fedjax_ssp.config.schema import Config, Section
from fedjax_ssp.errors import InputError
from fedjax_ssp.paths import local_path

_NAMED_SOURCES = ("digits", "fashion_mnist", "shakespeare")
_PATH_KEYS = (
    "data.source",
    "data.test",
    "fleet.table",
    "fleet.availability",
    "model.start_from",
    "runtime.module_folder",
)
_ALTERNATIVES = {"local.steps": "local.epochs", "local.epochs": "local.steps"}
_INCOMPLETE = "This file alone does not repeat its run, which was given these from Python: "
_MAX_NESTING = 20
_log = logging.getLogger(__name__)


def flatten(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Return `{"method.threshold": 2, ...}`. Tables inside a section stay whole."""
    flat: dict[str, Any] = {}
    for name, value in (config.model_dump() if isinstance(config, Section) else config).items():
        if isinstance(value, Mapping) and "." not in name:
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat


def given_keys(config: Config) -> dict[str, Any]:
    """As `flatten`, without the keys that were left out."""
    return flatten(config.model_dump(exclude_unset=True))


def code_references(config: Config) -> list[tuple[str, str]]:
    """Each `package.module:name` in the config, with its key."""
    keys = flatten(config)
    named = [(key, keys[key]) for key in ("model.name", "model.loss", "method.name")]
    named += [(key, name) for key in ("model.metrics", "data.augment") for name in keys[key]]
    return [(key, name) for key, name in named if name and ":" in name]


def read_toml(path: Path, warn: bool = True) -> dict[str, Any]:
    """Return the file's keys, flat and with paths made absolute."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        keys = flatten(tomllib.loads(text))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
    if warn and text.startswith(f"# {_INCOMPLETE}"):
        _log.warning("%s: %s", path, text.splitlines()[0].removeprefix("# "))
    return _anchor_paths(keys, path.parent)


def load_config(path: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a TOML file. `overrides`, such as `{"method.threshold": 3}`, win over it."""
    if path is not None and path != "":
        local_path(path, "config")
    if overrides is not None and not (
        isinstance(overrides, Mapping) and all(isinstance(key, str) for key in overrides)
    ):
        raise InputError(f"overrides: expected a dict by key, but got {type(overrides).__name__}")
    return _validate(_merge(read_toml(Path(path).expanduser()) if path else {}, overrides or {}))


def with_keys(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with some keys changed."""
    return _validate(_merge(_anchor_paths(given_keys(config), Path()), overrides))


def to_toml(config: Config, from_python: Sequence[str] = ()) -> str:
    """`from_python` names what the run was given in place of keys."""
    sections = config.model_dump(exclude_none=True, exclude={"compare"})
    if config.fleet.concurrency == config.data.devices:
        # It must still mean "all" when the file is used with another fleet.
        sections["fleet"].pop("concurrency", None)
    return (f"# {_INCOMPLETE}{', '.join(from_python)}.\n" if from_python else "") + tomli_w.dumps(sections)


def _merge(keys: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    changes = _anchor_paths(flatten(overrides), Path())
    replaced = {_ALTERNATIVES.get(key) for key, value in changes.items() if value is not None}
    merged = {key: value for key, value in keys.items() if key not in replaced}
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    return merged


def _anchor_paths(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    def is_path(key: str, value: Any) -> bool:
        if key == "model.pretrained" and isinstance(value, str):
            return value.startswith((".", "~", "/")) or local_path(value, key, folder).is_dir()
        if key not in _PATH_KEYS or not isinstance(value, str):
            return False
        return key != "data.source" or not (value in _NAMED_SOURCES or value.startswith("tfds:"))

    return {key: str(local_path(value, key, folder)) if is_path(key, value) else value for key, value in keys.items()}


def _refuse_monsters(key: str, value: Any, depth: int = 0) -> None:
    if depth > _MAX_NESTING:
        raise InputError(f"{key}: nested more than {_MAX_NESTING} deep")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{key}: a whole number must be below 2^63")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_monsters(key, item, depth + 1)


def _validate(keys: Mapping[str, Any]) -> Config:
    known = flatten(Config())
    nested: dict[str, Any] = {}
    for key, value in keys.items():
        if key not in known:
            raise InputError(unknown_key(key[:200], known))
        _refuse_monsters(key, value)
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return Config(**nested)
