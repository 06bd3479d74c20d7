"""A fleet made from the keys of `[fleet]`."""

import math
from statistics import NormalDist

import numpy as np

from fedjax_ssp.config import FleetConfig
from fedjax_ssp.schedule.fleet import Fleet


def synthetic_fleet(config: FleetConfig, devices: int) -> Fleet:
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
