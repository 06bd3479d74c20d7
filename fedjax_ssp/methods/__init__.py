"""The federated methods, one file each."""

from collections.abc import Callable

from fedjax_ssp import plugins
from fedjax_ssp.config import MethodConfig
from fedjax_ssp.errors import InputError, suggest
from fedjax_ssp.methods import asp, ca2fl, fedasync, fedavg, fedbuff, fednova, fedprox, nowait_ssp, scaffold, ssp
from fedjax_ssp.methods.method import Method

MethodFactory = Callable[[MethodConfig], Method]

METHODS: dict[str, MethodFactory] = {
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
}


def find_method(name: str) -> MethodFactory:
    if name in ("pooled", "alone"):
        raise InputError(f"method.name: {name} is no federated method; give it to compare --methods")
    if ":" in name:
        return plugins.load(name, "method.name")
    if name not in METHODS:
        raise InputError(f"method.name: no method {name!r} among {', '.join(METHODS)}.{suggest(name, METHODS)}")
    return METHODS[name]
