"""The content of `run.json`: all that must stay the same for a run to be resumed."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_ssp.config import KEYS, Config, flatten
from fedjax_ssp.core.fetching import in_memory
from fedjax_ssp.data.federated import PROBE_EXAMPLES
from fedjax_ssp.models.objective import each_example
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.revisions import hub_models
from fedjax_ssp.storage.folder import FORMAT_VERSION


def describe(experiment: Experiment) -> dict[str, Any]:
    """Return the content of `run.json`. Files are known by digests of their contents, so they may move."""
    federation, user_code = experiment.federation, experiment.user_code
    start = experiment.task.start.without_pretrained()
    pretrained = experiment.network.pretrained
    shapes: list[Any] = [
        (jax.tree_util.keystr(path), leaf.shape, leaf.dtype.name) for path, leaf in jax.tree.leaves_with_path(start)
    ]
    given = user_code.params is not None or experiment.config.model.start_from
    given_weights = _digest(*map(np.asarray, jax.tree.leaves(start))) if given else None
    if experiment.trainers:  # a checkpoint holds the other weights, so their first values may differ
        shapes, given_weights = [*sorted(experiment.trainers.model.weights)], experiment.trainers.frozen_digest()
    keys = fixed_values(experiment.config)
    is_served = experiment.config.is_served
    if is_served:  # more sites may be invited
        del keys["data.devices"], keys["fleet.concurrency"]
    if user_code.method:  # which `contents` names
        del keys["method.name"]
    return {
        "format_version": FORMAT_VERSION,
        "knows_patience": True,  # without this, the run began when the default stop was a number of updates alone
        "own_model": user_code.model is not None,
        "keys": keys,
        "contents": {
            "data.source": experiment.data_digest(),
            "fleet.table": None if is_served else federation.fleet.speeds_digest(),
            "fleet.availability": federation.fleet.hours_digest(),
            "model.pretrained": pretrained and pretrained.digest,
            "model": _digest(repr(shapes).encode()),
            "model.start_from (or params)": given_weights,
            "model.metrics": list(experiment.task.objective.metrics),
            "method": _name(user_code.method),
            "augment": _name(user_code.augment),
        },
        "hub_models": hub_models(experiment.config),
        "files": _digest("".join(experiment.file_digests).encode()),
        "behaviour": _behaviour(experiment),
        "encoding": experiment.task.objective.encoding.to_json(),
        "devices": federation.names,
        "step_seconds": federation.fleet.step_seconds.tolist(),
    }


def fixed_values(config: Config) -> dict[str, Any]:
    """Return the values that must stay the same when a run is resumed, by key."""
    return {key: value for key, value in flatten(config).items() if KEYS[key].fixed_on_resume}


def _name(function: Any) -> str | None:
    return function and getattr(function, "__name__", "own")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(b"".join(part if isinstance(part, bytes) else part.tobytes() for part in parts)).hexdigest()


def _behaviour(experiment: Experiment) -> dict[str, list[float] | None]:
    """Return fingerprints of the user's model, loss and optimiser: what each computes from fixed inputs."""
    task, data, user_code = experiment.task, experiment.federation.data, experiment.user_code
    x, y = in_memory(task.on_disk, data.x[:PROBE_EXAMPLES], data.y[:PROBE_EXAMPLES])

    def wave(like: Any) -> jax.Array:
        return jnp.cos(jnp.arange(like.size) % 7).reshape(like.shape).astype(like.dtype)

    def first_outputs() -> np.ndarray:
        outputs = jax.tree.leaves(jax.jit(task.objective.outputs)(task.start, x))
        sizes = np.abs(np.concatenate([np.asarray(leaf, float).ravel() for leaf in outputs]))
        return np.array([part.sum() for part in np.array_split(sizes, 4)])

    @jax.jit
    def loss_values() -> jax.Array:
        outputs = jax.eval_shape(task.objective.outputs, task.start, x)
        encoding = task.objective.encoding
        labels = encoding.finish_labels(jnp.asarray(y))
        return each_example(task.objective.loss, jax.tree.map(wave, outputs), labels, encoding.labels.some_are_ignored)

    @jax.jit
    def step_sizes() -> jax.Array:
        optimizer = task.local.optimizer(task.numbers, 0, 0)
        params = jax.tree.map(wave, task.start.trained)
        state = optimizer.init(params)
        sizes = []
        for factor in (1.0, -3.0, 0.5):
            updates, state = optimizer.update(jax.tree.map(lambda p, f=factor: f * p + 1, params), state, params)
            sizes.append(sum(jnp.abs(leaf).astype(float).mean() for leaf in jax.tree.leaves(updates)))
        return jnp.array(sizes)

    probes: dict[str, Any] = {
        "model": (user_code.model is not None or ":" in experiment.config.model.name, first_outputs),
        "loss": (user_code.loss or experiment.config.model.loss, loss_values),
        "optimizer": (user_code.optimizer, step_sizes),
    }
    return {key: np.nan_to_num(probe()).tolist() if given else None for key, (given, probe) in probes.items()}
