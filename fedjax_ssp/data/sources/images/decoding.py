"""Checks image files, and decodes them as a model wants them."""

import os
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.inputs import hub

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# Pillow would otherwise hand a PostScript file to an interpreter, whatever its name.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_BILINEAR = 2  # as Pillow numbers its filters
_MAX_SIDE = 4096  # of a model's input
MAX_PIXELS = 80_000_000
_MAX_FILE_SIDE = 65_535
_MAX_THREADS = 16
_DARKEST_DEEP = 2**14  # scanners keep 10 to 14 bits in files of 16
_DEEP_RAW_MODE = re.compile(r";16[BLN]")


@dataclass(frozen=True)
class Preprocessing:
    """How an image is resized and normalised for a model."""

    side: int
    shortest: int | None = None  # resize the shorter side to this and crop the centre; if None, resize both sides
    resample: int = _BILINEAR
    mean: Sequence[float] = (0.0,)
    deviation: Sequence[float] = (1.0,)

    FILE = "preprocessor_config.json"

    @staticmethod
    def of_model(model: str) -> "Preprocessing":
        """Read a pretrained model's preprocessing from its files."""
        config, path = hub.model_config(model), hub.optional_file(model, Preprocessing.FILE)
        saved = hub.read_settings(path)

        def side(size: Any) -> int:
            return int(size if isinstance(size, int) else size.get("shortest_edge") or size["height"])

        with as_input_error(f"{path}: damaged"):
            size, is_cropped = side(saved.get("size", config["image_size"])), saved.get("do_center_crop")
            final = side(saved["crop_size"]) if is_cropped else size
            if not 0 < final <= size <= _MAX_SIDE:
                raise ValueError("its sizes cannot be used")
            scaling = [tuple(np.ravel(saved.get(name, 0.5)).tolist()) for name in ("image_mean", "image_std")]
            mean, deviation = scaling if saved.get("do_normalize", True) else [(0.0,), (1.0,)]
            return Preprocessing(final, size if is_cropped else None, saved.get("resample", _BILINEAR), mean, deviation)

    def digest_text(self) -> str:
        """Return the text that goes into a pretrained model's digest. It is stored, so it must never change."""
        return (
            f"Preprocessing(side={self.side!r}, shortest={self.shortest!r}, resample={self.resample!r}, "
            f"mean={self.mean!r}, deviation={self.deviation!r})"
        )

    def decode(self, path: Path) -> np.ndarray:
        """Return the image upright, at the model's size, in three colours of 8 bits."""
        with _opened(path) as file:
            return np.asarray(self._resized(_in_colour(file)))

    def _resized(self, image: Any) -> Any:
        size = self.side, self.side
        if self.shortest is None:
            return image.resize(size, self.resample)
        width, height = (self.shortest * side // min(image.size) for side in image.size)
        left, top = (width - self.side) // 2, (height - self.side) // 2
        middle = left, top, left + self.side, top + self.side
        if width * height > MAX_PIXELS:  # a thin strip, which must not be enlarged whole
            return image.resize(size, self.resample, [edge * image.width / width for edge in middle])
        return image.resize((width, height), self.resample).crop(middle)


def check_images(paths: Sequence[Path], is_strict: bool = True) -> None:
    """Read each file once, and refuse any that is broken or too large.

    If `is_strict`, also refuse a file with several pages, and a folder whose 16-bit images use too little of the range.
    """
    from PIL import Image

    pool = image_threads()
    try:
        # Our own limit is lower than the one that Pillow warns of.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            highest_values = list(pool.map(partial(_check, is_strict=is_strict), paths))
    finally:
        pool.shutdown(cancel_futures=True)
    if is_strict:
        _refuse_dark_folders(paths, highest_values)


def image_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))


def _check(path: Path, is_strict: bool) -> int | None:
    """Read all of the file. If it has 16 bits a colour, return its highest value."""
    with _opened(path) as file:
        # A camera's MPO file is a photograph with previews after it.
        if is_strict and getattr(file, "is_animated", False) and file.format != "MPO":
            raise InputError(f"{path}: has several pages or frames, but a file is one example. Save each as a file.")
        has_deep_colours = any(_DEEP_RAW_MODE.search(str(tile.args)) for tile in file.tile)
        file.draft(None, (1, 1))
        file.load()
        if file.mode.startswith("I;16"):
            return int(np.max(file))
        if has_deep_colours:  # Pillow has kept the high bytes
            return max(highest for _, highest in file.getextrema()[:3]) * 256 + 255
        _in_colour(file)
        return None


def _refuse_dark_folders(paths: Sequence[Path], highest_values: Sequence[int | None]) -> None:
    """Refuse 16-bit images that use little of the range. Each folder may come from another scanner."""
    by_folder = defaultdict(list)
    for path, highest in zip(paths, highest_values, strict=True):
        if highest is not None:
            by_folder[path.parent].append((highest, path))
    for highest, path in map(max, by_folder.values()):
        if highest < _DARKEST_DEEP:
            raise InputError(
                f"{path}: is the brightest 16-bit image read from its folder, but reaches only {highest:,} of 65,535, "
                "so it would be read as nearly black. Scale the images to the whole range, or save them with 8 bits."
            )


class _PixelBudget:
    """Limits the pixels that all threads decode at once, so that memory does not grow with the number of cores."""

    def __init__(self, pixels: int) -> None:
        self._free = pixels
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._free += pixels
                self._changed.notify_all()


_BUDGET = _PixelBudget(MAX_PIXELS)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    with as_input_error(f"{path}: cannot be read as an image"), closing(Image.open(path, formats=_FORMATS)) as file:
        if file.mode in ("I", "F"):
            raise InputError(f"{path}: has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        if file.width * file.height > MAX_PIXELS or max(file.size) > _MAX_FILE_SIDE:
            raise InputError(
                f"{path}: has {file.width:,} by {file.height:,} pixels, but the limit is {MAX_PIXELS:,} in all and "
                f"{_MAX_FILE_SIDE:,} a side. Scale it down, or cut it into tiles."
            )
        with _BUDGET.taking(file.width * file.height):
            yield file


def _in_colour(image: Any) -> Any:
    """Return the image upright, in 8-bit RGB, on a white background."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow would cut them off at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # what lies under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_files(folder: Path) -> list[Path]:
    """Return the images in or below the folder, except hidden ones."""
    return sorted(path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES)


def visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the files in or below the folder. Links are followed, since data sets are often split by linking."""
    if (real := folder.resolve()) in above:
        return []
    entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return [file for path in entries for file in (visible_files(path, above | {real}) if path.is_dir() else [path])]
