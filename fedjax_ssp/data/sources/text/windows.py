"""Cuts a stream of tokens into windows, of which the last are the test split."""

import logging

import numpy as np

from fedjax_ssp.config import DataConfig
from fedjax_ssp.data.labels import IGNORED
from fedjax_ssp.errors import InputError

_log = logging.getLogger(__name__)


def windows_of(tokens: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs, and the token that follows each. The last window is padded."""
    padding = (0, -(len(tokens) - 1) % length)
    x = np.pad(tokens[:-1], padding)
    y = np.pad(tokens[1:], padding, constant_values=IGNORED)
    return x.reshape(-1, length), y.reshape(-1, length)


def held_out_counts(windows: np.ndarray, keys: DataConfig) -> np.ndarray:
    """Return how many windows at the end of each stream are for testing.

    Random windows would not do, since their neighbours in training would leak their content.
    """
    share = min(keys.test_share, keys.max_test_windows / max(windows.sum(), 1))
    counts = np.diff(np.round(np.cumsum(windows) * share), prepend=0).astype(int)
    counts[windows.argmax()] = max(1, counts[windows.argmax()])
    if not (counts := np.minimum(counts, np.maximum(windows - 1, 0))).any():
        raise InputError(f"{keys.source}: too short for two windows of data.max_tokens, one to train and one to test")
    return counts


def evenly_spaced(windows: int, keys: DataConfig) -> np.ndarray:
    """Return the indices of the test windows that are evaluated, at most `data.max_test_windows`."""
    if windows > keys.max_test_windows:
        message = "%s of the %s test windows are evaluated, evenly spaced. See data.max_test_windows."
        _log.info(message, f"{keys.max_test_windows:,}", f"{windows:,}")
    count = min(windows, keys.max_test_windows)
    return np.arange(count) * windows // count
