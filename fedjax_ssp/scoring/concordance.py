"""Harrell's C, for times to an event."""

import numpy as np

from fedjax_ssp.data.survival import times_and_events


def concordant_pairs(risks: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Of the pairs in which it is known who had the event first: those where that one has the higher risk, and all.

    Equal risks count half. Someone who is censored at the time of an event has outlived it.
    """
    times, has_event = times_and_events(y)
    moments = 2 * np.unique(times, return_inverse=True)[1] + ~has_event
    order = np.argsort(-moments, kind="stable")
    ranks = np.unique(risks, return_inverse=True)[1][order]
    outliving, own = np.searchsorted(-moments[order], -moments[order])[has_event[order]], ranks[has_event[order]]
    # Those who outlive an event are the first so many, which are a few blocks whose lengths are powers of two.
    concordant = 0.0
    for bit in range(len(y).bit_length()):
        blocks, is_used = np.sort((np.arange(len(y)) >> bit) * len(y) + ranks), (outliving >> bit) % 2 == 1
        block = (outliving[is_used] >> bit) - 1
        below = sum(np.searchsorted(blocks, block * len(y) + own[is_used], side).sum() for side in ("left", "right"))  # type: ignore[call-overload]
        concordant += below / 2 - (block << bit).sum()
    return float(concordant), float(outliving.sum())
