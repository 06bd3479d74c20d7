"""Every use of another library's private names, for settings that the library offers in no other way."""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_XLA = "jax._src.xla_bridge"


def jax_has_started() -> bool:
    """Return whether JAX has initialised its back ends, after which the number of CPU devices is fixed."""
    return importlib.import_module(_XLA).backends_are_initialized()


@contextmanager
def ray_kept_local(own_address: str | None) -> Iterator[None]:
    """Keep Ray from contacting outside addresses while it starts.

    Its API server asks cloud metadata addresses, even with usage statistics and the dashboard off. It also finds this
    machine's address by the route to a public one, unless the address is given.
    """
    node, constants, services = (
        importlib.import_module(f"ray._private.{name}") for name in ("node", "ray_constants", "services")
    )
    with (
        _replaced(node.Node, start_api_server=lambda *_, **__: None),
        # Under `uv run`, Ray would upload the working folder, data included. It reads the variable of
        # that name when it is imported, which the user's program may have done already.
        _replaced(constants, ENABLE_RAY_CLUSTER=own_address is not None, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        _replaced(services, node_ip_address_from_perspective=lambda *_, **__: own_address),
    ):
        yield


def keep_tfds_from_google_storage() -> None:
    """Stop TFDS from asking Google Storage about each data set, which it retries for minutes when offline."""
    settings = importlib.import_module("tensorflow_datasets.core.utils.gcs_utils")
    settings._is_gcs_disabled |= True  # type: ignore[attr-defined]


def with_few_tfds_retries() -> AbstractContextManager[None]:
    """Return a context in which TFDS tries each download three times. Its own ten tries take minutes offline."""
    return _replaced(importlib.import_module("tensorflow_datasets.core.download.downloader"), MAX_RETRIES=3)


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Replace attributes of `owner` within the context. Raise `AttributeError` if the library has dropped one."""
    before = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables within the context."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
