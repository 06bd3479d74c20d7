"""Reads and writes a config as TOML."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedjax_ssp.config.whole import Config, anchor_paths, flatten, merge, validate
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import local_path

_INCOMPLETE = "This file alone does not repeat its run, which was given these from Python: "
_log = logging.getLogger(__name__)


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
    return anchor_paths(keys, path.parent)


def load_config(path: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a config from a TOML file.

    Args:
        path: The file. Its relative paths start from its folder. Without it, every key has its default.
        overrides: Values by key, which override those in the file.

    Example:
        >>> fs.load_config(None, {"method.threshold": 3}).method.threshold
        3
    """
    if path is not None and path != "":
        local_path(path, "config")
    if overrides is not None and not (
        isinstance(overrides, Mapping) and all(isinstance(key, str) for key in overrides)
    ):
        raise InputError(f"overrides: expected a dict by key, but got {type(overrides).__name__}")
    return validate(merge(read_toml(Path(path).expanduser()) if path else {}, overrides or {}))


def to_toml(config: Config, from_python: Sequence[str] = ()) -> str:
    """Return the config as a TOML file. `from_python` names the Python objects that took the place of keys."""
    sections = config.model_dump(exclude_none=True, exclude={"compare"})
    if config.fleet.concurrency == config.data.devices:
        # It must still mean "all" when the file is used with another fleet.
        sections["fleet"].pop("concurrency", None)
    return (f"# {_INCOMPLETE}{', '.join(from_python)}.\n" if from_python else "") + tomli_w.dumps(sections)
