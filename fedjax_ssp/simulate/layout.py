"""Which accelerator runs which device."""

from collections.abc import Sequence

import jax
import numpy as np


class Layout:
    """Assigns each device to one accelerator for the whole run, so that its examples and state never move."""

    def __init__(self, step_time: Sequence[int], accelerators: int) -> None:
        # Deal the devices back and forth in order of speed, which evens out the work.
        rank = np.argsort(np.argsort(np.array(step_time, float), kind="stable"), kind="stable")
        row, position = np.divmod(rank, accelerators)
        owner = np.where(row % 2, accelerators - 1 - position, position)
        self.members = [np.flatnonzero(owner == number) for number in range(accelerators)]  # devices, by accelerator
        self.owner: list[int] = owner.tolist()  # each device's accelerator
        self.row: list[int] = row.tolist()  # each device's row in that accelerator's stores
        self.rows = int(row.max()) + 1


def devices_of_this_host(step_time: Sequence[int]) -> np.ndarray:
    """Return the devices that this host's accelerators run."""
    pairs = zip(Layout(step_time, jax.device_count()).members, jax.devices(), strict=True)
    return np.concatenate([members for members, accelerator in pairs if accelerator in jax.local_devices()])
