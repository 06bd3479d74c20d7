"""Recognises the training, test and validation splits by the names of their files or folders."""

import re
from collections.abc import Collection

_TRAINING = {"train", "training"}
_HELD_OUT = ({"test", "testing"}, {"val", "valid", "validation", "dev", "eval"})
PLAIN_NAMES = _TRAINING.union(*_HELD_OUT)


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
