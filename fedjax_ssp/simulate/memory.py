"""How much of an accelerator's memory a run needs, by XLA's account of its programs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fedjax_ssp.simulate.hosts import highest_of_all_hosts
from fedjax_ssp.simulate.sketch import Sketch, Stored

_USABLE = 0.8  # the rest is for scoring and checkpoints, and for gaps between the arrays


class Footprint(NamedTuple):
    """The bytes on the fullest accelerator. A job and the server's step never run together."""

    stored: Stored
    job: int
    server_step: int
    on_host: int
    lanes: int = 1

    @staticmethod
    def of(sketch: Sketch, limit: int | None, lanes: int = 1) -> "Footprint":
        job = _working_bytes(sketch.job(), limit) + sketch.loaded[0]
        server_step = _working_bytes(sketch.server_step(), limit) + sketch.loaded[1]
        return Footprint(sketch.stored, job, server_step, sketch.on_host, lanes)

    @property
    def total(self) -> int:
        return sum(self.stored) + max(self.job, self.server_step)

    def room_for_jobs(self, limit: int) -> int:
        return usable(limit) - sum(self.stored)


def _working_bytes(traced: Any, limit: int | None) -> int:
    """Compile a program, and return the bytes that it needs on each accelerator beside its arguments."""
    try:
        found = traced.lower().compile().memory_analysis()
        needed = found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    except (RuntimeError, ValueError) as error:  # XLA raises either
        if not limit or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        needed = limit  # at least. A TPU's compiler refuses a program that is too large, and a GPU's may run out.
    if jax.process_count() == 1:
        return needed
    return highest_of_all_hosts(-(-needed >> 20))[0] << 20  # the hosts must make the same choices


def usable(limit: int) -> int:
    """Return how much of an accelerator's memory a run plans to fill."""
    return int(_USABLE * limit)


def with_most_lanes(sketch: Callable[[int], Sketch], most: int, limit: int) -> Footprint:
    """Return the footprint with as many lanes as fit, and at least one."""
    # One lane comes first: compiling for a GPU tries kernels out, and so needs memory itself.
    one = Footprint.of(sketch(1), limit)
    room = one.room_for_jobs(limit)
    lanes = min(most, room // max(one.job, 1))
    while lanes > 1 and (found := Footprint.of(sketch(lanes), limit, lanes)).job > room:
        lanes = lanes * room // found.job
    return found if lanes > 1 else one
