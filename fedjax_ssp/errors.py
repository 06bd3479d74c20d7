"""The two failures that users are meant to see."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, key or argument is wrong. Raised before any training; the command exits with status 2."""


class RunError(RuntimeError):
    """A run cannot go on. What it had is saved; the command exits with status 1."""


def suggest(word: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """Return a sentence that offers the known word nearest to `word`, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""
