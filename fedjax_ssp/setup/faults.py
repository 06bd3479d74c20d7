"""Chooses the Byzantine devices that `[faults]` asks for."""

import logging
from collections.abc import Sequence

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError, suggest

_FAULTS_STREAM = 2  # of the seed
_log = logging.getLogger(__name__)


def choose_faulty_devices(config: Config, names: Sequence[str | int]) -> list[int]:
    """Return the numbers of the faulty devices, in order. `faults.devices` is how many to draw, or their names."""
    wanted = config.faults.devices
    if isinstance(wanted, int):
        if wanted > len(names):
            raise InputError(f"faults.devices: is {wanted}, but there are only {len(names)} devices")
        shuffled = np.random.default_rng([config.seed, _FAULTS_STREAM]).permutation(len(names))
        return sorted(shuffled[:wanted].tolist())
    numbers = {str(name): device for device, name in enumerate(names)}
    if unknown := [name for name in wanted if name not in numbers]:
        raise InputError(f"faults.devices: there is no device {unknown[0]!r}.{suggest(unknown[0], numbers)}")
    return sorted({numbers[name] for name in wanted})


def warn_about_real_devices(config: Config) -> None:
    """Warn if devices that have their own files are asked to be faulty, which is meant for experiments."""
    if config.faults.devices:
        _log.warning(
            "faults.devices: real devices will spoil their updates on purpose. Set it to 0 unless this is a test."
        )
