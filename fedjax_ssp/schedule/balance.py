"""Weights for a fleet that comes and goes: over the run, each device counts by its share of all the data.

A job's weight is `min(1, P_i * N / k_i)`. `P_i` is the device's share of all the examples, `k_i` counts its regular
updates, and `N = sum P_j k_j`. It is fixed at the download, so each device at work is counted with the job in hand.

A round's weights then add up to about the share of the data that is online. Where that is small on average, `N` is
raised to a set part of the rounds so far.
"""

from collections.abc import Sequence
from typing import Any

_LEAST_ONLINE = 0.5


class Balance:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._updates = [0] * len(sizes)
        self._examples_sent = 0  # sum n_j k_j
        self._rounds = 0.0
        self._add_up()

    def weight(self, device: int, examples_at_work: int) -> float:
        population = self._population()
        passes = (self._examples_sent + examples_at_work) / population
        passes = max(passes, _LEAST_ONLINE * (self._rounds + 1))
        return min(1.0, self._sizes[device] / population * passes / (self._updates[device] + 1))

    def _population(self) -> int:
        """A site that joins late has the size 0 until then."""
        if any(self._sizes[device] for device in self._absent):
            self._add_up()
        return self._examples

    def _add_up(self) -> None:
        self._examples = sum(self._sizes)
        self._absent = [device for device, size in enumerate(self._sizes) if not size]

    def count(self, device: int, examples_at_work: int) -> None:
        """A regular update has arrived."""
        self._updates[device] += 1
        self._examples_sent += self._sizes[device]
        self._rounds += self._sizes[device] / examples_at_work

    def state(self) -> dict[str, Any]:
        return {"updates": list(self._updates), "rounds": self._rounds}

    def restore(self, state: dict[str, Any]) -> None:
        self._updates[: len(state["updates"])] = state["updates"]
        self._examples_sent = sum(size * count for size, count in zip(self._sizes, self._updates, strict=True))
        self._rounds = state["rounds"]
