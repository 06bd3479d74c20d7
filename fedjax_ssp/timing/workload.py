"""What each device has to do in a job, and how long that takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedjax_ssp.config import Config
from fedjax_ssp.timing.fleet import Fleet
from fedjax_ssp.timing.pace import HoldTiming, Pace


class MessageBytes(NamedTuple):
    download: int
    upload: int
    offer: int


@dataclass(frozen=True)
class Workload:
    """The sequences have an entry a device. Times are nanoseconds."""

    pace: Pace
    hold: HoldTiming
    message_bytes: MessageBytes
    slots: int  # devices at work at once
    sizes: Sequence[int]
    steps: Sequence[int]
    step_time: Sequence[int]
    download_time: Sequence[int]
    upload_time: Sequence[int]
    offer_time: Sequence[int]
    switches: dict[int, list[int]]

    def job_times(self) -> list[int]:
        jobs = zip(self.download_time, self.steps, self.step_time, self.upload_time, strict=True)
        return [down + steps * step + up for down, steps, step, up in jobs]

    def slowest_job(self) -> int:
        return max(self.job_times())

    def remaining(self, time: int) -> int:
        """How many devices have not left for good."""
        gone = sum(len(times) % 2 == 0 and (not times or times[-1] <= time) for times in self.switches.values())
        return len(self.sizes) - gone

    def with_filled_round(self) -> "Workload":
        """Each device does as many steps as fit in the slowest one's job, if the pace asks for that."""
        if not self.pace.fill_round:
            return self
        slowest, times = self.slowest_job(), zip(self.download_time, self.step_time, self.upload_time, strict=True)
        return replace(self, steps=[(slowest - down - up) // step for down, step, up in times])


def make_workload(
    config: Config, pace: Pace, hold: HoldTiming, fleet: Fleet, sizes: Sequence[int], sent: MessageBytes
) -> Workload:
    local, devices = config.local, len(sizes)
    slots = min(devices, math.ceil((config.fleet.concurrency or devices) * (1 + pace.over_selection) - 1e-9))
    steps = [local.steps or (local.epochs or 1) * math.ceil(size / local.batch_size) for size in sizes]
    links = zip(sent, (fleet.download_mbps, fleet.upload_mbps, fleet.upload_mbps), strict=True)
    down, up, offer = (fleet.transfer_times(size, mbps) for size, mbps in links)
    workload = Workload(pace, hold, sent, slots, sizes, steps, fleet.step_times(), down, up, offer, fleet.switches)
    return workload.with_filled_round()
