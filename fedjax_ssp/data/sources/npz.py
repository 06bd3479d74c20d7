"""Reads NumPy's .npz archives."""

import logging
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.copies import copied_files
from fedjax_ssp.data.checks.findings import enforce
from fedjax_ssp.data.dataset import Dataset, Examples, Reading
from fedjax_ssp.data.hashing import row_hashes
from fedjax_ssp.data.sources.source import Source, path_of_test
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.inputs.paths import suffix_of

_MAX_ARRAY_BYTES = 64 * 2**30
_ARRAYS = {"x", "y", "device", "group", "x_test", "y_test"}
# As Keras and MedMNIST name them.
_ALIASES = {"x_train": "x", "y_train": "y", "train_images": "x", "train_labels": "y"}
_ALIASES |= {"test_images": "x_test", "test_labels": "y_test"}
_log = logging.getLogger(__name__)


def read_arrays(path: Path, required: list[str]) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz under our names. Nothing is unpickled."""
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
    found = {name if _ALIASES.get(name) in found else _ALIASES.get(name, name): found[name] for name in found}
    if missing := [name for name in required if name not in found]:
        raise InputError(f"{path}: no array {missing[0]} among {', '.join(found)}")
    return found


def _is_npz(path: Path) -> bool:
    return suffix_of(path) == ".npz" and path.is_file()


def _read(config: Config, how: Reading) -> Dataset:
    path, test_path = Path(config.data.source), path_of_test(config, "an .npz", _is_npz)
    arrays = read_arrays(path, ["x", "y"])
    if how.reads_literally:  # formats 1 and 2 knew no people, and refused no other arrays
        arrays = {name: arrays[name] for name in arrays.keys() & _ARRAYS - {"group"}}
    _check_names(path, arrays)
    test = Examples(arrays["x_test"], arrays["y_test"]) if "x_test" in arrays else None
    if test_path:
        test = _test_examples(test_path, has_devices="device" in arrays)
        if config.data.group_column != "none" and not how.reads_literally and test.x.ndim and arrays["x"].ndim:
            enforce(copied_files([path, test_path], [row_hashes(x, None, {}) for x in (arrays["x"], test.x)]))
    return Dataset(Examples(arrays["x"], arrays["y"], arrays.get("device"), arrays.get("group")), test, str(path))


def _check_names(path: Path, names: Collection[str]) -> None:
    """Refuse an array whose name looks misspelt, and warn of any other that is not used."""
    for name in sorted(set(names) - _ARRAYS):
        if advice := suggest(name, _ARRAYS - set(names), cutoff=0.8):
            raise InputError(f"{path}: unknown array {name}.{advice}")
        _log.warning("%s: the array %s is not used.", path, name)
    if ("x_test" in names) != ("y_test" in names):
        raise InputError(f"{path}: x_test and y_test must come together")


def _test_examples(path: Path, has_devices: bool) -> Examples:
    arrays = read_arrays(path, [])
    x, y = ("x_test", "y_test") if "x_test" in arrays else ("x", "y")
    if x not in arrays or y not in arrays:
        raise InputError(f"{path}: needs the arrays x and y, or x_test and y_test")
    return Examples(arrays[x], arrays[y], arrays.get("device") if x == "x" and has_devices else None)


NPZ = Source(lambda config: _is_npz(Path(config.data.source)), _read, keys=("test",))
