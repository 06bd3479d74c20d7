"""Harrell's C, for times to an event."""

import numpy as np

from fedjax_ssp.data.survival import times_and_events


def concordant_pairs(risks: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the number of concordant pairs, and the number of comparable pairs.

    A pair is comparable if it is known who had the event first, and concordant if that person has the higher risk.
    Equal risks count half. Someone who is censored at the time of an event has outlived it.
    """
    times, has_event = times_and_events(y)
    moments = 2 * np.unique(times, return_inverse=True)[1] + ~has_event
    order = np.argsort(-moments, kind="stable")
    ranks = np.unique(risks, return_inverse=True)[1][order]
    outliving = np.searchsorted(-moments[order], -moments[order])[has_event[order]]
    event_ranks = ranks[has_event[order]]
    # Those who outlive an event are the first so many, which are a few blocks whose lengths are powers of two.
    concordant = 0.0
    for bit in range(len(y).bit_length()):
        blocks = np.sort((np.arange(len(y)) >> bit) * len(y) + ranks)
        is_used = (outliving >> bit) % 2 == 1
        block = (outliving[is_used] >> bit) - 1
        keys = block * len(y) + event_ranks[is_used]
        below = np.searchsorted(blocks, keys, "left").sum() + np.searchsorted(blocks, keys, "right").sum()
        concordant += below / 2 - (block << bit).sum()
    return float(concordant), float(outliving.sum())
