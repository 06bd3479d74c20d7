"""The memory of a language model's training job, from XLA's `memory_analysis()`. It compiles, and trains nothing."""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np

import fedjax_ssp as fs
from fedjax_ssp.core.variables import Batch
from fedjax_ssp.setup.experiment import Experiment, prepare
from fedjax_ssp.setup.user_code import UserCode

_TOKENS_A_STEP = 8192
_LANES = 8


def experiment(keys: dict[str, Any], examples: int, context: int, vocabulary: int) -> Experiment:
    ids = np.linspace(0, vocabulary - 1, 4 * examples * context).astype(np.int32).reshape(-1, context)
    usual = {"model.name": "transformer", "data.task": "next_token", "data.devices": 2, "local.batch_size": examples}
    config = fs.load_config(None, usual | {"runtime.executor": "serial"} | keys)
    return prepare(config, fs.from_arrays(ids, ids), UserCode())


def mebibytes(lowered: Any) -> float:
    found = lowered.compile().memory_analysis()
    return (found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes) / 2**20


def contexts() -> None:
    """Print a job's memory at each context, with equal tokens a step."""
    for rematerialise in (False, True):
        for context in (512, 1024, 4096, 8192):
            ready = experiment({"model.rematerialise": rematerialise}, _TOKENS_A_STEP // context, context, 256)
            job = ready.simulation().sketch().job().lower()
            print(f"{rematerialise=}, a context of {context}: {mebibytes(job):,.0f} MiB", flush=True)


def lanes() -> None:
    """Print the memory of a gradient in several lanes, which share a frozen embedding and head of SmolLM2's size."""
    keys = {"model.width": 576, "model.depth": 1, "model.frozen": ["head/*", "embed_tokens.weight"]}
    task = experiment(keys, 4, 128, 49152).task
    ids: Any = np.zeros((_LANES, 4, 128), np.int32)
    batch = Batch(ids, ids, np.ones((_LANES, 4), bool))
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((_LANES, *leaf.shape), leaf.dtype), task.start.params)

    def loss(objective: Any, params: Any, frozen: Any, batch: Batch) -> jax.Array:
        return objective.training_loss(task.start._replace(params=params, frozen=frozen), batch, None)[0]

    for platform in ("cpu", "gpu"):
        gradient = jax.grad(partial(loss, task.objective.tuned_for(platform)))
        step = jax.jit(jax.vmap(gradient, (0, None, 0))).lower(params, task.start.frozen, batch)
        print(f"{_LANES} lanes, in the chunks of a {platform}: {mebibytes(step):,.0f} MiB", flush=True)


if __name__ == "__main__":
    parts = {"contexts": contexts, "lanes": lanes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
