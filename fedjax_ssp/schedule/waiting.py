"""The online devices that wait for a slot."""

from typing import Any

from fedjax_ssp.schedule.draws import uniform


class WaitingDevices:
    """A set with constant-time insertion, removal and random choice."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._draws = 0
        self._devices: list[int] = []
        self._position: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._devices)

    def add(self, device: int) -> None:
        self._position[device] = len(self._devices)
        self._devices.append(device)

    def discard(self, device: int) -> None:
        position = self._position.pop(device, None)
        if position is not None and (last := self._devices.pop()) != device:
            self._devices[position] = last
            self._position[last] = position

    def draw(self) -> int:
        """Remove and return a random device."""
        self._draws += 1
        device = self._devices[int(uniform(self._seed, b"turn", self._draws) * len(self._devices))]
        self.discard(device)
        return device

    def swap(self, devices: list[int]) -> list[int]:
        """Let each of these devices give its slot to a waiting one and then wait. Return the devices that get slots."""
        chosen = []
        # The order is random, or the first device would be drawn again more often than the last.
        for device in sorted(devices, key=lambda device: uniform(self._seed, b"swap", self._draws, device)):
            if self:
                chosen.append(self.draw())
            self.add(device)
        return chosen

    def state(self) -> dict[str, Any]:
        return {"draws": self._draws, "devices": list(self._devices)}

    def restore(self, state: dict[str, Any]) -> None:
        self._draws = state["draws"]
        self._devices = list(state["devices"])
        self._position = {device: position for position, device in enumerate(self._devices)}
