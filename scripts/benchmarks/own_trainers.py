"""What the benchmarks of own trainers share: stragglers, tuning in the simulator, and served runs on loopback."""

import csv
import itertools
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import fedjax_ssp as fs

SPREAD = 10  # the slowest site's time for a step, over the fastest's
TUNING_SEED = 100
Rows = list[dict[str, float]]


def slowed(work: Callable[..., Any], device: int, devices: int) -> Callable[..., Any]:
    """Return `work` as a slower machine would do it: it sleeps until it has taken a multiple of its CPU time."""
    factor = SPREAD ** (device / (devices - 1))

    def slow_work(*arguments: Any) -> Any:
        started, computed = time.perf_counter(), time.thread_time()
        result = work(*arguments)
        time.sleep(max(0, started + factor * (time.thread_time() - computed) - time.perf_counter()))
        return result

    return slow_work


def time_to(rows: Rows, metric: str, target: float) -> float:
    return next((row["time"] for row in rows if row[metric] >= target), math.inf)


def tuned(trial: Callable[..., float], name: str, limit: float, **grid: Sequence[Any]) -> dict[str, Any]:
    """Return the settings with the shortest trial. A trial is stopped once it has taken longer than the best."""
    best: dict[str, Any] = {}
    for values in itertools.product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        seconds = trial(limit, **settings)
        outcome = f"{seconds:.1f}" if seconds <= limit else f"over {limit:.1f}"
        print(f"Tuning {name}, {settings}: {outcome} virtual seconds", flush=True)
        if seconds < limit:
            best = settings
            limit = seconds
    return best or sys.exit(f"{name} did not reach the target")


def simulated(trainers: list[Any], keys: dict[str, Any], fastest_step: float) -> Rows:
    fleet = {"seed": TUNING_SEED, "fleet.spread": SPREAD, "fleet.slowest_step_seconds": SPREAD * fastest_step}
    try:
        return fs.train(trainers=trainers, config=fs.load_config(None, keys | fleet)).metrics
    except fs.RunError:  # it diverged
        return []


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def served(factory: str, settings: dict[str, Any], sites: int, keys: dict[str, Any]) -> tuple[Rows, list[Any]]:
    """Return the metrics and the events of `serve`, with a process for each site.

    The sites are named by their numbers, and the factory's `data` is a JSON file of `settings`.
    """
    from fedjax_ssp.net.trust.authority import Authority

    address = free_address()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    flags = [word for key, value in keys.items() for word in (f"--{key}", as_flag(value))]
    commands = [["serve", *flags, "--model.trainer", "own", "--keys", "keys", "--listen", address, "--out", "run"]]
    with tempfile.TemporaryDirectory() as name, (folder := Path(name)).joinpath("log").open("w") as log:
        (folder / "settings.json").write_text(json.dumps(settings))
        for site in map(str, range(sites)):
            Authority(folder / "keys").invite(site, f"https://{address}", 3600, folder / f"{site}.invitation")
            own = ["--keys", site, "--trainer", factory, "--data", "settings.json"]
            commands.append(["join", f"{site}.invitation", *own])
        program = [sys.executable, "-m", "fedjax_ssp"]
        processes = [
            subprocess.Popen(program + words, cwd=folder, env=environment, stdout=log, stderr=log) for words in commands
        ]
        wait_for(processes, folder / "log")
        with (folder / "run/metrics.csv").open() as file:
            rows = [{key: float(value or "nan") for key, value in row.items()} for row in csv.DictReader(file)]
        return rows, [*map(json.loads, (folder / "run/events.jsonl").read_text().splitlines())]


def wait_for(processes: Sequence[subprocess.Popen[bytes]], log: Path) -> None:
    """Wait until all have ended. If one fails, stop the others and exit with the log."""
    try:
        while set(statuses := [process.poll() for process in processes]) != {0}:
            if any(statuses):
                sys.exit(log.read_text()[-3000:])
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()


def as_flag(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
