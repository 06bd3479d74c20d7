"""Refuses, by name, keys that make no sense together."""

from fedjax_ssp.config import Config
from fedjax_ssp.core.method import Method
from fedjax_ssp.core.seams import SUM
from fedjax_ssp.errors import InputError

_FEWEST_VOTES = 3


def refuse_conflicts(config: Config, method: Method, name: str) -> None:
    """`method` is as its factory made it."""
    keys, pace, compression = config.method, method.pace, config.compression
    is_real, is_robust = config.runtime.engine != "simulator", keys.aggregator != "mean"
    works_when_held = pace.max_extra_steps and pace.threshold and not (pace.buffer or pace.rounds)
    has_memory = method.has_memory
    conflicts = [
        (
            is_robust and not (pace.rounds or pace.buffer),
            f"method.aggregator: {keys.aggregator} needs rounds or a buffer, which {name} has not. Try method.clip.",
        ),
        (is_robust and method.aggregator is not SUM, f"method.aggregator: {name} has an aggregator of its own"),
        (
            keys.offer_every and not works_when_held,
            f"method.offer_every: needs a gate with extra steps (method.max_extra_steps), which {name} has not here",
        ),
        (
            keys.offer_every and pace.judge == "server",
            "method.offer_every: the device compares what it sends, so method.judge cannot be server",
        ),
        (
            keys.offer_every and method.needs_gradient,
            "method.offer_every: a held device's jobs would overwrite the gradient that method.drift_correction keeps",
        ),
        (
            keys.partial_work and not (pace.rounds and pace.deadline),
            "method.partial_work: needs a method with rounds, such as fedprox, and a method.deadline",
        ),
        (
            keys.partial_work and (is_real or config.fleet.server_mbps),
            "method.partial_work: a device must know when its upload would arrive, so it needs "
            "runtime.engine = simulator and no fleet.server_mbps",
        ),
        (
            keys.clip and is_real and method.sends == "model" and has_memory,
            f"method.clip: {name} sends models and keeps a memory, which a real device could not follow once clipped",
        ),
        (
            config.fleet.server_mbps and is_real,
            "fleet.server_mbps: only the simulator imitates that link; leave it out",
        ),
        (
            config.runtime.min_sites and config.is_served and has_memory,
            f"runtime.min_sites: {name} weighs each site by its share of all examples here, so none can join late",
        ),
        (
            config.local.weight_decay and "weight_decay" in config.local.optimizer_options,
            "local.weight_decay: is also in local.optimizer_options; give it once",
        ),
        (compression.upload != "none" and method.upload, f"compression.upload: {name} has a channel of its own"),
        (compression.download != "none" and method.download, f"compression.download: {name} has a channel of its own"),
    ]
    if message := next((message for applies, message in conflicts if applies), None):
        raise InputError(message)


def refuse_idle_guards(config: Config, method: Method) -> None:
    """Once the fleet is known."""
    votes = method.pace.buffer or config.fleet.concurrency or _FEWEST_VOTES
    if config.method.aggregator != "mean" and votes < _FEWEST_VOTES:
        raise InputError(
            f"method.aggregator: {config.method.aggregator} of {votes} updates is their mean, and guards against "
            f"nothing. It needs {_FEWEST_VOTES} in a round or a buffer."
        )
