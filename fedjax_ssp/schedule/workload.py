"""What each device has to do in a job, and how long that takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedjax_ssp.config import Config, LocalConfig
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.schedule.pace import HoldTiming, Pace


class MessageBytes(NamedTuple):
    download: int
    upload: int
    offer: int
    difference: int = 0  # a download for a device that has a copy of the model; 0 if it gets the whole one too


class SumRule(NamedTuple):
    """What privacy asks of each sum."""

    devices: int  # at least
    messages: int  # of one device, at most
    largest: int  # messages in all


def sum_rule(config: Config, pace: Pace, devices: int) -> SumRule | None:
    privacy = config.privacy
    if not (privacy.secure_sum or (privacy.level == "device" and pace.buffer)):
        return None
    # Under four regular messages of each of the fewest devices, and four extra ones for each slot.
    return SumRule(privacy.secure_sum, 1 if privacy.level == "device" else 4, 8 * slots_of(config, pace, devices))


@dataclass(frozen=True)
class Workload:
    """The sequences have an entry a device. Times are nanoseconds."""

    pace: Pace
    hold: HoldTiming
    message_bytes: MessageBytes
    slots: int  # devices at work at once
    sizes: list[int]  # these two are filled in for a site that joins late
    steps: list[int]
    step_time: Sequence[int]
    download_time: Sequence[int]
    upload_time: Sequence[int]
    offer_time: Sequence[int]
    difference_time: Sequence[int]
    switches: dict[int, list[int]]
    server_time: MessageBytes | None = None  # of each kind of message on the server's link
    caps: Sequence[int] | None = None  # of each device's privacy budget

    @property
    def usual_download_time(self) -> Sequence[int]:
        return self.difference_time if self.message_bytes.difference else self.download_time

    def job_times(self) -> list[int]:
        jobs = zip(self.usual_download_time, self.steps, self.step_time, self.upload_time, strict=True)
        return [down + steps * step + up for down, steps, step, up in jobs]

    def slowest_job(self) -> int:
        """Or the time in which the server's link carries a job of every device at work, if that is longer."""
        server = self.server_time or MessageBytes(0, 0, 0)
        return max(*self.job_times(), self.slots * max(server.difference or server.download, server.upload))

    def remaining(self, time: int) -> int:
        """How many devices have not left for good."""
        gone = sum(len(times) % 2 == 0 and (not times or times[-1] <= time) for times in self.switches.values())
        return len(self.sizes) - gone

    def with_filled_round(self) -> "Workload":
        """Each device does as many steps as fit in the slowest one's job, if the pace asks for that."""
        if not self.pace.fill_round:
            return self
        slowest = max(self.job_times())
        times = zip(self.usual_download_time, self.step_time, self.upload_time, strict=True)
        return replace(self, steps=[(slowest - down - up) // step for down, step, up in times])


def slots_of(config: Config, pace: Pace, devices: int) -> int:
    return min(devices, math.ceil((config.fleet.concurrency or devices) * (1 + pace.over_selection) - 1e-9))


def job_steps(local: LocalConfig, examples: int) -> int:
    return local.steps or (local.epochs or 1) * math.ceil(examples / local.batch_size)


def make_workload(
    config: Config, pace: Pace, hold: HoldTiming, fleet: Fleet, sizes: list[int], sent: MessageBytes
) -> Workload:
    slots, steps = slots_of(config, pace, len(sizes)), [job_steps(config.local, size) for size in sizes]
    links = zip(sent, (fleet.download_mbps, fleet.upload_mbps, fleet.upload_mbps, fleet.download_mbps), strict=True)
    down, up, offer, difference = (fleet.transfer_times(size, mbps) for size, mbps in links)
    mbps = config.fleet.server_mbps
    server = MessageBytes(*(math.ceil(round(8e3 * size / mbps, 3)) for size in sent)) if mbps else None
    times = fleet.step_times(), down, up, offer, difference
    return Workload(pace, hold, sent, slots, sizes, steps, *times, fleet.switches, server).with_filled_round()
