"""Which accelerator runs which device, and where its examples lie there."""

from collections.abc import Sequence

import jax
import numpy as np

from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.simulate.placement import Placement, round_up


class Layout:
    """A device stays on one accelerator, so its examples and memory never move."""

    def __init__(self, step_time: Sequence[int], accelerators: int) -> None:
        # Dealt back and forth in order of speed, which evens out the work.
        rank = np.argsort(np.argsort(np.array(step_time, float), kind="stable"), kind="stable")
        lap, seat = np.divmod(rank, accelerators)
        owner = np.where(lap % 2, accelerators - 1 - seat, seat)
        self.members = [np.flatnonzero(owner == number) for number in range(accelerators)]
        self.owner: list[int] = owner.tolist()
        self.row: list[int] = lap.tolist()
        self.rows = int(lap.max()) + 1


def devices_of_this_host(step_time: Sequence[int]) -> np.ndarray:
    places = zip(Layout(step_time, jax.device_count()).members, jax.devices(), strict=True)
    return np.concatenate([members for members, accelerator in places if accelerator in jax.local_devices()])


class Feed:
    """Keeps the training examples on the accelerators or, if they do not fit, brings each block's from the host."""

    def __init__(self, data: FederatedData, layout: Layout, placement: Placement, limit_mb: float | None) -> None:
        self._placement, self.sizes = placement, data.sizes.tolist()
        needed = round_up(max(int(data.sizes[members].sum()) for members in layout.members))
        fitting = _limit_bytes(placement, limit_mb) // (data.x[0].nbytes + data.y[0].nbytes)
        self._data = data if needed > fitting else None
        self.capacity = max(int(fitting), max(self.sizes)) if self._data else needed
        self._offsets = [0] * len(self.sizes)
        if not self._data:
            self._resident = self._place(data, layout.members)

    def fitting(self, devices: Sequence[int]) -> int:
        """How many of these devices, from the first on, one accelerator has room for."""
        return int(np.searchsorted(np.cumsum([self.sizes[device] for device in devices]), self.capacity, "right"))

    def for_block(self, devices: Sequence[Sequence[int]]) -> tuple[tuple[jax.Array, jax.Array], list[int]]:
        """Given each accelerator's devices, return the examples and every such device's offset in them."""
        examples = self._place(self._data, devices) if self._data else self._resident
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
    return (placement.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 2**62) // 2
