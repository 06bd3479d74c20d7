"""Names the files of a run folder, and reads and writes them safely."""

import csv
import json
import math
import re
import tempfile
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import pydantic

from fedjax_ssp.config import Config, code_references, flatten, load_config, read_toml
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.errors import InputError, RunError, as_input_error
from fedjax_ssp.inputs import plugins
from fedjax_ssp.inputs.paths import local_path
from fedjax_ssp.inputs.text import csv_line, from_spreadsheet_text
from fedjax_ssp.legacy.encodings import upgrade_encoding

FORMAT_VERSION = 4


class _Manifest(pydantic.BaseModel):
    """What `run.json` must hold."""

    own_model: bool
    keys: dict[str, Any]
    contents: dict[str, Any]
    behaviour: dict[str, list[float] | None]
    encoding: dict[str, Any]
    devices: list[str] | list[int]
    step_seconds: list[float]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into an error that names the path, which a full disk's own error does not."""
    try:
        yield
    except OSError as error:
        raise RunError(f"{path}: cannot be written: {error.strerror or error}") from error


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.unlink(missing_ok=True)  # it could be a link
        with partial.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
        partial.replace(path)


def refuse_links(paths: Iterable[Path]) -> None:
    """Refuse symbolic links in or below the paths. In someone else's folder, one could point at any file."""
    for path in paths:
        for found in (path, *(path.rglob("*") if path.is_dir() and not path.is_symlink() else ())):
            if found.is_symlink():
                raise InputError(
                    f"{found}: is a link, and nothing outside the folder is touched. Delete or replace it."
                )


@contextmanager
def for_orbax(path: Path) -> Iterator[Path]:
    """Yield the path under a plain name, since Orbax takes a name such as `study [2]` for a pattern."""
    if re.fullmatch(r"[\w ./+-]*", str(path.parent)):
        yield path
        return
    with tempfile.TemporaryDirectory() as plain:
        Path(plain, "run").symlink_to(path.parent)
        yield Path(plain, "run", path.name)


def write_json(path: Path, document: dict[str, Any]) -> None:
    """Write a document atomically. JSON has no NaN, so a NaN at the top level becomes null."""
    plain = {key: finite_or_none(value) for key, value in document.items()}
    write_atomically(path, json.dumps(plain, indent=2, ensure_ascii=False) + "\n")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    header = list(rows[0])
    write_atomically(path, csv_line(header) + "".join(csv_line(map(row.get, header)) for row in rows))


def read_by_device(folder: "RunFolder") -> list[dict[str, Any]]:
    """Return the rows of `by_device.csv`, or none if the run has no such file."""

    def value(column: str, cell: str) -> Any:
        if column == "device":
            return from_spreadsheet_text(cell)
        return float(cell) if cell else None

    if not folder.by_device.exists():
        return []
    with as_input_error(f"{folder.by_device}: damaged"), folder.by_device.open(encoding="utf-8", newline="") as file:
        return [{column: value(column, cell) for column, cell in row.items()} for row in csv.DictReader(file)]


def finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> dict[str, Any]:
    """Return a document that this package wrote, and refuse one of a later format."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from error
    check_format(document, path)
    return document


def read_identity(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a run's manifest of any format, with its encoding read into an `Encoding`."""
    encoding = upgrade_encoding(manifest["encoding"], manifest["format_version"])
    return manifest | {"encoding": read_encoding(encoding)}


def check_format(document: Any, path: Path) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: has no format_version, so fedjax-ssp did not write it")
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: has format_version {version}; upgrade fedjax-ssp, which reads {FORMAT_VERSION}")


@contextmanager
def locked(folder: Path, name: str = ".lock") -> Iterator[None]:
    """Make the folder, and keep other processes out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        refuse_links([folder / name])
        lock = filelock.FileLock(folder / name)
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
    """The paths in a run folder."""

    def __init__(self, path: Path | str) -> None:
        self.path = path = local_path(path, "the run folder")
        self.manifest = path / "run.json"
        self.config = path / "config.toml"
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.csv"
        self.events = path / "events.jsonl"
        self.report = path / "report.html"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.weights = path / "model.safetensors"  # in place of `model`, with the user's own trainer
        self.first_weights = path / "first_weights.safetensors"  # which a site's trainer has sent
        self.by_device = path / "by_device.csv"
        self.curves = path / "curves.json"
        self.flow = path / "flow.csv"
        self.sites = path / "sites.json"
        self.coefficients = path / "coefficients.csv"
        self.personal = path / "personal_weights"
        self.device_state = path / "device_state"

    def or_model_inside(self) -> "RunFolder":
        """Return the run folder in `model/` if this is a site's folder of keys, or else this folder."""
        inside = RunFolder(self.model)
        return inside if inside.manifest.is_file() and not self.manifest.exists() else self

    def read_manifest(self) -> dict[str, Any]:
        """Return the checked `run.json`, converted to today's format."""
        if not self.manifest.is_file():
            raise InputError(f"{self.path}: not a run folder, since it has no {self.manifest.name}")
        manifest = read_json(self.manifest)
        try:
            _Manifest(**manifest)
            return read_identity(manifest)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"{self.manifest}: damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            ) from error

    def refuse_own_trainer(self) -> None:
        """Refuse the run of the user's own trainer, whose model and data this package does not have."""
        if self.read_manifest()["keys"].get("model.trainer"):
            raise InputError(
                f"model.trainer: only your own code can run the model of {self.path}. Give it {self.weights.name}."
            )

    def earlier_run(self) -> dict[str, Any] | None:
        """Return the manifest of the run in this folder, or None if there is no run yet."""
        return self.read_manifest() if self.manifest.exists() else None

    def read_config(self, trust_code: bool, keys: Collection[str] | None = None) -> Config:
        """Return the run's config. Unless `trust_code`, refuse foreign code in `keys`, or by default in any key."""
        config = load_config(None, read_toml(self.config, warn=False))
        if trust_code:
            plugins.search_folder(config.runtime.module_folder)
            plugins.search_folder(self.path)
            return config
        as_written = flatten(tomllib.loads(self.config.read_text("utf-8-sig")))
        recorded = Path(as_written.get("runtime.module_folder", ""))
        if recorded.is_absolute() and not recorded.resolve().is_relative_to(self.path):
            plugins.search_folder(recorded)
        for key, reference in code_references(config):
            if keys is None or key in keys:
                plugins.require_own_code(reference, key, self.path)
        if (keys is None or "data.source" in keys) and re.match("tfds:[^/]*:[^0-9]", config.data.source):
            raise InputError(f"data.source: {config.data.source} downloads code. If you trust it, add --trust-code.")
        return config

    def refuse_links(self) -> None:
        refuse_links([self.manifest, self.path / "figures", self.path / "tensorboard", *self._results()])

    def refuse_other_files(self) -> None:
        """Refuse a folder in which a first run would overwrite a file of the user's."""
        if taken := [path.name for path in self._results() if path.exists()]:
            raise InputError(f"{self.path}: holds {taken[0]} but is not a run folder; choose another --out")

    def _results(self) -> list[Path]:
        logs = [self.summary, self.metrics, self.events, self.by_device, self.curves, self.sites, self.coefficients]
        return [
            self.config,
            *logs,
            self.flow,
            self.report,
            self.checkpoints,
            self.model,
            self.weights,
            self.first_weights,
            self.personal,
            self.device_state,
        ]
