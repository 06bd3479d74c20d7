"""Finds the user's own code from a `package.module:name` string, and refuses code that someone else's run names."""

import functools
import hashlib
import importlib
import importlib.metadata
import inspect
import re
import sys
import sysconfig
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedjax_ssp.errors import InputError

_LIBRARIES = re.compile(r"(flax\.(linen|nnx)|optax|fedjax_ssp\.(methods|models\.zoo))(\.|$)")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_folders: list[Path] = []


def search_folder(folder: Path | str | None) -> None:
    """Let `load` find modules in `folder`, after the installed ones."""
    if folder and Path(folder).resolve() not in _folders:
        _folders.append(Path(folder).resolve())


def load(reference: str, key: str) -> Any:
    """Import what `reference` names; `key` is the config key to blame."""
    # Only now, since any library's optional import would be looked for there too.
    sys.path += [str(folder) for folder in _folders if str(folder) not in sys.path]
    module, _, name = reference.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{key}: cannot load {reference!r}: {error}") from error


def source_digest(reference: str, key: str) -> str:
    """Return a hash of the module that defines `reference`. It is empty for a library, or without source."""
    found = load(reference, key)
    module = inspect.getmodule(getattr(found, "func", found))
    if module is None or _LIBRARIES.match(module.__name__):
        return ""
    try:
        return hashlib.sha256(inspect.getsource(module).strip().encode()).hexdigest()
    except (OSError, TypeError):
        return ""


def require_own_code(reference: str, key: str, run_folder: Path) -> None:
    """Refuse a name from a run's config unless the code is the user's own, or Flax's or optax's."""

    def require(module: str) -> None:
        if where := _foreign_place(module, run_folder):
            raise InputError(
                f"{key}: {run_folder} names {reference!r}, which is code in {where}. "
                "If you trust the run's author, add --trust-code (from Python, trust_code=True)."
            )

    require(reference.partition(":")[0])
    _folders[:] = [folder for folder in _folders if not folder.is_relative_to(run_folder)]
    found = load(reference, key)
    while isinstance(found, functools.partial):
        found = found.func
    # The user's module also holds all that it imports, such as `from os import system`.
    if not any(base.__module__.startswith("flax.") for base in getattr(found, "__mro__", ())):
        require(getattr(found, "__module__", None) or "builtins")


def _foreign_place(module: str, run_folder: Path) -> str | None:
    """Return where the module lies, in words, if it is not the user's own or an allowed library's."""
    top = module.partition(".")[0]
    if top == "__main__":
        return None
    files = _locate(module)
    if any(file.is_relative_to(run_folder) for file in files):
        return "the run folder"
    if _LIBRARIES.match(module):
        return None
    if top in ("fedjax_ssp", "flax"):
        return f"a part of {top} that holds no models"
    installed = any(_PACKAGE_FOLDERS & set(file.parts) for file in files)
    if installed:
        return None if _is_users_package(top) else "an unrelated package"
    in_python = any(file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) for file in files)
    return "the standard library" if in_python or (top in sys.stdlib_module_names and not files) else None


def _locate(module: str) -> list[Path]:
    """Return the files that importing `module` would run, without running any."""
    top, *parts = module.split(".")
    try:
        spec = find_spec(top)
        if spec is None or spec.origin is None:  # a namespace package gains every folder of its name
            spec = PathFinder.find_spec(top, [*sys.path, *map(str, _folders)]) or spec
    except (ImportError, ValueError):
        return []
    files = []
    while spec:
        inside = list(spec.submodule_search_locations or ())
        if spec.has_location and spec.origin:
            files.append(spec.origin)
        elif not parts:
            files += inside
        spec = PathFinder.find_spec(parts.pop(0), inside) if parts else None
    return [Path(file).resolve() for file in files]


def _is_users_package(top: str) -> bool:
    """Return whether the package was installed from a folder, a file or a repository, or builds on this library."""

    def is_own(name: str) -> bool:
        package = importlib.metadata.distribution(name)
        direct = package.read_text("direct_url.json") and "conda" not in (package.read_text("INSTALLER") or "")
        return bool(direct) or any(re.match("fedjax[-_]ssp", need) for need in package.requires or ())

    return all(map(is_own, importlib.metadata.packages_distributions().get(top, ())))
