"""The files of a run folder."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from fedjax_ssp import plugins
from fedjax_ssp.config import Config, load_config, read_toml
from fedjax_ssp.errors import InputError

FORMAT_VERSION = 1


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)


def write_json(path: Path, document: dict[str, Any]) -> None:
    """JSON has no NaN, so at the top level it becomes null."""
    plain = {key: finite_or_none(value) for key, value in document.items()}
    write_atomically(path, json.dumps(plain, indent=2, ensure_ascii=False) + "\n")


def finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from error
    check_format(document, path)
    return document


def check_format(document: Any, path: Path) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: has no format_version, so fedjax-ssp did not write it")
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: has format_version {version}; upgrade fedjax-ssp, which reads {FORMAT_VERSION}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"{folder}: in use by another process") from error
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().resolve()
        self.manifest, self.config, self.summary = path / "run.json", path / "config.toml", path / "summary.json"
        self.metrics, self.events, self.report = path / "metrics.csv", path / "events.jsonl", path / "report.html"
        self.checkpoints, self.model = path / "checkpoints", path / "model"

    def read_manifest(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise InputError(f"{self.path}: not a run folder, since it has no {self.manifest.name}")
        return read_json(self.manifest)

    def read_config(self) -> Config:
        config = load_config(None, read_toml(self.config, warn=False))
        plugins.search_folder(config.runtime.module_folder)
        return config

    def refuse_strangers(self) -> None:
        """Before a first run, so that it overwrites nothing of the user's."""
        ours = (self.config, self.summary, self.metrics, self.events, self.report, self.checkpoints, self.model)
        if taken := [path.name for path in ours if path.exists()]:
            raise InputError(f"{self.path}: holds {taken[0]} but is not a run folder; choose another --out")
