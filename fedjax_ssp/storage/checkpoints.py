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

_log = logging.getLogger(__name__)
_CHUNK_BYTES = 2**22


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
                return self._read_arrays(step, document["arrays"]), document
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

    def _read_arrays(self, step: int, names: list[str]) -> dict[str, np.ndarray]:
        import orbax.checkpoint as ocp

        # As NumPy arrays, since they may have been saved from other accelerators.
        wanted = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        with ocp.PyTreeCheckpointer() as reader:
            args = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), restore_args=wanted, partial_restore=True)
            return reader.restore(self._plain / str(step) / "arrays", args=args)

    def save(self, arrays: dict[str, Any], document: dict[str, Any]) -> bool:
        """Start a save. Return whether it did start. A read-only array is not copied first."""
        import orbax.checkpoint as ocp

        def start() -> None:
            if self._manager is None:
                options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
                handlers = {"arrays": _writer(), "document": ocp.JsonCheckpointHandler()}
                self._manager = ocp.CheckpointManager(self._plain, options=options, item_handlers=handlers)
            whole = document | {"format_version": FORMAT_VERSION, "arrays": list(arrays)}
            in_chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
            values = ocp.args.PyTreeSave(jax.tree.map(_unchanging, arrays), in_chunks)
            items = ocp.args.Composite(arrays=values, document=ocp.args.JsonSave(whole))
            self._manager.save((self._manager.latest_step() or 0) + 1, args=items)

        self.wait()
        return self._reporting_failure(start)

    def wait(self) -> bool:
        """Return whether the save in the background, if any, succeeded."""

        def finish() -> None:
            self._manager.wait_until_finished()
            if not self._has_read_back:
                step = self._manager.latest_step()
                self._read_arrays(
                    step, [name for name in self._read_document(step)["arrays"] if name.startswith("server")]
                )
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


def _unchanging(array: Any) -> Any:
    if isinstance(array, jax.Array) or (isinstance(array, np.ndarray) and not array.flags.writeable):
        return array
    return np.array(array)


def _writer() -> Any:
    """Orbax's default holds two more copies of all that it saves: one of its own, and one compressed."""
    import orbax.checkpoint as ocp

    logging.getLogger("absl").addFilter(_is_news)
    kinds = ocp.type_handlers
    handlers = (np.ndarray, kinds.NumpyHandler(deepcopy_host_arrays=False)), (jax.Array, kinds.ArrayHandler())
    registry = kinds.create_type_handler_registry(*handlers)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_ocdbt=False)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at each save that it found no OCDBT files, even where none were asked for."""
    return "Skipping merge of OCDBT" not in str(record.msg)
