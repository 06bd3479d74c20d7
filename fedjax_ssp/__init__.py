"""Federated learning on devices of unequal speed, where fast devices never wait.

Importing this package does not start JAX's accelerators or change its settings.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedjax_ssp.exports import *  # noqa: F403

# The module of each public name. JAX takes seconds to import, so a name loads only its own module, when it is used.
_MODULES = {
    "Aggregator": "core.interfaces",
    "Channel": "core.interfaces",
    "Clock": "schedule.public_clock",
    "Config": "config",
    "FlowerTrainer": "adapters.flower",
    "InputError": "errors",
    "Method": "core.method",
    "Pace": "schedule.pace",
    "Result": "run.state",
    "RunError": "errors",
    "TorchTrainer": "adapters.pytorch",
    "TrainedModel": "models.trained",
    "Trainer": "trainers.protocol",
    "Transform": "core.method",
    "aggregate": "core.aggregation",
    "chain": "core.method",
    "clip": "transforms.clipping",
    "compare": "studies.api",
    "describe": "analysis.api",
    "eden": "transforms.compressors",
    "evaluate": "api",
    "events": "schedule",
    "figures": "studies.api",
    "from_arrays": "data.sources.arrays",
    "from_frame": "data.sources.frames",
    "get_method": "setup.methods",
    "join": "sites.api",
    "load_config": "config",
    "load_data": "data.sources.load",
    "load_model": "storage.saved_model",
    "local_steps": "core.local",
    "orthogonalise": "transforms.matrices",
    "plan": "studies.api",
    "protocol": "protocols.api",
    "replace_if_better": "core.comparison",
    "sparse": "transforms.compressors",
    "top_k": "transforms.compressors",
    "train": "api",
}
if not TYPE_CHECKING:  # a type checker cannot read a computed list, and would find no names
    __all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(_MODULES)
