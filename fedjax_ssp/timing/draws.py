"""Random numbers that depend only on their arguments, so that the schedule has no generator to save."""

import hashlib
import struct


def uniform(seed: int, purpose: bytes, first: int, second: int = 0) -> float:
    """Return a number strictly between 0 and 1."""
    digest = hashlib.blake2b(struct.pack("<qqq", seed, first, second), digest_size=6, person=purpose).digest()
    return (int.from_bytes(digest, "little") + 0.5) / 2**48
