"""Reads a folder that has a subfolder of images for each class. Images are decoded when a batch needs them."""

import functools
import hashlib
import logging
import threading
import unicodedata
from collections import Counter
from pathlib import Path

import cachetools
import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset, Examples, Reading
from fedjax_ssp.data.sources.images.decoding import SUFFIXES, Preprocessing, check_images, image_threads, visible_files
from fedjax_ssp.data.sources.images.names import refuse_masks
from fedjax_ssp.data.sources.images.people import (
    ImageFiles,
    find_people,
)
from fedjax_ssp.data.sources.parts import PLAIN_NAMES, held_out_parts, training_parts
from fedjax_ssp.data.sources.source import Source
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.inputs import hub
from fedjax_ssp.inputs.paths import TABLE_SUFFIXES, file_digest, suffix_of
from fedjax_ssp.legacy import images as legacy_images

# Such a file is surely an example, which must not be left out.
_OTHER_IMAGES = (".heic", ".heif", ".dcm", ".nii", ".svg", ".jp2", ".jxl", ".psd", ".cr2", ".nef", ".dng")
_CACHE_BYTES = 2**28
_log = logging.getLogger(__name__)


class ImageReader:
    """Decodes images, and caches the most recent. A place is a file's number."""

    stride, holds_labels = 1, False

    def __init__(self, files: list[Path], digests: list[str], preprocessing: Preprocessing) -> None:
        self.digest = hashlib.sha256("".join(digests).encode()).hexdigest()
        self._side = preprocessing.side
        self._threads = image_threads()
        cache: cachetools.Cache = cachetools.LRUCache(_CACHE_BYTES, getsizeof=lambda image: image.nbytes)
        self._decoded = cachetools.cached(cache, lock=threading.Lock())(
            lambda number: preprocessing.decode(files[number])
        )

    def blank(self) -> np.ndarray:
        return np.zeros((1, self._side, self._side, 3), np.uint8)

    def read(self, places: np.ndarray) -> np.ndarray:
        try:
            return np.stack([*self._threads.map(self._decoded, places[:, 0].tolist())])
        except InputError as error:
            raise RunError(str(error)) from error


def is_image_folder(path: Path) -> bool:
    """Return whether images lie in its subfolders. A folder of tables is none, even if it holds plots."""
    if not path.is_dir():
        return False
    has_tables = any(
        suffix_of(file) in TABLE_SUFFIXES and file.stem.lower() not in ("readme", "license") for file in path.iterdir()
    )
    patterns = ["train/*/*"] if has_tables else ["*/*", "*/*/*", "*/*/*/*"]
    return any(file.suffix.lower() in SUFFIXES for pattern in patterns for file in path.glob(pattern))


def read(config: Config, reading: Reading) -> Dataset:
    """Check the images, and return their places with the labels and devices that their folders name."""
    keys, source = config.data, Path(config.data.source)
    if keys.task in ("regression", "next_token") or keys.standardise or keys.pool > 1:
        raise InputError(f"{source}: folders of images are classes, with no data.standardise or data.pool")
    if config.model.pretrained and hub.family(config.model.pretrained) not in hub.VISION:
        raise InputError(f"model.pretrained: {config.model.pretrained} reads text, but {source} holds images")
    preprocessing = (
        Preprocessing.of_model(config.model.pretrained) if config.model.pretrained else Preprocessing(keys.image_size)
    )
    training, testing = _split_folders(source, Path(keys.test) if keys.test else None)
    files, test_files = _images(training), _images(testing) if testing else []
    is_current = reading.rules.is_current
    if is_current:
        refuse_masks(training, files)
        refuse_masks(testing or training, test_files)
    digests = _checked(tuple((file, _modified(file)) for file in (*files, *test_files)), is_current)
    train = _examples(training, files, 0)
    test = _examples(testing, test_files, len(files)) if testing else None

    if keys.group_column not in (None, "none"):
        raise InputError("data.group_column: images have no columns. Start each file's name with its person's id.")
    train_split = ImageFiles([file.relative_to(training) for file in files], digests[: len(files)], training)
    test_split = None
    if testing:
        test_split = ImageFiles([file.relative_to(testing) for file in test_files], digests[len(files) :], testing)
    if is_current:
        group, group_column = find_people(train_split, test_split, config, reading.consent)
    else:
        group, group_column = legacy_images.find_groups(train_split, test_split, config), None
    reader = ImageReader([*files, *test_files], digests, preprocessing)
    return Dataset(train._replace(group=group), test, str(source), "images", reader, group_column=group_column)


