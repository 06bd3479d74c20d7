"""How the cost grows with the fleet and with the length of a run."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from ours import Timer
from task import peak_mib

import fedjax_ssp as fs
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.display import print_table
from fedjax_ssp.fleet.synthetic import synthetic_fleet
from fedjax_ssp.methods.nowait_ssp import extra_work
from fedjax_ssp.schedule.traffic import TrafficCounters
from fedjax_ssp.schedule.virtual_clock import VirtualClock
from fedjax_ssp.schedule.workload import MessageBytes
from fedjax_ssp.setup.methods import find_method
from fedjax_ssp.setup.workload import make_workload

EVENTS = 1_000_000


def timing_alone(devices: int) -> list[str]:
    """What `plan` does for one threshold."""
    config = fs.Config(fleet={"jitter": 0.1}, local={"steps": 5})
    method = find_method("nowait_ssp")(config.method)
    rules = fs.chain(method, extra_work(1.0, "share", 64, 0, 32)).extra_work
    assert rules
    hold, fleet = rules.timing, synthetic_fleet(config.fleet, devices)
    work = make_workload(config, method.pace, hold, fleet, [32] * devices, MessageBytes(1000, 1000, 0))
    schedule, traffic, events = VirtualClock(work), TrafficCounters(devices, work.message_bytes), 0
    started = time.perf_counter()
    for moment in schedule.moments(config.stop, every=None):
        traffic.record(moment.events)
        if (events := events + len(moment.events)) >= EVENTS:
            break
    return [f"{devices:,}", f"{(time.perf_counter() - started) * EVENTS / events:.1f}"]


def training(method: str, devices: int, updates: int) -> list[str]:
    """500 devices at work, each with 16 examples of 32 features, and an MLP with 32 hidden units."""
    set_up_jax()
    x = np.random.default_rng(0).standard_normal((16 * devices + 1000, 32), np.float32)
    y = x[:, :10].argmax(axis=1)
    data = fs.from_arrays(x[1000:], y[1000:], test=(x[:1000], y[:1000]))
    keys = {"data.devices": devices, "fleet.concurrency": 500, "model.hidden": [32], "eval.every": 1e9}
    timer = Timer(fs.load_config(None, keys | {"method.name": method}), data)
    # A large fleet's start is long and uneven, which blurs the rate of a short run.
    rate = statistics.median(timer.rate(2000, updates)[0] for _ in range(3 if updates < 100_000 else 1))
    return [method, f"{devices:,}", f"{updates:,}", f"{rate:,.0f}", f"{peak_mib():,.0f}"]


def main() -> None:
    print_table(["Devices", "Seconds for a million events"], [timing_alone(10**power) for power in (2, 3, 4, 5)])
    sizes = ((10_000, 20_000), (100_000, 200_000))
    cases = [(method, *size) for method in ("fedbuff", "nowait_ssp") for size in sizes]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        rows = [fresh.submit(training, *case).result() for case in cases]
    print_table(["Method", "Devices", "Updates", "Jobs/s", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
