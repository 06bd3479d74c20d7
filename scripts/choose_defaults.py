"""Tries a candidate for the defaults of nowait_plus: its accuracy on validation data and tuning seeds."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import fedjax_ssp as fs
from fedjax_ssp.api import run
from fedjax_ssp.cache import Cache
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

SEEDS = (1000, 1001)
TASK = Path(__file__).parents[1] / "configs/study/image.toml"
SKEWED = {"data.partition": "dirichlet", "data.alpha": 0.5}
PHONE_LINKS = {"fleet.download_mbps": 30, "fleet.upload_mbps": 10, "fleet.latency_seconds": 0.03}
# Each with its virtual seconds.
SCENARIOS: dict[str, tuple[dict[str, Any], float]] = {
    "iid": ({}, 24),
    "dirichlet": (SKEWED | {"data.alpha": 0.1}, 56),
    "by speed": ({"data.partition": "by_speed"}, 100),
    "one slow": (SKEWED | PHONE_LINKS | {"fleet.distribution": "two_tier", "fleet.slow_share": 0.05}, 16),
    "equal speeds": (SKEWED | {"fleet.spread": 1}, 48),
    "slow links": ({"fleet.download_mbps": 0.8, "fleet.upload_mbps": 0.8}, 40),
    "turns": (SKEWED | {"data.alpha": 0.3, "data.devices": 100, "fleet.concurrency": 10}, 24),
    "four devices": (SKEWED | {"data.devices": 4}, 40),
    "one device": ({"data.devices": 1}, 100),
    "flipped": ({"faults.devices": [0, 1, 2, 3]}, 24),
    "high rate": ({"local.learning_rate": 0.4}, 24),
    "long jobs": (SKEWED | {"data.alpha": 0.1, "local.steps": 50}, 100),
    "local momentum": (SKEWED | {"local.optimizer_options": {"momentum": 0.9}}, 24),
    "local Adam": (SKEWED | {"local.optimizer": "adam", "local.learning_rate": 0.001}, 24),
    "linear": (SKEWED | {"model.name": "linear"}, 24),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="of [method], such as clip=3 or name=ca2fl")
    candidate = dict(pair.split("=", 1) for pair in parser.parse_args().keys)
    set_up_jax()
    for name, (keys, seconds) in SCENARIOS.items():
        config = fs.load_config(
            TASK, keys | {"stop.accuracy": None, "stop.time": seconds, "data.validation_share": 0.1}
        )
        config = config.replace(method=candidate, eval={"split": "validation", "every": seconds / 4})
        data, reuse = find_data(None, config), Cache()
        try:
            results = [run(prepare(config.replace(seed=seed), data, UserCode(), reuse), None) for seed in SEEDS]
        except fs.RunError as error:
            print(f"{name}: {error}", flush=True)
            continue
        quarters = (statistics.fmean(one.metrics[row]["accuracy"] for one in results) for row in range(1, 5))
        print(f"{name}, at each quarter of {seconds} s:", *(f"{accuracy:.1%}" for accuracy in quarters), flush=True)


if __name__ == "__main__":
    main()
