"""A score with its 95% interval, as the three entries `name`, `name_low` and `name_high`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Z = 1.959963984540054
Figures = dict[str, float | None]


def interval_names(*names: str) -> list[str]:
    return [name + end for name in names for end in ("", "_low", "_high")]


def with_interval(
    name: str, estimate: float | None, half_width: float | None, back: Callable[[Any], Any] = float
) -> Figures:
    """Return a score's entries. `back` turns the scale on which the interval is symmetric into the score's own."""
    if estimate is None:
        return dict.fromkeys(interval_names(name))
    ends = [None, None] if half_width is None else [float(back(estimate + side * half_width)) for side in (-1, 1)]
    return dict(zip(interval_names(name), [float(back(estimate)), *ends], strict=True))


def standard_error(scores: Mapping[str, Any], name: str, scale: Callable[[Any], Any] = float) -> float | None:
    """Return the standard error behind a score's interval, which is symmetric on `scale`."""
    low, high = scores.get(f"{name}_low"), scores.get(f"{name}_high")
    if low is None or high is None:
        return None
    with np.errstate(all="ignore"):
        error = float(scale(high) - scale(low)) / (2 * Z)
    return error if 0 < error < math.inf else None


def share_with_interval(name: str, part: float, whole: float, design_effect: float = 1.0) -> Figures:
    """Return a share with Wilson's interval."""
    if whole < 0.5:
        return with_interval(name, None, None)
    share, count = min(max(float(part / whole), 0.0), 1.0), whole / design_effect
    middle = (share * count + Z**2 / 2) / (count + Z**2)
    half_width = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return with_interval(name, middle, half_width, lambda end: min(max(end, 0.0), 1.0)) | {name: share}
