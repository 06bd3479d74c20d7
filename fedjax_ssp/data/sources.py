"""Finds the reader for `data.source`."""

import logging
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fedjax_ssp.config import Config, DataConfig
from fedjax_ssp.data import builtin, leaf, tfds
from fedjax_ssp.data.dataset import Dataset, Examples, checked
from fedjax_ssp.errors import InputError, suggest

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_BUILT_IN = {"digits": builtin.digits, "fashion_mnist": builtin.fashion_mnist, "shakespeare": builtin.shakespeare}
_MAX_ARRAY_BYTES = 64 * 2**30
_NPZ_ARRAYS = ("x", "y", "device", "x_test", "y_test")
_log = logging.getLogger(__name__)


def load_data(config: Config) -> Dataset:
    """Read the data that `config.data.source` names."""
    return checked(_read(config.data))


def _read(config: DataConfig) -> Dataset:
    if config.source in _BUILT_IN:
        return _BUILT_IN[config.source]()
    if config.source.startswith("tfds:"):
        return tfds.read(config)
    path = Path(config.source)
    if not path.exists():
        raise InputError(f"data.source: {path} does not exist.{suggest(path.name, _BUILT_IN)}")
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".json":
        return leaf.read(path)
    if suffix == ".npz":
        return _read_npz(path)
    if suffix in TABLE_SUFFIXES:
        from fedjax_ssp.data import table

        return table.read(path, config)
    raise InputError(f"data.source: {path} is not an .npz, a .csv, or a LEAF .json or folder")


def read_arrays(path: Path, required: list[str]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_ARRAY_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {_MAX_ARRAY_BYTES // 2**30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            # `X` and `X_test` are common spellings.
            found = {name if name.lower() in arrays.files else name.lower(): arrays[name] for name in arrays.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise InputError(
                f"{path}: holds Python objects, and nothing is unpickled. Save text as .astype(str)."
            ) from error
        raise InputError(f"{path}: cannot be read as an .npz; is it cut short? ({error})") from error
    if missing := [name for name in required if name not in found]:
        raise InputError(f"{path}: no array {missing[0]} among {', '.join(found)}")
    return found


def _read_npz(path: Path) -> Dataset:
    arrays = read_arrays(path, ["x", "y"])
    for name in sorted(set(arrays) - set(_NPZ_ARRAYS)):
        _log.warning("%s: the array %s is not used.%s", path, name, suggest(name, set(_NPZ_ARRAYS) - set(arrays)))
    if ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(f"{path}: x_test and y_test must come together")
    test = Examples(arrays["x_test"], arrays["y_test"]) if "x_test" in arrays else None
    return Dataset(Examples(arrays["x"], arrays["y"], arrays.get("device")), test, str(path))
