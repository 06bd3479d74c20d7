"""Secure sums of float64, for an exact fit. A number is masked as several 32-bit integers, of 20 bits each."""

import time

import numpy as np

from fedjax_ssp.deploy.masking.helper_client import HelperClient
from fedjax_ssp.deploy.masking.masks import Seal
from fedjax_ssp.errors import Declined, RunError
from fedjax_ssp.net.trust.client import Unreachable
from fedjax_ssp.net.trust.protocol import Refusal

_BITS = 20
_PLACES = 2.0 ** (_BITS * np.arange(2, -4, -1))
DIGITS, MAX_SITES = len(_PLACES), 2 ** (31 - _BITS)


def to_digits(values: np.ndarray) -> np.ndarray:
    if not (np.abs(values) < _PLACES[0] * 2**_BITS).all():
        raise Declined("privacy.secure_sum: a derivative is too large to be masked. Is data.standardise off?")
    digits = []
    for place in _PLACES:
        digits.append(np.trunc(values / place))
        values = values - digits[-1] * place
    return np.concatenate(digits).astype(np.int32)


def unmasked_sum(masked: list[np.ndarray], seals: list[Seal], helper: HelperClient, seconds: float) -> np.ndarray:
    patience = time.monotonic() + seconds
    while True:
        try:
            digits = np.sum(masked, axis=0, dtype=np.uint32) - helper.sum_of_masks(seals, len(masked[0]))
            return _PLACES @ digits.view(np.int32).reshape(DIGITS, -1)
        except Refusal as refusal:
            raise RunError(str(refusal)) from refusal
        except Unreachable as trouble:
            if time.monotonic() > patience:
                raise RunError(f"The helper cannot be reached: {trouble}.") from trouble
            helper.complain(trouble)
            time.sleep(1)
