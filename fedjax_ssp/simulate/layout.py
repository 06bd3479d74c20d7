"""Which accelerator runs which device, and where the device's examples are stored."""

from collections.abc import Sequence

import jax
import numpy as np

from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.simulate.placement import Placement, round_up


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


class DataFeed:
    """Keeps the training examples on the accelerators. If they do not fit, it copies them there for each block."""

    def __init__(self, data: FederatedData, layout: Layout, placement: Placement, limit_mb: float | None) -> None:
        self._placement = placement
        self.sizes = data.sizes.tolist()
        needed = round_up(max(int(data.sizes[members].sum()) for members in layout.members))
        rows_that_fit = _limit_bytes(placement, limit_mb) // (data.x[0].nbytes + data.y[0].nbytes)
        self._on_host = data if needed > rows_that_fit else None
        self.capacity = max(int(rows_that_fit), max(self.sizes)) if self._on_host else needed
        self._offsets = [0] * len(self.sizes)
        if not self._on_host:
            self._resident = self._place(data, layout.members)

    def fitting(self, devices: Sequence[int]) -> int:
        """Return how many of these devices, from the first on, have room for their examples on one accelerator."""
        return int(np.searchsorted(np.cumsum([self.sizes[device] for device in devices]), self.capacity, "right"))

    def for_block(self, devices: Sequence[Sequence[int]]) -> tuple[tuple[jax.Array, jax.Array], list[int]]:
        """Return the examples of each accelerator's devices, and each device's offset in them."""
        examples = self._place(self._on_host, devices) if self._on_host else self._resident
        return examples, self._offsets

    def _place(self, data: FederatedData, devices: Sequence[Sequence[int] | np.ndarray]) -> tuple[jax.Array, jax.Array]:
        for members in devices:
            offset = 0
            for device in members:
                self._offsets[device] = offset
                offset += self.sizes[device]

        def place(array: np.ndarray) -> jax.Array:
            return self._placement.split(
                self.capacity, array, lambda number: array[data.rows_of(np.array(devices[number], int))]
            )

        return place(data.x), place(data.y)


def _limit_bytes(placement: Placement, limit_mb: float | None) -> int:
    if limit_mb is not None:
        return int(limit_mb * 1e6)
    return (placement.memory_limit() or 2**62) // 2
