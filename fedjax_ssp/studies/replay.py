"""Computes a run again from its event log."""

import json

import jax
import numpy as np

from fedjax_ssp.config import with_keys
from fedjax_ssp.errors import InputError
from fedjax_ssp.executors.serial import SerialExecutor
from fedjax_ssp.models.network import Variables
from fedjax_ssp.setup.experiment import Experiment, UserCode, prepare
from fedjax_ssp.setup.federation import find_sites
from fedjax_ssp.simulate import Player
from fedjax_ssp.storage.folder import RunFolder
from fedjax_ssp.storage.journal import read_event
from fedjax_ssp.storage.saved_model import read_model

_READ_REPORTS_EVERY = 4096


def largest_difference(folder: RunFolder, source: str | None) -> float:
    """Between the saved model and the replayed one. `source` holds all devices' rows, if they kept their own files."""
    saved = read_model(folder.path)
    if folder.read_manifest()["own_model"]:
        raise InputError(f"{folder.path}: its module came from Python, so the command cannot build it")
    keys = {"runtime.engine": "simulator", "fleet.table": None, "fleet.availability": None}
    config = folder.read_config()
    if find_sites(config) is None:
        keys["fleet.table"] = config.fleet.table
    elif source is None:
        raise InputError("--data: the devices kept their own files; give one file with all their rows and device ids")
    experiment = prepare(with_keys(config, keys | {"data.source": source or config.data.source}), None, UserCode())
    replayed = replay(experiment, folder).collections()
    differences = jax.tree.map(lambda one, other: np.abs(one.astype(float) - other).max(), replayed, saved)
    return float(np.max(jax.tree.leaves(differences)))


def replay(experiment: Experiment, folder: RunFolder) -> Variables:
    """Return the final model that the folder's events lead to."""
    federation = experiment.federation
    names = folder.read_manifest()["devices"]
    if list(map(str, names)) != list(map(str, federation.names)):
        raise InputError(f"{folder.path}: its devices are not those of the data")
    executor = SerialExecutor(experiment.task, federation.data, experiment.shapes)
    player, index = (
        Player(executor, experiment.workload.sizes, lambda _: 0),
        {name: at for at, name in enumerate(names)},
    )
    with folder.events.open(encoding="utf-8", newline="\n") as lines:
        for number, text in enumerate(lines, 1):
            try:
                line = json.loads(text)
                event = read_event(line, index)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{folder.events}, line {number}: damaged ({error})") from error
            if line.get("reason") == "wrong shape":
                raise InputError(f"{folder.events}, line {number}: a malformed update cannot be computed again")
            player.play([event] if event else [])
            if number % _READ_REPORTS_EVERY == 0:
                executor.reports()
    return jax.device_get(executor.model())
