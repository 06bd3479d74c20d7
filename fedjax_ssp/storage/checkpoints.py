"""Saves a run's state in the background with Orbax, and finds the newest whole one."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_ssp.errors import InputError
from fedjax_ssp.storage.folder import FORMAT_VERSION, check_format, for_orbax

# Whether each is compressed. That removes a store's zeros, but takes the memory of another copy.
_ITEMS = {"arrays": True, "copied_rows": False}
_log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._manager: Any = None
        self._stack = ExitStack()
        self._plain = self._stack.enter_context(for_orbax(path))
        self._has_read_back = False

    def newest(self, check: Callable[[dict[str, Any]], None]) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        """Return the arrays and the document. `check` raises if the logs do not reach as far as a document."""
        steps = sorted((int(path.name) for path in self._path.glob("*") if path.name.isdecimal()), reverse=True)
        for step in steps:
            folder = self._path / str(step)
            try:
                check(document := self._read_document(step))
                parts = [self._read_arrays(step, item, document[item]) for item in _ITEMS if item in document]
                return {name: array for part in parts for name, array in part.items()}, document
            except InputError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds
                _log.warning("Checkpoint %s cannot be used: %s", folder, str(error)[:200])
        if steps:
            raise InputError(f"{self._path}: no checkpoint can be used; delete this folder to start the run again")
        return None

    def _read_document(self, step: int) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
            document = reader.restore(self._plain / str(step) / "document")
        check_format(document, self._path / str(step))
        return document

    def _read_arrays(self, step: int, item: str, names: list[str]) -> dict[str, np.ndarray]:
        import orbax.checkpoint as ocp

        # As NumPy arrays, since they may have been saved from other accelerators.
        wanted = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        with ocp.PyTreeCheckpointer() as reader:
            args = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), restore_args=wanted, partial_restore=True)
            return reader.restore(self._plain / str(step) / item, args=args)

    def save(self, arrays: dict[str, Any], document: dict[str, Any]) -> bool:
        """Start a save. Return whether it did start. Read-only NumPy arrays are written as they are, with no copy."""
        import orbax.checkpoint as ocp

        def start() -> None:
            if self._manager is None:
                options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
                handlers = {item: _writer(compresses) for item, compresses in _ITEMS.items()}
                handlers["document"] = ocp.JsonCheckpointHandler()
                self._manager = ocp.CheckpointManager(self._plain, options=options, item_handlers=handlers)
            parts = _by_item(arrays)
            whole = document | {"format_version": FORMAT_VERSION} | {item: list(part) for item, part in parts.items()}
            values = {item: ocp.args.PyTreeSave(part) for item, part in parts.items()}
            items = ocp.args.Composite(**values, document=ocp.args.JsonSave(whole))
            self._manager.save((self._manager.latest_step() or 0) + 1, args=items)

        self.wait()
        return self._reporting_failure(start)

    def wait(self) -> bool:
        """Return whether the save in the background, if any, succeeded."""

        def finish() -> None:
            self._manager.wait_until_finished()
            if not self._has_read_back:
                step = self._manager.latest_step()
                document = self._read_document(step)
                for item in _ITEMS:
                    if names := [name for name in document.get(item, ()) if name.startswith("server")]:
                        self._read_arrays(step, item, names)
                self._has_read_back = True

        return self._manager is None or self._reporting_failure(finish)

    def close(self) -> None:
        if self._manager is not None:
            self._reporting_failure(self._manager.close)
        self._stack.close()

    def _reporting_failure(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:  # a failed save should not end the training
            _log.warning("A checkpoint in %s could not be saved; the last whole one stands: %.400s", self._path, error)
            self._manager = None
            return False
        return True


def _by_item(arrays: dict[str, Any]) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and array.flags.owndata and not array.flags.writeable:
            parts.setdefault("copied_rows", {})[name] = array
        else:
            parts.setdefault("arrays", {})[name] = array if isinstance(array, jax.Array) else np.array(array)
    return parts


def _writer(compresses: bool) -> Any:
    import orbax.checkpoint as ocp

    kinds = ocp.type_handlers
    handlers = (np.ndarray, kinds.NumpyHandler(deepcopy_host_arrays=False)), (jax.Array, kinds.ArrayHandler())
    registry = kinds.create_type_handler_registry(*handlers)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=compresses)
