"""Writes and loads the model of a run folder."""

import logging
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from pydantic import TypeAdapter

from fedjax_ssp.buckets.copies import with_urls
from fedjax_ssp.buckets.mirror import mirror_of
from fedjax_ssp.core.trees import require_shapes
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.errors import InputError, RunError, as_input_error
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.simulate.hosts import highest_of_all_hosts, is_first_host
from fedjax_ssp.storage.baseline import read_baseline
from fedjax_ssp.storage.folder import FORMAT_VERSION, RunFolder, for_orbax
from fedjax_ssp.storage.hosts import orbax_hosts, refusing_together
from fedjax_ssp.storage.in_buckets import model_folder
from fedjax_ssp.storage.unfinished_model import read_unfinished
from fedjax_ssp.storage.weights import write_weights

_log = logging.getLogger(__name__)


def write_model(path: Path, variables: dict[str, Any], encoding: Encoding) -> None:
    """Write the variables with Orbax. The scaling is added, for users who read the model without this package."""
    tree = jax.tree.map(np.asarray, _without_empty_arrays(variables))
    if encoding.arrays.mean is not None:
        tree["inputs"] = {"mean": np.array(encoding.arrays.mean), "deviation": np.array(encoding.arrays.deviation)}
    if encoding.scales_targets:
        tree["targets"] = {"mean": np.array(encoding.labels.mean), "deviation": np.array(encoding.labels.deviation)}
    _write(path, tree)


def model_only_manifest(encoding: Encoding, devices: list[str], **more: Any) -> dict[str, Any]:
    """Return the `run.json` of a model that comes with no checkpoint, as a regression's or a site's copy."""
    blank: dict[str, Any] = {"own_model": False, "contents": {}, "keys": {}, "behaviour": {}, "step_seconds": []}
    return {
        "format_version": FORMAT_VERSION,
        **blank,
        "encoding": encoding.to_json(),
        "devices": devices,
        "has_own_personal": True,  # if it has any
    } | more


def write_trained(folder: RunFolder, model: TrainedModel) -> None:
    """Write the shared model and, under `model.personal`, each device's personal weights."""
    if own := model._network.of_trainer:
        write_weights(folder.weights, own.arrays(model._variables))
        return
    write_model(folder.model, model.variables, model._encoding)
    if model._personal and model._personal.rows:
        _write(folder.personal, {"params": model._personal.rows})


def _takes_part(path: Path) -> bool:
    """Return whether this host helps to write a model. For a bucket, the first host writes it alone."""
    return is_first_host() or mirror_of(path) is None


def _write(path: Path, tree: dict[str, Any]) -> None:
    import orbax.checkpoint as ocp

    if not _takes_part(path):
        return
    hosts = orbax_hosts(alone=mirror_of(path) is not None)
    try:
        with for_orbax(path) as plain, ocp.StandardCheckpointer(multiprocessing_options=hosts) as checkpointer:
            checkpointer.save(plain, tree, force=True)
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise RunError(f"{path}: cannot be written: {str(error)[:300]}") from error


def try_saving(folder: RunFolder, variables: dict[str, Any], encoding: Encoding) -> None:
    """Write a model and read it back, so that no run trains for hours and then loses its result."""
    trial = folder.path / ".trial"
    try:
        if is_first_host():
            if trial.is_symlink():
                trial.unlink()
            shutil.rmtree(trial, ignore_errors=True)
        highest_of_all_hosts(0)
        refusal = f"{folder.path}: this model cannot be saved here and read again."
        with refusing_together(f"{refusal} Another host says why."):
            try:
                write_model(trial, variables, encoding)
                if _takes_part(trial):
                    _require_whole(_read(trial), variables, trial)
            except (InputError, RunError) as error:
                raise InputError(f"{refusal} {error}") from error
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def read_model(path: str | Path) -> dict[str, Any]:
    """Return the variables of a run folder's final model."""
    with model_folder(path) as folder:
        folder.refuse_own_trainer()
        if not folder.model.is_dir():
            raise InputError(f"{folder.path}: the run has no model yet; run its train command again to finish it")
        return _read(folder.model)


