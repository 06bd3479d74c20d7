"""What a private step costs, beside a plain one and Opacus; and a published accuracy under differential privacy."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from ours import Timer
from peers import PEERS, peer_python
from task import BATCH_SIZE, STEPS

import fedjax_ssp as fs
from fedjax_ssp.cli.accelerators import set_up_jax

_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class TanhCNN(nn.Module):
    """26,010 weights, as in Tramèr and Boneh (ICLR 2021)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), 28, 28, 1)
        for channels, side, padding in ((16, 8, 2), (32, 4, 0)):
            x = nn.tanh(nn.Conv(channels, (side, side), 2, padding, kernel_init=_UNIFORM)(x))
            x = nn.max_pool(x, (2, 2), (1, 1))
        return nn.Dense(10, kernel_init=_UNIFORM)(nn.tanh(nn.Dense(32, kernel_init=_UNIFORM)(x.reshape(len(x), -1))))


def cost() -> None:
    keys: dict[str, Any] = {
        "data": {"source": "fashion_mnist", "devices": 100},
        "method.name": "fedavg",
        "eval.every": 1e9,
    }
    plain = fs.load_config(None, keys | {"local": {"steps": STEPS, "batch_size": BATCH_SIZE}})
    private, data = plain.replace(privacy={"level": "example", "epsilon": 100, "noise": 1}), fs.load_data(plain)
    timers, times = {"plain": Timer(plain, data), "private": Timer(private, data)}, list[dict[str, float]]()
    for _ in range(3):
        peer = [peer_python("opacus", PEERS), str(Path(__file__).with_name("peer_opacus.py"))]
        times.append({f"ours, {name}": 1000 / STEPS / timer.rate(100, 2100)[0] for name, timer in timers.items()})
        times[-1] |= json.loads(subprocess.run(peer, capture_output=True, text=True, check=True).stdout)
    for name in times[0]:
        print(f"{name}: {statistics.median(one[name] for one in times):.2f} ms a step")


def published() -> None:
    steps = round(40 * 60_000 / 2048)
    config = fs.Config(
        data={"source": "fashion_mnist", "devices": 1},
        local={"steps": steps, "batch_size": 2048, "learning_rate": 4, "optimizer_options": {"momentum": 0.9}},
        method={"name": "fedavg"},
        privacy={"level": "example", "epsilon": 3, "noise": 2.15, "clip": 0.1},
        stop={"updates": 1},
    )
    summary = fs.train(TanhCNN(), None, config).summary
    print({key: summary[key] for key in ("trainable_parameters", "steps", "epsilon", "accuracy", "wall_seconds")})


def main() -> None:
    parts = {"cost": cost, "published": published}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    set_up_jax()
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
