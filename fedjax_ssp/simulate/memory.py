"""How much of an accelerator's memory a run needs, by XLA's account of its programs."""

from collections.abc import Callable
from typing import NamedTuple

from fedjax_ssp.simulate.sketch import Sketch, Stored, working_bytes

_USABLE = 0.8  # the rest is for scoring and checkpoints, and for gaps between the arrays


class Footprint(NamedTuple):
    """The bytes on the fullest accelerator. A job and the server's step never run together."""

    stored: Stored
    job: int
    server_step: int
    on_host: int
    lanes: int = 1

    @staticmethod
    def of(sketch: Sketch, lanes: int = 1) -> "Footprint":
        job = working_bytes(sketch.job()) + sketch.loaded[0]
        server_step = working_bytes(sketch.server_step()) + sketch.loaded[1]
        return Footprint(sketch.stored, job, server_step, sketch.on_host, lanes)

    @property
    def total(self) -> int:
        return sum(self.stored) + max(self.job, self.server_step)

    def room_for_jobs(self, limit: int) -> int:
        return usable(limit) - sum(self.stored)


def usable(limit: int) -> int:
    """Return how much of an accelerator's memory a run plans to fill."""
    return int(_USABLE * limit)


def with_most_lanes(sketch: Callable[[int], Sketch], most: int, limit: int) -> Footprint:
    """Return the footprint with as many lanes as fit, and at least one."""
    # One lane comes first: compiling for a GPU tries kernels out, and so needs memory itself.
    one = Footprint.of(sketch(1))
    room = one.room_for_jobs(limit)
    lanes = min(most, room // max(one.job, 1))
    while lanes > 1 and (found := Footprint.of(sketch(lanes), lanes)).job > room:
        lanes = lanes * room // found.job
    return found if lanes > 1 else one
