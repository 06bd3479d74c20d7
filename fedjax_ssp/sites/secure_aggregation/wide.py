"""Secure sums of float64, for a regression. A number is masked as several 32-bit integers, of 20 bits each."""

import time
from typing import Any

import numpy as np

from fedjax_ssp.config import Config
from fedjax_ssp.errors import Declined, InputError, RunError
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.client import Unreachable
from fedjax_ssp.net.trust.protocol import Refusal
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.sites.secure_aggregation.masks import Seal

_BITS = 20
_PLACES = 2.0 ** (_BITS * np.arange(2, -4, -1))
DIGITS = len(_PLACES)
BYTES_A_NUMBER = 4 * DIGITS
MAX_SITES = 2 ** (31 - _BITS)


def require_sites(config: Config, sites: int) -> None:
    if not config.privacy.secure_sum <= sites <= MAX_SITES:
        raise InputError(f"privacy.secure_sum: takes {config.privacy.secure_sum} to {MAX_SITES:,} sites, not {sites}")


def unmasked_sum(answers: dict[str, Any], length: int, helper: HelperClient, seconds: float) -> np.ndarray:
    """Return the sum of the sites' masked answers. Wait so many seconds for a helper that cannot be reached."""
    blank = np.zeros(DIGITS * length, np.uint32)
    masked = []
    seals = []
    for name, sent in answers.items():
        try:
            masked.append(wire.tree_like(blank, {"0": sent["masked"]}))
            seals.append(Seal.model_validate_json(sent["seal"]))
        except (ValueError, TypeError, LookupError):
            raise RunError(f"Site {name!r} has sent a masked answer that is malformed.") from None
    return _without_masks(masked, seals, helper, seconds)


def to_digits(values: np.ndarray) -> np.ndarray:
    """Return each value as `DIGITS` integers, which leave room for the carries of `MAX_SITES` sites."""
    if not (np.abs(values) < _PLACES[0] * 2**_BITS).all():
        raise Declined("privacy.secure_sum: a derivative is too large to be masked. Is data.standardise off?")
    digits = []
    for place in _PLACES:
        digits.append(np.trunc(values / place))
        values = values - digits[-1] * place
    return np.concatenate(digits).astype(np.int32)


def _without_masks(masked: list[np.ndarray], seals: list[Seal], helper: HelperClient, seconds: float) -> np.ndarray:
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
