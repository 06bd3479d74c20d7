"""Tells from their names which files or folders are for training, and which to test on."""

import re
from collections.abc import Collection

_TRAINING = {"train", "training"}
_HELD_OUT = ({"test", "testing"}, {"val", "valid", "validation", "dev", "eval"})
PLAIN_NAMES = _TRAINING.union(*_HELD_OUT)


def training_parts(names: Collection[str]) -> list[str]:
    return [name for name in names if _words(name) & _TRAINING]


def held_out_parts(names: Collection[str]) -> list[list[str]]:
    """Those for tests, then those for validation. `val_d_oise` is one only beside a name that says training."""
    training = training_parts(names)
    words = {name: _words(name) if training else {name.lower()} for name in names if name not in training}
    found = ([name for name, own in words.items() if own & kind] for kind in _HELD_OUT)
    return [*filter(None, found)]


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