def _split_folders(source: Path, test: Path | None) -> tuple[Path, Path | None]:
    """Return the folder of the training split, and that of the test split if there is one."""
    if test and not is_image_folder(test):
        raise InputError(f"data.test: {test} must be a folder of class folders of images, as data.source is")
    names = sorted(path.name for path in source.iterdir() if path.is_dir())
    # A class may have any of these names.
    training = [name for name in training_parts(names) if is_image_folder(source / name)]
    held_out = [part for part in held_out_parts(names) if training or is_image_folder(source / part[0])]
    training, held_out = _plainest(training), [*map(_plainest, held_out)]
    if not held_out and [*map(str.lower, training)] != ["train"]:
        return source, test
    if not training:
        raise InputError(f"{source}: {held_out[0][0]} would be trained on. Put the other folders in one called train.")
    for rivals in (training, *held_out[:1]):
        if len(rivals) > 1:
            raise InputError(f"{source}: {rivals[0]} or {rivals[1]} may be meant. Call the parts train and test.")
    testing = test or (source / held_out[0][0] if held_out else None)
    for name in names:
        if source / name not in (source / training[0], testing):
            _log.warning("%s is not read.", source / name)
    return source / training[0], testing


def _plainest(names: list[str]) -> list[str]:
    """Return the plain names if there are any: `train` rather than `train_masks`."""
    return [name for name in names if name.lower() in PLAIN_NAMES] or names


def _images(folder: Path) -> list[Path]:
    """Return the folder's images. Refuse an image in a format that cannot be read."""
    files = sorted(visible_files(folder))
    for file in files:
        if suffix_of(file) in _OTHER_IMAGES:
            raise InputError(f"{file}: cannot be read. Save it as one of {', '.join(SUFFIXES)}, or move it.")
    if others := [file for file in files if file.suffix.lower() not in (*SUFFIXES, ".db", ".ini")]:
        _log.warning("%s files are not images, and are not read, such as %s.", f"{len(others):,}", others[0])
    if not (images := [file for file in files if file.suffix.lower() in SUFFIXES]):
        raise InputError(f"{folder}: holds no images")
    return images


def _examples(folder: Path, files: list[Path], first: int) -> Examples:
    """Return the files' places, counted from `first`. A file's path is CLASS/NAME or DEVICE/CLASS/NAME."""
    names = [[unicodedata.normalize("NFC", part) for part in file.parent.relative_to(folder).parts] for file in files]
    depth = Counter(map(len, names)).most_common(1)[0][0]
    for file, folders in zip(files, names, strict=True):
        if len(folders) != depth or depth not in (1, 2):
            raise InputError(f"{file}: every image must lie in {folder}/CLASS, or every one in {folder}/DEVICE/CLASS")
    pairs = {tuple(folders) for folders in names}
    if depth == 2 and len({pair[1] for pair in pairs}) == len(pairs) > len({pair[0] for pair in pairs}) > 1:
        raise InputError(
            f"{folder}: no two of its folders share a class, so they are no devices. Put each image in CLASS."
        )
    places = first + np.arange(len(files), dtype=np.int32)[:, None]
    has_devices = depth == 2 and len({pair[0] for pair in pairs}) > 1
    return Examples(
        places, np.array([folders[-1] for folders in names]), np.array(names)[:, 0] if has_devices else None
    )


def _modified(file: Path) -> int:
    if not file.is_file():
        raise InputError(f"{file}: is a link to nothing, or no plain file")
    return file.stat().st_mtime_ns


@functools.lru_cache(maxsize=1)
def _checked(files: tuple[tuple[Path, int], ...], is_strict: bool) -> list[str]:
    """Check the files before any training, and return their digests. Each comes with its time of change."""
    paths = [path for path, _ in files]
    check_images(paths, is_strict)
    with image_threads() as pool:
        return list(pool.map(file_digest, paths))


IMAGE_FOLDERS = Source(lambda config: is_image_folder(Path(config.data.source)), read, keys=("test", "image_size"))
