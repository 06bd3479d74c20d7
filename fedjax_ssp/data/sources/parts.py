"""Recognises devices, notes, and the training, test and validation splits by the names of files and folders."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

_TRAINING = {"train", "training"}
_HELD_OUT = ({"test", "testing"}, {"val", "valid", "validation", "dev", "eval"})
PLAIN_NAMES = _TRAINING.union(*_HELD_OUT)


def name_of(file: Path) -> str:
    """Return the file's name without its suffix and any `.gz`. This names the file's device."""
    return unicodedata.normalize("NFC", Path(file.stem).stem if file.suffix.lower() == ".gz" else file.stem)


def is_note(file: Path) -> bool:
    return name_of(file).lower() in ("readme", "license")


def training_parts(names: Collection[str]) -> list[str]:
    """Return the names that contain a word such as `train`."""
    return [name for name in names if _words(name) & _TRAINING]


def held_out_parts(names: Collection[str]) -> list[list[str]]:
    """Return the names of test splits, then those of validation splits. An empty group is left out.

    A longer name such as `val_d_oise` counts only beside a name that says training.
    """
    training = training_parts(names)
    words = {name: _words(name) if training else {name.lower()} for name in names if name not in training}
    found = ([name for name in words if words[name] & kind] for kind in _HELD_OUT)
    return [*filter(None, found)]


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
