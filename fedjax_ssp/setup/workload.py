"""From the config, the fleet and the messages' sizes to what the clock needs."""

import math

from fedjax_ssp.config import Config, LocalConfig
from fedjax_ssp.features import FEATURES, charges_steps
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.schedule.pace import HoldTiming, Pace
from fedjax_ssp.schedule.workload import MessageBytes, Workload


def job_steps(local: LocalConfig, examples: int) -> int:
    return local.steps or (local.epochs or 1) * math.ceil(examples / local.batch_size)


def make_workload(
    config: Config, pace: Pace, hold: HoldTiming, fleet: Fleet, sizes: list[int], sent: MessageBytes
) -> Workload:
    slots, steps = pace.slots(config.fleet.concurrency, len(sizes)), [job_steps(config.local, size) for size in sizes]
    links = zip(sent, (fleet.download_mbps, fleet.upload_mbps, fleet.upload_mbps, fleet.download_mbps), strict=True)
    down, up, offer, difference = (fleet.transfer_times(size, mbps) for size, mbps in links)
    mbps = config.fleet.server_mbps
    server = MessageBytes(*(math.ceil(round(8e3 * size / mbps, 3)) for size in sent)) if mbps else None
    times = fleet.step_times(), down, up, offer, difference
    return Workload(
        pace,
        hold,
        sent,
        slots,
        sizes,
        steps,
        *times,
        fleet.switches,
        server,
        seed=config.seed,
        turn=config.fleet.turn or pace.default_turn,
        jitter=config.fleet.jitter,
        partial_work=config.method.partial_work,
        balances=config.method.balance,
        sum_rule=next(filter(None, (one.sum_rule(config, pace, len(sizes)) for one in FEATURES)), None),
        caps_count_steps=charges_steps(config),
    ).with_paced_steps()