def load_model(
    path: str | Path, model: Any = None, *, trust_code: bool = False, device: str | int | None = None
) -> TrainedModel:
    """Load the model of a run folder, or of a site's folder of keys.

    If the run is unfinished, this is the model at its last checkpoint. A warning says so, and so does `is_finished`.

    Args:
        path: The folder, or its `gs://` or `s3://` URL.
        model: The module that was given to `train`, if one was.
        trust_code: The run may name a factory of your own, or of Flax. Any other code runs only with this.
        device: Whose personal weights to use, if the run has `model.personal`.

    Example:
        >>> _ = fs.train(data=fs.from_arrays(x, y), config=config, out="kept")
        >>> fs.load_model("kept").classes
        ['no', 'yes']
    """
    with model_folder(path) as folder:
        return load_from(folder, model, trust_code, device)


def load_from(folder: RunFolder, model: Any, trust_code: bool, device: str | int | None) -> TrainedModel:
    """Load the model of a folder on this machine."""
    folder.refuse_own_trainer()
    manifest = folder.read_manifest()
    if manifest["own_model"] and model is None:
        raise InputError(f"{folder.path}: its module came from Python; use fedjax_ssp.load_model(folder, module)")
    config = folder.read_config(trust_code, keys=["model.name"] if model is None else [])
    with as_input_error(f"{folder.manifest}: damaged"):
        network = build_network(config, manifest["encoding"], model)
        translation = TypeAdapter(Translation).validate_python(manifest.get("translation", {}))
    if network.pretrained and network.pretrained.digest != manifest["contents"].get("model.pretrained"):
        raise InputError(f"model.pretrained: the files of {network.pretrained.name} are not those of {folder.path}")
    names = [*map(str, manifest["devices"])]
    unfinished = read_unfinished(folder, network.start, len(names))
    saved = unfinished.variables if unfinished else read_model(folder.path)
    _require_whole(saved, network.start.collections(), folder.model)
    variables = with_values(network.start, saved, str(folder.checkpoints if unfinished else folder.model))
    loaded = TrainedModel(
        network, variables, manifest["encoding"], config, None, translation, _baseline=read_baseline(folder)
    )
    if unfinished:
        loaded = loaded._of_unfinished_run(unfinished.updates)
        _log.warning(
            "%s is an unfinished run. This is its model at its last checkpoint, after %s updates.",
            with_urls(folder.path),
            f"{unfinished.updates:,}",
        )
    if variables.personal is None or manifest.get("has_own_personal"):  # a site's copy has its own personal weights
        is_this_device = variables.personal and [str(device)] == names
        return loaded if device is None or is_this_device else loaded.for_device(device)
    rows = unfinished.personal if unfinished else _read_personal(folder, variables.personal, len(names))
    shared = loaded._with_personal_weights(names, rows)
    return shared if device is None else shared.for_device(device)


def _read_personal(folder: RunFolder, like: dict[str, Any], devices: int) -> dict[str, Any] | None:
    if not folder.personal.exists():
        return None
    with as_input_error(f"{folder.personal}: damaged"):
        rows = _read(folder.personal)["params"]
        require_shapes(f"{folder.personal}: each array", rows, like, leading=(devices,))
    return rows


def _read(path: Path) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    damaged = as_input_error(f"{path}: damaged; run the train command again to rewrite it")
    hosts = orbax_hosts(alone=mirror_of(path) is not None)
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=hosts)
    with damaged, for_orbax(path) as plain, ocp.Checkpointer(handler, multiprocessing_options=hosts) as checkpointer:
        return {name: part for name, part in checkpointer.restore(plain).items() if name not in ("inputs", "targets")}


def _without_empty_arrays(variables: dict[str, Any]) -> dict[str, Any]:
    """Drop the arrays of size zero, which Orbax refuses."""
    return unflatten_dict({path: leaf for path, leaf in flatten_dict(variables).items() if getattr(leaf, "size", 1)})


def _require_whole(saved: dict[str, Any], variables: dict[str, Any], path: Path) -> None:
    if absent := flatten_dict(_without_empty_arrays(variables)).keys() - flatten_dict(saved).keys():
        raise InputError(f"{path}: has no values for the module's {'/'.join(min(absent))}")
