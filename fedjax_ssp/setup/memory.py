"""Fits a simulation into the accelerators' memory, by choosing its executor and its micro-batch."""

import logging
from dataclasses import replace
from typing import Any

import jax

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, given_keys, with_keys
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.network import Network
from fedjax_ssp.privacy.differential import uses_dp_sgd
from fedjax_ssp.setup.task import with_sharding
from fedjax_ssp.simulate.choice import Simulation
from fedjax_ssp.simulate.memory import Footprint, usable

_CHOSEN = ("runtime.executor", "local.micro_batch")
_WORTH_OFFLOADING = 0.1  # the devices' part of the memory
_log = logging.getLogger(__name__)


def with_earlier_choices(config: Config, earlier: dict[str, Any] | None) -> Config:
    """Return the config with what was chosen when the run began, since a checkpoint and the results depend on it."""
    began_with, given = earlier["keys"] if earlier else {}, given_keys(config)
    unusual = {key: began_with[key] for key in _CHOSEN if began_with.get(key) not in (None, "mesh", "serial")}
    return with_keys(config, {key: value for key, value in unusual.items() if key not in given})


def fitted_to_memory(simulation: Simulation, network: Network) -> Simulation:
    """Return the simulation with the keys that the config leaves open chosen so that it fits, or comes nearest."""
    if not (limit := simulation.memory_limit()):
        return simulation
    if "runtime.executor" in given_keys(simulation.config) or jax.process_count() > 1:
        return _with_micro_batches(simulation, limit)
    if simulation.sketch().stored.devices <= usable(limit) // 2:
        resident = _with_micro_batches(simulation, limit)
        found = _least(resident)
        if found.total <= usable(limit) or found.stored.devices < _WORTH_OFFLOADING * limit:
            return resident
    config = with_keys(simulation.config, {"runtime.executor": "offload"})
    offloaded = replace(simulation, config=config, task=with_sharding(simulation.task, config, network))
    return _with_micro_batches(offloaded, limit)


def require_fit(simulation: Simulation, is_resumed: bool) -> None:
    """Refuse a simulation that is too large for the accelerators, and warn of one that leaves little margin."""
    limit, found = simulation.memory_limit(), _least(simulation)
    assert limit
    if found.total > limit:
        raise InputError(too_large(simulation, found, limit, is_resumed))
    if found.total > usable(limit):
        _log.warning("The run fills %.0f%% of an accelerator's memory, and may run out.", 100 * found.total / limit)


def too_large(simulation: Simulation, found: Footprint, limit: int, is_resumed: bool = False) -> str:
    """Return what the run needs, and what would lower that."""
    stored, working = sum(found.stored), found.total - sum(found.stored)
    needs = (
        f"The run needs at least {found.total / 1e6:,.1f} MB on an accelerator that has {limit / 1e6:,.1f}: "
        f"{stored / 1e6:,.1f} of weights, state and examples, and {working / 1e6:,.1f} to work in."
    )
    if is_resumed:
        return (
            f"{needs} It keeps the executor and the micro-batch with which it began. Continue it with more memory, or "
            "lower runtime.data_memory_mb or runtime.block_width if they are high."
        )
    return f"{needs} Try to {', or '.join(_advice(simulation.config, found))}."


def _advice(config: Config, found: Footprint) -> list[str]:
    has_one_host = jax.process_count() == 1
    advice = ["lower runtime.block_width"] if found.lanes > 1 else []
    if found.job > found.server_step and _examples_at_once(config) > 1:
        advice.append("lower local.micro_batch" if config.local.micro_batch else "lower local.batch_size")
    if config.runtime.executor != "offload":
        advice.append('set runtime.executor to "offload"' if has_one_host else "lower fleet.concurrency")
    if has_one_host:
        advice.append("raise runtime.accelerators_per_device")
    return [*advice, "train fewer weights (model.tuning, model.trainable)"]


def log_choices(asked: Config, chosen: Config) -> None:
    if chosen.runtime.executor != asked.runtime.executor:
        _log.info("To fit in memory, the devices' arrays wait on the host (runtime.executor = offload).")
    if chosen.local.micro_batch != asked.local.micro_batch:
        _log.info("To fit in memory, each batch is split (local.micro_batch = %d).", chosen.local.micro_batch)


def _least(simulation: Simulation) -> Footprint:
    """Return the footprint with the fewest lanes that the config allows."""
    if simulation.config.runtime.block_width:
        return simulation.footprint()
    return Footprint.of(simulation.sketch(), simulation.memory_limit())


def _examples_at_once(config: Config) -> int:
    return min(config.local.micro_batch or config.local.batch_size, config.local.batch_size)


def _with_micro_batches(simulation: Simulation, limit: int) -> Simulation:
    """Return the simulation with a micro-batch that fits, unless one is given or it would change what is computed."""
    config, task = simulation.config, simulation.task
    needs_whole_batch = task.has_statistics or task.objective.encoding.labels.time_column
    if config.local.micro_batch or needs_whole_batch or uses_dp_sgd(config):
        return simulation
    size = config.local.batch_size
    while size > 1 and (found := _least(simulation)).job > (room := found.room_for_jobs(limit)):
        fitting = size * max(room, 0) // found.job  # if the memory were in proportion to the size
        power_of_two = (1 << fitting.bit_length()) // 2  # the largest that is no more
        size = max(1, min(size // 2, power_of_two))
        objective = replace(task.objective, evaluation_batch=min(task.objective.evaluation_batch, size))
        split = replace(
            task,
            local=task.local._replace(micro_batch=size),
            objective=objective,
            compiled=task.compiled("micro-batches", size, Cache),
        )
        simulation = replace(simulation, config=with_keys(config, {"local.micro_batch": size}), task=split)
    return simulation
