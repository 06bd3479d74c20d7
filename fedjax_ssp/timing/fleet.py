"""The devices' speeds, links and hours."""

import hashlib
import math
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from fedjax_ssp.config import FleetConfig
from fedjax_ssp.timing.events import NANOSECONDS


@dataclass(frozen=True)
class Fleet:
    """One entry a device. An infinite speed is an instant link."""

    step_seconds: np.ndarray
    download_mbps: np.ndarray
    upload_mbps: np.ndarray
    latency_seconds: np.ndarray
    # The nanoseconds at which a device joins, leaves, joins, ... A device with no entry is always online.
    switches: dict[int, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.step_seconds)

    def transfer_times(self, message_bytes: int) -> tuple[list[int], list[int]]:
        """Return the nanoseconds of each device's download and upload."""
        down, up = (self.latency_seconds + 8e-6 * message_bytes / v for v in (self.download_mbps, self.upload_mbps))
        return _nanoseconds(down), _nanoseconds(up)

    def step_times(self) -> list[int]:
        return [max(1, time) for time in _nanoseconds(self.step_seconds)]

    def speeds_digest(self) -> str:
        columns = [self.step_seconds, self.download_mbps, self.upload_mbps, self.latency_seconds]
        return hashlib.sha256(np.array(columns, "<f8").tobytes()).hexdigest()

    def hours_digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.switches.items())).encode()).hexdigest()


def _nanoseconds(seconds: np.ndarray) -> list[int]:
    return [round(time) for time in (seconds * NANOSECONDS).tolist()]


def make_fleet(config: FleetConfig, devices: int) -> Fleet:
    """Return a fleet whose first device is the fastest and whose last is `spread` times slower."""
    slowness = _slowness(config, devices) if devices > 1 else np.ones(1)
    return Fleet(
        step_seconds=config.slowest_step_seconds * config.spread ** (slowness - 1),
        download_mbps=np.full(devices, config.download_mbps or math.inf),
        upload_mbps=np.full(devices, config.upload_mbps or math.inf),
        latency_seconds=np.full(devices, config.latency_seconds),
    )


def _slowness(config: FleetConfig, devices: int) -> np.ndarray:
    """Place each device between the fastest (0) and the slowest (1), on a logarithmic scale."""
    if config.distribution == "two_tier":
        slow = min(max(1, round(config.slow_share * devices)), devices - 1)
        return (np.arange(devices) >= devices - slow).astype(float)
    if config.distribution == "lognormal":
        quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / devices) for rank in range(devices)])
        return (quantiles - quantiles[0]) / (quantiles[-1] - quantiles[0])
    return np.linspace(0, 1, devices)
