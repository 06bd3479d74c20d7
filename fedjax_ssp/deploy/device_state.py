"""A real device's state, on its own disk."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from pydantic import Field

from fedjax_ssp.config import Config, flatten
from fedjax_ssp.core.variables import DeviceState
from fedjax_ssp.errors import RunError
from fedjax_ssp.features import UNSENT_KEYS
from fedjax_ssp.net import wire
from fedjax_ssp.storage.folder import writing

# What may change while a device's state keeps its meaning.
_FREE = ("data.", "fleet.", "stop.", "eval.", "checkpoint.", "compare.", "runtime.")
_FREE_KEYS = ("model.pretrained", "model.start_from", *UNSENT_KEYS)


def _binding_keys(config: Config) -> dict[str, Any]:
    keys = flatten(json.loads(config.model_dump_json()))
    return {key: value for key, value in keys.items() if not key.startswith(_FREE) and key not in _FREE_KEYS}


_DEFAULTS = _binding_keys(Config())


class Acknowledgement(NamedTuple):
    """What the coordinator tells a device with each order."""

    run: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    arrived: Annotated[int, Field(ge=0)] | None  # the iteration of the last job that it has taken from the device


class StateFolder:
    """A job's state is written before its update leaves, and counts once the coordinator says that it has arrived.

    A coordinator that goes back to a checkpoint finds the device with its newest state that had counted.
    """

    def __init__(self, root: Path, device: int, config: Config, first: DeviceState) -> None:
        self._first = jax.device_get(first.on_device())
        self._is_empty = not jax.tree.leaves(self._first)
        self._root, self._name = root, str(device)
        names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self._first)]
        self._terms = _binding_keys(config) | {"the parts of the state": names}

    def path(self, standing: Acknowledgement) -> Path:
        return self._root / standing.run / self._name

    def read(self, standing: Acknowledgement) -> DeviceState:
        """Safe while a job is going on."""
        folder = self.path(standing)
        for path in () if self._is_empty else (folder / f"pending-{standing.arrived}", folder / "settled"):
            try:
                saved = wire.decode(path.read_bytes())
                self._refuse_other_terms(path, json.loads(saved["terms"]))
                return wire.tree_like(self._first, saved["state"])
            except FileNotFoundError:
                continue
            except (OSError, ValueError, KeyError) as error:
                raise RunError(f"{path}: damaged. Delete it, and the device starts its own state afresh.") from error
        if standing.arrived is not None and jax.tree.leaves(self._first._replace(up=None)) and not folder.exists():
            raise RunError(
                f"{folder}: this device's state is gone. Put it back, or make that folder to start it afresh."
            )
        return self._first

    def _refuse_other_terms(self, path: Path, saved: dict[str, Any]) -> None:
        """The coordinator names the run. Under other keys, it could have one part read as another, and sent."""
        for key, now in self._terms.items():
            if saved.get(key, _DEFAULTS.get(key)) != now:  # a key that a later release added was at its default
                raise RunError(f"{path}: this device's state is of a run that differs in {key}")

    def begin_job(self, standing: Acknowledgement) -> DeviceState:
        folder = self.path(standing)
        for path in () if self._is_empty else list(folder.glob("pending-*")):
            with writing(path):
                path.replace(folder / "settled") if path.name == f"pending-{standing.arrived}" else path.unlink()
        return self.read(standing)

    def end_job(self, standing: Acknowledgement, iteration: int, state: DeviceState) -> None:
        if self._is_empty:
            return
        typed = jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), state.on_device(), self._first)
        path = self.path(standing) / f"pending-{iteration}"
        with writing(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with (partial := path.with_suffix(".partial")).open("wb") as file:
                file.write(wire.encode({"state": wire.arrays(typed), "terms": json.dumps(self._terms)}))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
