"""Starts or joins Ray, without letting it contact any address outside the cluster."""

import importlib.util
import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

import jax

from fedjax_ssp.errors import InputError, missing_extra
from fedjax_ssp.patching import environment, jax_has_started, ray_kept_local

_CONNECT_SECONDS = 10
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Devices keep sight of their machine's GPUs, and share them.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    _PREALLOCATE: "false",
    # Ray's default of 15 starves a device on a machine that has other work.
    "RAY_worker_niceness": "0",
}


def share_accelerators() -> None:
    """Leave room on this machine's accelerators for the devices' processes. Call it before JAX starts."""
    if _has_tpu():
        raise InputError("runtime.engine: ray cannot run on a TPU host, since only one process can hold a TPU")
    if not jax_has_started():
        os.environ.setdefault(_PREALLOCATE, "false")
    elif jax.default_backend() != "cpu" and not {_PREALLOCATE, "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        raise InputError(f"runtime.engine: JAX has taken most of the GPU. For ray, start with {_PREALLOCATE}=false.")


def _has_tpu() -> bool:
    """Return whether Ray would take this for a TPU host, on which it would ask a metadata address."""
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))


@contextmanager
def _quiet_ray(own_address: str | None) -> Iterator[ModuleType]:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("runtime.engine", "ray")
    share_accelerators()
    cache = jax.config.values["jax_compilation_cache_dir"]
    with environment(_SETTINGS | ({"JAX_COMPILATION_CACHE_DIR": cache} if cache else {})):
        import ray

        with warnings.catch_warnings(), ray_kept_local(own_address):
            # JAX warns of every fork, though Ray's go straight on to another program.
            warnings.filterwarnings("ignore", "os.fork", RuntimeWarning)
            yield ray


@contextmanager
def session(address: str | None) -> Iterator[None]:
    """Start or join Ray, and leave it at the end. A connection that the user's program has made is used as it is."""
    own_address = address and _address_towards(address, "runtime.address")
    with _quiet_ray(own_address) as ray:
        if ray.is_initialized():
            yield
            return
        options = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if address:
                ray.init(address, _node_ip_address=own_address, **options)
            else:
                ray.init("local", num_cpus=0, include_dashboard=False, **options)
        except Exception as error:  # refused tokens, certificates and versions each have a type of their own
            ray.shutdown()
            raise InputError(f"runtime.address: cannot use Ray at {address or 'this machine'}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()


def _address_towards(address: str, key: str) -> str:
    """Return this machine's address, as the head sees it. Ray itself would try a dead head for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("expected HOST:PORT")
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as connection:
            return connection.getsockname()[0]
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: no Ray cluster answers at {address}: {error}") from error


def find_node(name: str) -> str | None:
    """Return the id of the live node that has this name, host name, address or custom resource."""
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"]]
    for key in ("NodeName", "NodeManagerAddress", "NodeManagerHostname", "Resources"):
        for node in nodes:
            if name in (node[key] if key == "Resources" else [node[key]]):
                return node["NodeID"]
    return None


def node_names() -> list[str]:
    import ray

    return sorted(node["NodeName"] for node in ray.nodes() if node["Alive"])


def serve_node(name: str, head: str, is_head: bool, ray_options: Sequence[str]) -> None:
    """Be a node of the cluster whose head is at `head`, until interrupted."""
    host, _, port = head.rpartition(":")
    if not host or not port.isdigit():
        raise InputError(f"{head}: expected HOST:PORT")
    own_address = host.strip("[]") if is_head else _address_towards(head, "--join")
    role = ["--head", "--port", port, "--include-dashboard=false"] if is_head else ["--address", head]
    with _quiet_ray(own_address):
        from ray.scripts.scripts import start

        common = ["--block", "--disable-usage-stats", "--node-name", name, "--node-ip-address", own_address]
        sys.exit(start.main([*role, *common, *ray_options], "fedjax-ssp node"))
