"""Which files of a run or a comparison are fetched from a bucket, and in what order they are published."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from fedjax_ssp.buckets.downloads import downloaded
from fedjax_ssp.buckets.mirror import Layout, mirror_of, mirrored
from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs.paths import Url, path_or_url
from fedjax_ssp.storage.folder import RunFolder

_RUN = r"([^/]+/seed-\d+/)?"  # the folder itself, or a run of a comparison
_SETTINGS = r"run\.json|config\.toml"
_MODEL = rf"{_SETTINGS}|sites\.json|(model|personal_weights)/.+"
_RECORDS = (
    rf"{_RUN}((run|summary|curves|sites|reference)\.json|config\.toml|events\.jsonl|(metrics|by_device|flow)\.csv)"
)
_RESULTS = rf"{_RECORDS}|comparison\.json"
_SEAL = "document/metadata"  # of a checkpoint; without this file, it is never read
_LAYOUT = Layout(
    fetched=rf"{_RESULTS}|[^/]+/tuning\.json|{_RUN}checkpoints/\d+/_CHECKPOINT_METADATA",
    deletable=rf"{_RUN}((checkpoints|model|personal_weights)/.+|summary\.json|report\.html)|best\.toml",
    growing=rf"{_RUN}(events\.jsonl|metrics\.csv|tensorboard/.+)",
    first=rf"{_RUN}(run|reference|comparison|description|validation)\.json",
    last=(
        r".*/manifest\.ocdbt",  # Orbax's index of a folder's arrays
        rf"{_RUN}checkpoints/\d+/{_SEAL}",
        rf"{_RUN}summary\.json",
    ),
)
_log = logging.getLogger(__name__)


@contextmanager
def model_folder(given: str | Path | Url, with_weights: bool = True) -> Iterator[RunFolder]:
    """Yield a local folder with the model of a run, or of a site's folder of keys."""
    place = path_or_url(given, "the run folder")
    with downloaded(place, _weights_in(place) if with_weights else f"(model/)?({_SETTINGS})") as path:
        yield RunFolder(path).or_model_inside()


def _weights_in(place: Path | Url) -> str:
    """Return the pattern of the files that hold a run's model. That of an unfinished run is in a checkpoint."""
    with downloaded(place, r"summary\.json") as path:
        is_finished = RunFolder(path).summary.exists()
    return _MODEL if is_finished else rf"{_MODEL}|checkpoints/\d+/.+"


@contextmanager
def results_folder(given: str | Path | Url, with_model: bool = False) -> Iterator[RunFolder]:
    """Yield a local folder with the logs of a run or a comparison."""
    with downloaded(path_or_url(given, "the run folder"), f"{_RESULTS}|{_MODEL}" if with_model else _RESULTS) as path:
        yield RunFolder(path)


def output_folder(
    place: Path | Url, config: Config | None = None, reads_only: bool = False
) -> AbstractContextManager[Path]:
    """Yield a local folder to write a run, a comparison or an analysis in. `config` is that of any training."""
    if isinstance(place, Url) and config and config.runtime.engine != "simulator":
        raise InputError(
            f"runtime.engine: {config.runtime.engine} needs a folder on a disk, and {place} is a bucket. "
            "Its devices keep state that no checkpoint holds."
        )
    return mirrored(place, _LAYOUT, reads_only=reads_only)


def optional_output_folder(out: str | Path | Url | None) -> AbstractContextManager[Path | None]:
    """Do as `output_folder` for an analysis, unless it has no `out`."""
    return output_folder(path_or_url(out, "out")) if out else nullcontext()


def publish_or_warn(path: Path) -> bool:
    """Publish the mirror that holds the path, if one does, and return whether all is well."""
    try:
        if mirror := mirror_of(path):
            mirror.publish()
    except RunError as error:
        _log.warning("%s. What was uploaded before stands, and this will be tried again.", str(error).rstrip("."))
        return False
    return True


def discard_unsealed(checkpoints: Path) -> None:
    """Delete the checkpoints whose upload was cut short."""
    for folder in checkpoints.glob("*"):
        if folder.name.isdecimal() and not (folder / _SEAL).exists():
            shutil.rmtree(folder)
