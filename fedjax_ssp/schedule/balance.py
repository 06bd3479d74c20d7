"""Weights for devices that come and go (`method.balance`), so that each counts by its data and not by its hours.

A job's weight is `min(1, P_i * N / k_i)`. `P_i` is the device's share of all examples, `k_i` is its number of regular
updates, and `N = sum(P_j * k_j)`. The weight is fixed at the download, so each device at work is counted with the job
that it has in hand.

A round's weights then add up to about the share of the data that is online. If that share is small, the steps would be
short, so `N` is at least half the number of rounds so far.
"""

from collections.abc import Sequence
from typing import Any

_MIN_ONLINE_SHARE = 0.5


class Balance:
    """Counts each device's updates, and computes the weights from the counts."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._updates = [0] * len(sizes)
        self._examples_sent = 0  # the sum of size * updates over the devices
        self._rounds = 0.0
        self._recount_examples()

    def weight(self, device: int, examples_at_work: int) -> float:
        """Return the weight of the job that the device is about to start."""
        population = self._population()
        passes = (self._examples_sent + examples_at_work) / population
        passes = max(passes, _MIN_ONLINE_SHARE * (self._rounds + 1))
        return min(1.0, self._sizes[device] / population * passes / (self._updates[device] + 1))

    def _population(self) -> int:
        """Return the number of all examples. A site that joins late has the size 0 until then."""
        if any(self._sizes[device] for device in self._absent):
            self._recount_examples()
        return self._examples

    def _recount_examples(self) -> None:
        self._examples = sum(self._sizes)
        self._absent = [device for device, size in enumerate(self._sizes) if not size]

    def count(self, device: int, examples_at_work: int) -> None:
        """Record the arrival of a regular update."""
        self._updates[device] += 1
        self._examples_sent += self._sizes[device]
        self._rounds += self._sizes[device] / examples_at_work

    def state(self) -> dict[str, Any]:
        return {"updates": list(self._updates), "rounds": self._rounds}

    def restore(self, state: dict[str, Any]) -> None:
        self._updates[: len(state["updates"])] = state["updates"]
        self._examples_sent = sum(size * count for size, count in zip(self._sizes, self._updates, strict=True))
        self._rounds = state["rounds"]
