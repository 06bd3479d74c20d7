"""The devices' speeds, network links and online hours."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from fedjax_ssp.schedule.events import NANOSECONDS


@dataclass(frozen=True)
class Fleet:
    """Each array has one entry for each device. A link of infinite speed takes only its latency."""

    step_seconds: np.ndarray
    download_mbps: np.ndarray
    upload_mbps: np.ndarray
    latency_seconds: np.ndarray
    # The nanoseconds at which a device joins, leaves, joins, ... A device with no entry is always online.
    switches: dict[int, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.step_seconds)

    def transfer_times(self, message_bytes: int, mbps: np.ndarray) -> list[int]:
        """Return the nanoseconds that a message takes on each device's link."""
        return _nanoseconds(self.latency_seconds + 8e-6 * message_bytes / mbps)

    def step_times(self) -> list[int]:
        """Return the nanoseconds that a local step takes on each device."""
        return [max(1, time) for time in _nanoseconds(self.step_seconds)]

    def speeds_digest(self) -> str:
        columns = [self.step_seconds, self.download_mbps, self.upload_mbps, self.latency_seconds]
        return hashlib.sha256(np.array(columns, "<f8").tobytes()).hexdigest()

    def hours_digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.switches.items())).encode()).hexdigest()


def _nanoseconds(seconds: np.ndarray) -> list[int]:
    return [round(time) for time in (seconds * NANOSECONDS).tolist()]
