"""Random numbers that depend only on their arguments, so that the schedule has no generator to save."""

import hashlib
import math
import struct
from statistics import NormalDist


def uniform(seed: int, purpose: bytes, first: int, second: int = 0) -> float:
    """Return a number strictly between 0 and 1."""
    digest = hashlib.blake2b(struct.pack("<qqq", seed, first, second), digest_size=6, person=purpose).digest()
    return (int.from_bytes(digest, "little") + 0.5) / 2**48


def jittered(step_time: int, sigma: float, seed: int, device: int, iteration: int) -> int:
    """Return the step time of one job, multiplied by log-normal noise (`fleet.jitter`)."""
    if not sigma:
        return step_time
    normal = NormalDist().inv_cdf(uniform(seed, b"jitter", device, iteration))
    return max(1, round(step_time * math.exp(sigma * normal)))
