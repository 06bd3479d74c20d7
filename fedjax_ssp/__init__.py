"""Federated learning on devices of unequal speed, where fast devices never wait.

Importing this package does not start JAX's accelerators or change its settings.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedjax_ssp.exports import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """JAX takes seconds to import, and the command must be able to catch a Ctrl-C by then."""
    if name in ("cli", "exports") or (name.startswith("_") and name != "__all__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    exports = importlib.import_module("fedjax_ssp.exports")
    globals().update({key: getattr(exports, key) for key in ("__all__", *exports.__all__)})
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return __getattr__("__all__")
