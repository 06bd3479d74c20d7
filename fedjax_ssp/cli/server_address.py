"""Reads `--keys` and `--listen`, with which an analysis asks the invited sites."""

from argparse import Namespace
from typing import TYPE_CHECKING

from fedjax_ssp.cli.interrupts import ending_at_once
from fedjax_ssp.errors import InputError

if TYPE_CHECKING:
    from fedjax_ssp.sites.coordinator.session import ServerAddress


def server_address(options: Namespace) -> "ServerAddress | None":
    """Return where the coordinator listens, or None if the command is for local files."""
    if bool(options.keys) != bool(options.listen):
        raise InputError("--keys, --listen: give both, to ask the invited sites")
    if not options.keys:
        return None
    with ending_at_once():  # it imports JAX, which local files do not need
        from fedjax_ssp.sites.coordinator.session import ServerAddress

    return ServerAddress(options.keys, options.listen)
