"""The final model, as a device keeps it: as much of a run folder as `predict` and `load_model` need."""

import dataclasses
import itertools
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_ssp.config import Config, to_toml
from fedjax_ssp.core.variables import Variables
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.models.baseline import Baseline
from fedjax_ssp.storage.baseline import write_baseline
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, write_atomically, write_json, writing
from fedjax_ssp.storage.saved_model import model_only_manifest, write_model


class OwnModel(NamedTuple):
    variables: Variables  # as this device has them
    config: Config
    encoding: Encoding
    base: str | None  # the digest of the pretrained model
    is_from_python: bool
    scores: dict[str, Any]
    translation: Translation = Translation()
    baseline: Baseline | None = None  # of Cox's model, at this site

    def keep(self, path: Path, device: str) -> None:
        keep_folder(path, lambda folder: self._save(folder, device))

    def _save(self, folder: RunFolder, device: str) -> None:
        write_model(folder.model, self.variables.collections(), self.encoding)
        write_baseline(folder, self.baseline)
        write_atomically(folder.config, to_toml(self.config))
        write_json(folder.path / "scores.json", {"format_version": FORMAT_VERSION, **self.scores})
        origin = {"own_model": self.is_from_python, "contents": {"model.pretrained": self.base}}
        write_json(
            folder.manifest,
            model_only_manifest(self.encoding, [device], **origin, translation=dataclasses.asdict(self.translation)),
        )


def keep_folder(path: Path, save: Callable[[RunFolder], None]) -> None:
    """Have `save` fill a model's folder at `path`. An earlier one is moved aside, once the new one is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        save(RunFolder(partial))
        move_aside(path)
        partial.rename(path)


def move_aside(path: Path) -> None:
    """Rename a model with today's date. A link is just deleted, since its study's folder keeps the model."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        stamp = f"{path.name}-until-{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
        path.rename(next(free for free in map(path.with_name, names) if not free.exists()))
