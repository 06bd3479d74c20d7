"""What several hosts need to read and write a run, whether they share its folder or each have a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fedjax_ssp.errors import InputError
from fedjax_ssp.simulate.hosts import highest_of_all_hosts


@contextmanager
def refusing_together(message: str) -> Iterator[None]:
    """If any host meets an `InputError`, raise one on the others too, so that none waits for it."""
    try:
        yield
    except InputError:
        highest_of_all_hosts(1)
        raise
    if highest_of_all_hosts(0)[0]:
        raise InputError(message)


def orbax_hosts(alone: bool) -> Any:
    """Return Orbax's options for which hosts take part: this one alone, or all."""
    from orbax.checkpoint.options import MultiprocessingOptions

    if not alone or jax.process_count() == 1:
        return MultiprocessingOptions()
    host = jax.process_index()
    return MultiprocessingOptions(primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}")


def on_this_host(array: Any) -> np.ndarray:
    """Return a copy of a whole array, even if other hosts hold parts of it. Every host must call this."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)
