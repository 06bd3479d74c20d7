"""What each device has to do in a job, and how long that takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedjax_ssp.config import Config
from fedjax_ssp.timing.fleet import Fleet
from fedjax_ssp.timing.pace import Pace


@dataclass(frozen=True)
class Workload:
    """One entry a device; times in nanoseconds."""

    sizes: Sequence[int]
    steps: Sequence[int]
    step_time: Sequence[int]
    download_time: Sequence[int]
    upload_time: Sequence[int]
    switches: dict[int, list[int]]
    comparison_steps: float  # the cost of a comparison on a device
    message_bytes: int
    slots: int

    def slowest_job(self) -> int:
        jobs = zip(self.download_time, self.steps, self.step_time, self.upload_time, strict=True)
        return max(down + steps * step + up for down, steps, step, up in jobs)

    def remaining(self, time: int) -> int:
        """How many devices have not left for good."""
        gone = sum(len(times) % 2 == 0 and (not times or times[-1] <= time) for times in self.switches.values())
        return len(self.sizes) - gone

    def with_filled_round(self) -> "Workload":
        """Each device does as many steps as fit in the slowest one's job."""
        slowest, times = self.slowest_job(), zip(self.download_time, self.step_time, self.upload_time, strict=True)
        return replace(self, steps=[(slowest - down - up) // step for down, step, up in times])


def make_workload(config: Config, pace: Pace, fleet: Fleet, sizes: Sequence[int], model_bytes: int) -> Workload:
    local, devices = config.local, len(sizes)
    message_bytes = model_bytes * pace.models_per_message
    step_time, (down, up) = fleet.step_times(), fleet.transfer_times(message_bytes)
    steps = [local.steps or (local.epochs or 1) * math.ceil(size / local.batch_size) for size in sizes]
    # A forward pass costs a third of a step, and a comparison makes two.
    comparison = 2 * config.method.judge_examples / (3 * local.batch_size) if pace.judge == "device" else 0.0
    slots = min(devices, math.ceil((config.fleet.concurrency or devices) * (1 + pace.over_selection) - 1e-9))
    workload = Workload(sizes, steps, step_time, down, up, fleet.switches, comparison, message_bytes, slots)
    return workload.with_filled_round() if pace.fill_round else workload
