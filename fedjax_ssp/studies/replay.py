"""Computes a run again from its event log."""

import json

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from fedjax_ssp.config import with_keys
from fedjax_ssp.errors import InputError
from fedjax_ssp.executors.serial import SerialExecutor
from fedjax_ssp.loop import play
from fedjax_ssp.models.network import Variables
from fedjax_ssp.setup.experiment import Experiment, prepare
from fedjax_ssp.setup.federation import find_sites
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.storage.journal import read_event
from fedjax_ssp.storage.saved_model import read_model

_READ_REPORTS_EVERY = 4096


def largest_difference(folder: RunFolder, source: str | None, trust_code: bool = False) -> float:
    """Between the saved model and the replayed one. `source` holds all devices' rows, if they kept their own files."""
    saved = read_model(folder.path)
    if folder.read_manifest()["own_model"]:
        raise InputError(f"{folder.path}: its module came from Python, so the command cannot build it")
    keys = {"runtime.engine": "simulator", "fleet.table": None, "fleet.availability": None}
    config = folder.read_config(trust_code)
    if find_sites(config) is None:
        keys["fleet.table"] = config.fleet.table
    elif source is None:
        raise InputError("--data: the devices kept their own files; give one file with all their rows and device ids")
    config = with_keys(config, keys | {"data.source": source or config.data.source})
    # Real devices keep back the mean of a column with very few numbers, so the scaling is taken as they agreed it.
    encoding = (manifest := folder.read_manifest())["encoding"]
    kept = {name: getattr(encoding, name) for name in ("table", "mean", "deviation")} if encoding.table else {}
    kept |= {"input_shape": encoding.input_shape} if kept else {}
    replayed = replay(prepare(config, None, UserCode(), earlier=manifest, kept=kept), folder).collections()
    flat = flatten_dict(replayed)
    differences = [np.abs(flat[path].astype(float) - leaf).max() for path, leaf in flatten_dict(saved).items()]
    return float(np.max(jax.tree.leaves(differences)))


def replay(experiment: Experiment, folder: RunFolder) -> Variables:
    """Return the final model that the folder's events lead to."""
    federation = experiment.federation
    names = folder.read_manifest()["devices"]
    if list(map(str, names)) != list(map(str, federation.names)):
        raise InputError(f"{folder.path}: its devices are not those of the data")
    executor = SerialExecutor(experiment.task, federation.data, experiment.shapes.stores)
    shares, index = federation.data.shares(), {name: at for at, name in enumerate(names)}
    with folder.events.open(encoding="utf-8", newline="\n") as lines:
        for number, text in enumerate(lines, 1):
            try:
                line = json.loads(text)
                event = read_event(line, index)
                play([event] if event else [], executor, shares, lambda _: 0)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{folder.events}, line {number}: damaged ({error})") from error
            if line.get("reason") == "wrong shape":
                raise InputError(f"{folder.events}, line {number}: a malformed update cannot be computed again")
            if number % _READ_REPORTS_EVERY == 0:
                executor.reports()
    return jax.device_get(executor.model())
