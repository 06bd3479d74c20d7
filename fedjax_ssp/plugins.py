"""Finds the user's own code from a `package.module:name` string."""

import importlib
import sys
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import InputError


def search_folder(folder: Path | str | None) -> None:
    """Let `load` find modules in `folder`, after the installed ones."""
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))


def load(reference: str, key: str) -> Any:
    """Import what `reference` names; `key` is the config key to blame."""
    module, _, name = reference.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{key}: cannot load {reference!r}: {error}") from error
