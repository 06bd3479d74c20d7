"""One Flower client on four unequal machines, under Flower's own FedAvg and under our default, in real time.

Flower gets its fastest runtime, `start_server` without TLS, and its clock stops while it evaluates. Ours does not.
"""

import argparse
import functools
import json
import logging
import math
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads it as it is imported

import numpy as np
import torch
from flower_client import FlowerClient
from flwr.client import start_client
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg
from own_trainers import TUNING_SEED, free_address, served, simulated, slowed, time_to, tuned

import fedjax_ssp as fs

CLIENTS, EXAMPLES, SCORED, TARGET = 4, 2000, 500, 0.85  # examples are for each client
FASTEST_EPOCH = 0.12  # seconds, for the simulator
# The best settings that were found on the validation images.
BEST: dict[str, dict[str, Any]] = {"fedavg": {"lr": 0.03, "epochs": 2}, "nowait_plus": {"lr": 0.03, "epochs": 1}}


def write_images(path: Path) -> None:
    data = fs.load_data(fs.Config(data={"source": "fashion_mnist"}))
    assert data.test
    trained, scored = CLIENTS * EXAMPLES, CLIENTS * SCORED
    parts = {"train": (data.train, slice(trained)), "validation": (data.train, slice(-scored, None))}
    arrays: dict[str, Any] = {}
    for name, (split, rows) in (parts | {"test": (data.test, slice(scored))}).items():
        images = np.asarray(split.x[rows], np.float32).reshape(-1, 1, 28, 28)
        arrays |= {f"{name}_x": 2 * images / images.max() - 1, f"{name}_y": np.asarray(split.y[rows], np.int64)}
    np.savez(path, **arrays)


def new_client(images: str, device: int, seed: int, slow: bool = True) -> Any:
    torch.set_num_threads(1)
    with np.load(images) as arrays:
        train, scored = (
            torch.utils.data.TensorDataset(*(torch.tensor(arrays[f"{name}_{one}"][device::CLIENTS]) for one in "xy"))
            for name in ("train", "validation" if seed == TUNING_SEED else "test")
        )
    torch.manual_seed(seed)
    client: Any = FlowerClient(train, scored)
    if slow:
        client.fit(client.get_parameters({}), {"lr": 0, "epochs": 1})  # the first takes seconds to load PyTorch's parts
        client.fit = slowed(client.fit, device, CLIENTS)
    return client


def site(device: str, data: str) -> fs.FlowerTrainer:
    settings = json.loads(Path(data).read_text())
    client = new_client(settings["images"], int(device), settings["seed"])
    return fs.FlowerTrainer(client, settings["config"], examples=EXAMPLES)


def keys_of(method: str, limit: float) -> dict[str, Any]:
    return {"method.name": method, "local.steps": 1, "eval.every": 0.5, "stop.accuracy": TARGET, "stop.time": limit}


class TimedServer(Server):
    """Flower's server, which adds up the time of its training rounds until the target is reached."""

    seconds, accuracy, limit = 0.0, 0.0, math.inf

    def fit_round(self, server_round: int, timeout: float | None) -> Any:
        if self.accuracy >= TARGET or self.seconds > self.limit:
            return None
        self.client_manager().wait_for(CLIENTS)
        started = time.perf_counter()
        result = super().fit_round(server_round, timeout)
        self.seconds += time.perf_counter() - started
        self.accuracy = super().evaluate_round(server_round, timeout)[1]["accuracy"]
        return result

    def evaluate_round(self, server_round: int, timeout: float | None) -> None:
        """Do nothing, since `fit_round` has evaluated."""


def run_flower_client(address: str, images: str, device: int, seed: int) -> None:
    start_client(server_address=address, client=new_client(images, device, seed).to_client(), insecure=True)


def under_flower(images: str, config: dict[str, Any], seed: int, limit: float) -> float:
    def mean_accuracy(scores: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
        return {"accuracy": np.average([one["accuracy"] for _, one in scores], weights=[size for size, _ in scores])}

    strategy = FedAvg(on_fit_config_fn=lambda _: config, evaluate_metrics_aggregation_fn=mean_accuracy)
    server = TimedServer(client_manager=SimpleClientManager(), strategy=strategy)
    server.limit = limit
    address, spawn = free_address(), multiprocessing.get_context("spawn")
    for device in range(CLIENTS):
        spawn.Process(target=run_flower_client, args=(address, images, device, seed), daemon=True).start()
    start_server(server_address=address, server=server, config=ServerConfig(num_rounds=1000))
    return server.seconds if server.accuracy >= TARGET else math.inf


def tune(images: str, limit: float) -> dict[str, dict[str, Any]]:
    """Return each side's best config. Our `fedavg` stands in for Flower's, which has no virtual clock."""

    def trial(method: str, limit: float, **config: Any) -> float:
        clients = [new_client(images, device, TUNING_SEED, slow=False) for device in range(CLIENTS)]
        trainers = [fs.FlowerTrainer(client, config, examples=EXAMPLES) for client in clients]
        rows = simulated(trainers, keys_of(method, limit), config["epochs"] * FASTEST_EPOCH)
        return time_to(rows, "accuracy", TARGET)

    return {
        method: tuned(functools.partial(trial, method), method, limit, epochs=(1, 2, 4), lr=(0.03, 0.01, 0.06))
        for method in BEST
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="find the settings again, on the validation images")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--limit", type=float, default=60, help="the seconds after which a run is given up")
    options = parser.parse_args()
    os.environ["FLWR_LOG_LEVEL"] = "ERROR"
    logging.getLogger("flwr").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(images := f"{folder}/images.npz"))
        best = tune(images, options.limit) if options.tune else BEST
        print(f"Settings: {best}", flush=True)
        for seed in options.seeds:
            theirs = under_flower(images, best["fedavg"], seed, options.limit)
            print(f"Seed {seed}: Flower's FedAvg takes {theirs:.1f} s to an accuracy of {TARGET}.", flush=True)
            settings = {"images": images, "seed": seed, "config": best["nowait_plus"]}
            rows, _ = served(
                "against_flower:site", settings, CLIENTS, keys_of("nowait_plus", options.limit) | {"seed": seed}
            )
            ours = time_to(rows, "accuracy", TARGET)
            print(f"  nowait_plus takes {ours:.1f} s: {theirs / ours:.1f} times as fast.", flush=True)


if __name__ == "__main__":
    main()
