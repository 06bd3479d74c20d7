"""Decodes an image file as a model wants it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp import hub
from fedjax_ssp.errors import InputError, blaming

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# Pillow would otherwise hand a PostScript file to an interpreter, whatever its name.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_BILINEAR, _MAX_SIDE = 2, 4096


@dataclass(frozen=True)
class Preprocessing:
    side: int
    shortest: int | None = None  # the shorter side is brought to this, and the middle cut out; else both are squeezed
    resample: int = _BILINEAR
    mean: Sequence[float] = (0.0,)
    deviation: Sequence[float] = (1.0,)

    FILE = "preprocessor_config.json"

    @staticmethod
    def of_model(model: str) -> "Preprocessing":
        config, path = hub.model_config(model), hub.optional_file(model, Preprocessing.FILE)
        saved = hub.read_settings(path)

        def side(size: Any) -> int:
            return int(size if isinstance(size, int) else size.get("shortest_edge") or size["height"])

        with blaming(f"{path}: damaged"):
            size, is_cropped = side(saved.get("size", config["image_size"])), saved.get("do_center_crop")
            final = side(saved["crop_size"]) if is_cropped else size
            if not 0 < final <= size <= _MAX_SIDE:
                raise ValueError("its sizes cannot be used")
            scaling = [tuple(np.ravel(saved.get(name, 0.5)).tolist()) for name in ("image_mean", "image_std")]
            mean, deviation = scaling if saved.get("do_normalize", True) else [(0.0,), (1.0,)]
            return Preprocessing(final, size if is_cropped else None, saved.get("resample", _BILINEAR), mean, deviation)

    def decode(self, path: Path) -> np.ndarray:
        image = open_image(path)
        if self.shortest is None:
            return np.asarray(image.resize((self.side, self.side), self.resample))
        width, height = (self.shortest * side // min(image.size) for side in image.size)
        left, top = (width - self.side) // 2, (height - self.side) // 2
        resized = image.resize((width, height), self.resample)
        return np.asarray(resized.crop((left, top, left + self.side, top + self.side)))


def open_image(path: Path) -> Any:
    """Upright, in three colours of 8 bits."""
    with _opened(path) as file:
        return _in_colour(file)


def checked_image(path: Path) -> int | None:
    """Read all of the file. If its pixels have 16 bits, return the highest."""
    with _opened(path) as file:
        file.draft(None, (1, 1))
        _in_colour(file)
        return int(np.max(file)) if file.mode.startswith("I;16") else None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    with blaming(f"{path}: cannot be read as an image"), Image.open(path, formats=_FORMATS) as file:
        if file.mode in ("I", "F"):
            raise InputError(f"{path}: has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        yield file


def _in_colour(file: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Pillow would cut them off at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # what lies under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_files(folder: Path) -> list[Path]:
    """All that lie in or below it, but for hidden ones."""
    return sorted(path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES)


def visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Links are followed, since data sets are often split by linking."""
    if (real := folder.resolve()) in above:
        return []
    entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return [file for path in entries for file in (visible_files(path, above | {real}) if path.is_dir() else [path])]
