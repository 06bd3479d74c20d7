"""Runs fedjax-ssp and its peers in turn on one workload, each peer in an environment of its own."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import race_data
from task import BATCH_SIZE, DEVICES, STEPS, Task, describe_cpu, matrix_multiply_gflops, torch_loops

from fedjax_ssp.cli.display import print_table

REQUIREMENTS = {
    "fedjax": ["fedjax==0.0.17", "tensorflow-cpu"],
    "torch": ["torch==2.13.0", "numpy"],
    "peft": ["torch==2.13.0", "peft", "transformers", "pillow"],
    "flgo": ["torch==2.13.0", "flgo==0.4.4"],
    "flower": ["flwr==1.42.0", "numpy"],
    "opacus": ["torch==2.13.0", "opacus"],
}
PEERS = platformdirs.user_cache_path("fedjax-ssp") / "peers"
# Multiply-adds of one example's forward pass: in products with a gradient for one factor, and for both.
MULTIPLY_ADDS = {
    "mlp": (156_800, 42_000),
    "lenet": (86_400, 195_240),
    "resnet": (112_896, 30_909_056),
    "minilm": (332_660_736, 5_898_240),
}
LOSS_TOLERANCE = 0.03


class Race(NamedTuple):
    model: str
    updates: int
    ours: tuple[str, ...]  # the peers run the first
    peers: tuple[str, ...] = ()
    devices: int = DEVICES


CPU_RACES = {
    "mlp": Race("mlp", 2000, ("fedavg", "default_even", "default"), ("fedjax", "torch")),
    "lenet": Race("lenet", 400, ("fedavg", "default_even", "default"), ("fedjax", "torch")),
    "resnet": Race("resnet", 24, ("fedavg", "default_even"), ("torch",), devices=8),
    "minilm": Race("minilm", 6, ("fedavg", "default_even"), ("peft",), devices=2),
    "fedbuff": Race("mlp", 2000, ("fedbuff_even",), ("flgo",)),
    "methods": Race("mlp", 2000, ("fedavg", "fedbuff_even", "fedbuff", "nowait_ssp")),
}
SINGLE_RACES = {"uneven": Race("mlp", 4000, ("fedbuff",)), "nowait": Race("mlp", 1200, ("nowait_ssp",))}
_WIDTHS = ("fedavg", "fedavg_width_4", "fedavg_width_100")
GPU_RACES = {
    "gpu_mlp": Race("mlp", 3000, _WIDTHS, ("torch",)),
    "gpu_lenet": Race("lenet", 2000, _WIDTHS, ("torch",)),
    "gpu_resnet18": Race("resnet18", 128, _WIDTHS[:2], ("torch",), devices=32),
    "gpu_minilm": Race("minilm", 128, _WIDTHS[:2], ("peft",), devices=32),
}


def peer_python(name: str, folder: Path) -> str:
    python, ready = str(folder / name / "bin/python"), folder / name / "ready"
    if not ready.exists():
        print(f"Installing {name} in {folder / name}", file=sys.stderr)
        venv.create(folder / name, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], check=True)
        ready.touch()
    return python


def contest(python: str, script: str, task: Task) -> dict[str, float]:
    words = [python, str(Path(__file__).with_name(script)), json.dumps(task._asdict() | {"launched": time.time()})]
    # What has been put on the path for us may clash with a peer's own packages.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" or script == "ours.py"}
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a forked process cannot start a pool of compilers
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def run_race(race: Race, data: str, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return each contestant's medians. They take turns, so that a change in the machine's load hits all."""
    task = Task(race.model, race.ours[0], race.updates, data, 0, race.devices)
    entries = {f"fedjax-ssp {one}": (sys.executable, "ours.py", task._replace(method=one)) for one in race.ours}
    for name in race.peers:
        python = options.peer_python or peer_python(name, options.peers)
        for form, fields in (
            torch_loops(race in GPU_RACES.values()) if name in ("torch", "peft") else {"": {}}
        ).items():
            entries[name + form] = python, f"peer_{name}.py", task._replace(**fields)
    results: dict[str, list[Any]] = {name: [] for name in entries}
    for _ in range(options.repeats):
        for name, entry in entries.items():
            results[name].append(contest(*entry))
            print(f"{race.model}, {name}: {results[name][-1]}", file=sys.stderr)
    return {
        name: {key: statistics.median(one[key] for one in runs) for key in runs[0]} for name, runs in results.items()
    }


def rows(race: Race, medians: dict[str, dict[str, float]], gflops: float | None) -> list[list[str]]:
    first, rest = MULTIPLY_ADDS.get(race.model, (0, 0))
    job_gflop, ours = STEPS * BATCH_SIZE * (4 * first + 6 * rest) / 1e9, next(iter(medians.values()))
    return [
        [
            f"{race.model}, {name}",
            f"{one['rate']:,.{0 if one['rate'] >= 50 else 2}f}",
            f"{ours['rate'] / one['rate']:.2f}",
            f"{one['rate'] * job_gflop / gflops:.0%}" if gflops and job_gflop else "-",
            f"{one['mib']:,.0f}",
            f"{one['start']:.1f}",
            f"{one['loss']:.3f}",
        ]
        for name, one in medians.items()
    ]


def main() -> None:
    parser, races = argparse.ArgumentParser(description=__doc__), CPU_RACES | SINGLE_RACES | GPU_RACES
    parser.add_argument("--races", nargs="+", choices=races, default=list(CPU_RACES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=PEERS)
    parser.add_argument("--peer-python", help="one that has the peers already; default: install each")
    options = parser.parse_args()
    gflops = matrix_multiply_gflops()
    print(describe_cpu(gflops))
    table, disagreeing = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.races:
            data = race_data.write(races[name].model, Path(folder), generated=name in GPU_RACES)
            medians = run_race(races[name], data, options)
            table += rows(races[name], medians, None if name in GPU_RACES else gflops)
            losses = [one["loss"] for who, one in medians.items() if "default" not in who]
            if races[name].peers and max(losses) > (1 + LOSS_TOLERANCE) * min(losses):
                disagreeing.append(name)
    print_table(["", "Jobs/s", "Ours / this", "Of the limit", "Peak MiB", "First round (s)", "Loss"], table)
    if disagreeing:
        sys.exit(f"The losses differ by more than {LOSS_TOLERANCE:.0%} in: {', '.join(disagreeing)}")


if __name__ == "__main__":
    main()
