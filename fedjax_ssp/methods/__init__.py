"""The federated methods, one file each."""

from collections.abc import Callable
from typing import Any

from fedjax_ssp import plugins
from fedjax_ssp.config import MethodConfig
from fedjax_ssp.core.method import Method
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.methods import (
    asp,
    ca2fl,
    fadas,
    fedasync,
    fedavg,
    fedbuff,
    fedcompass,
    fednova,
    fedprox,
    nowait_plus,
    nowait_ssp,
    scaffold,
    ssp,
)

MethodFactory = Callable[[MethodConfig], Method]

METHODS: dict[str, MethodFactory] = {
    "nowait_plus": nowait_ssp.nowait_ssp,
    "nowait_ssp": nowait_ssp.nowait_ssp,
    "ssp": ssp.ssp,
    "asp": asp.asp,
    "fedavg": fedavg.fedavg,
    "fedprox": fedprox.fedprox,
    "scaffold": scaffold.scaffold,
    "fednova": fednova.fednova,
    "fedasync": fedasync.fedasync,
    "fedbuff": fedbuff.fedbuff,
    "ca2fl": ca2fl.ca2fl,
    "fadas": fadas.fadas,
    "fedcompass": fedcompass.fedcompass,
}
# For keys that were left out. A default gives way to a key of the user's that rules it out.
DEFAULTS: dict[str, Callable[[MethodConfig], dict[str, Any]]] = {
    "nowait_plus": nowait_plus.defaults,
    "fadas": fadas.defaults,
    "fedcompass": fedcompass.defaults,
}


def find_method(name: str) -> MethodFactory:
    if name in ("pooled", "alone"):
        raise InputError(f"method.name: {name} is no federated method; give it to compare --methods")
    if ":" in name:
        return plugins.load(name, "method.name")
    if name not in METHODS:
        raise InputError(f"method.name: no method {name!r} among {', '.join(METHODS)}.{suggest(name, METHODS)}")
    return METHODS[name]
