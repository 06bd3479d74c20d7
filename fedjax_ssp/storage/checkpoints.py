"""Saves a run's state in the background with Orbax, and finds the newest whole one."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.errors import InputError
from fedjax_ssp.storage.folder import FORMAT_VERSION, check_format

_log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._manager: Any = None

    def newest(self, check: Callable[[dict[str, Any]], None]) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        """Return the arrays and the document. `check` raises if the logs do not reach as far as a document."""
        import orbax.checkpoint as ocp

        steps = sorted((int(path.name) for path in self._path.glob("*") if path.name.isdigit()), reverse=True)
        for step in steps:
            folder = self._path / str(step)
            try:
                with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
                    document = reader.restore(folder / "document")
                check_format(document, folder)
                check(document)
                # As NumPy arrays, since they may have been saved from other accelerators.
                wanted = dict.fromkeys(document["arrays"], ocp.RestoreArgs(restore_type=np.ndarray))
                with ocp.PyTreeCheckpointer() as reader:
                    return reader.restore(folder / "arrays", restore_args=wanted), document
            except InputError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds
                _log.warning("Checkpoint %s cannot be used: %s", folder, str(error)[:200])
        if steps:
            raise InputError(f"{self._path}: no checkpoint can be used; delete this folder to start the run again")
        return None

    def save(self, arrays: dict[str, Any], document: dict[str, Any]) -> bool:
        """Start a save. Return whether it did start."""
        import orbax.checkpoint as ocp

        def start() -> None:
            if self._manager is None:
                options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
                self._manager = ocp.CheckpointManager(self._path, options=options)
            whole = document | {"format_version": FORMAT_VERSION, "arrays": list(arrays)}
            items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), document=ocp.args.JsonSave(whole))
            self._manager.save((self._manager.latest_step() or 0) + 1, args=items)

        self.wait()
        return self._reporting_failure(start)

    def wait(self) -> bool:
        """Return whether the save in the background, if any, succeeded."""
        return self._manager is None or self._reporting_failure(self._manager.wait_until_finished)

    def close(self) -> None:
        if self._manager is not None:
            self._reporting_failure(self._manager.close)

    def _reporting_failure(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:  # a failed save should not end the training
            _log.warning("A checkpoint in %s could not be saved; the last whole one stands: %s", self._path, error)
            self._manager = None
            return False
        return True
