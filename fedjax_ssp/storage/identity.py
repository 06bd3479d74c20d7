"""Refuses to continue a run whose settings have changed, and names the changes."""

from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.config import Config, flatten
from fedjax_ssp.errors import InputError, as_input_error
from fedjax_ssp.storage.folder import RunFolder


def refuse_changes(folder: RunFolder, manifest: dict[str, Any]) -> None:
    """Refuse the folder unless it is new, or holds a run with the same manifest."""
    folder.refuse_links()
    if folder.manifest.exists():
        with as_input_error(f"{folder.manifest}: damaged"):
            refuse_differences(folder.read_manifest(), manifest, folder.path)
    else:
        folder.refuse_other_files()


def refuse_differences(saved: dict[str, Any], manifest: dict[str, Any], path: Path) -> None:
    """Refuse a manifest whose keys, data, code or devices differ from the saved one's."""
    # A key that a later release added was at its default.
    keys = flatten(Config()) | saved["keys"]
    changes = [
        f"{key} was {keys[key]!r} and is now {now!r}" for key, now in manifest["keys"].items() if keys[key] != now
    ]
    contents, behaviour = saved["contents"], saved["behaviour"]
    if None in (contents["data.source"], manifest["contents"]["data.source"]):
        # Hosts that share out a folder know it only by its files' bytes.
        is_same = saved.get("files") == manifest["files"]
        contents = contents | {"data.source": manifest["contents"]["data.source"] if is_same else "other files"}
    if changes and manifest["contents"]["data.source"] != contents["data.source"]:
        # Other data changes the keys whose defaults depend on it.
        changes.insert(0, "data.source differs from the run's")
    if not changes:
        changed = [key for key, was in contents.items() if manifest["contents"][key] != was]
        changed += [key for key, was in behaviour.items() if not _alike(was, manifest["behaviour"][key], key)]
        if not changed and saved["devices"] != manifest["devices"][: len(saved["devices"])]:
            changed = ["fleet.table"]
        changes = [f"{key} differs from the run's" for key in dict.fromkeys(changed)]
    if changes:
        raise InputError(f"{path} holds a run with other settings: {'; '.join(changes)}. Choose another --out.")


def _alike(was: list[float] | None, now: list[float] | None, key: str) -> bool:
    """Return whether the user's code gives the same numbers as before, within rounding."""
    if was is None or now is None:
        return was is now
    # A model may compute in bf16, which other accelerators round differently.
    return len(was) == len(now) and np.allclose(was, now, rtol=0.02 if key == "model" else 1e-3, atol=1e-9)
