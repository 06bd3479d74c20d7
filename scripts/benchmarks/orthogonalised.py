"""What orthogonalising and whitening cost the simulator: the wall time of `nowait_plus`, as ratios within one run."""

import statistics
import time
from typing import Any

import fedjax_ssp as fs
from fedjax_ssp.api import run
from fedjax_ssp.cache import Cache
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

IMAGES = {"data.source": "fashion_mnist"}
# Each with the updates to time.
MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "MLP 196-48-10": (IMAGES | {"data.pool": 2, "model.hidden": [48]}, 400),
    "MLP 784-200-200-10": (IMAGES, 100),
    "LeNet": (IMAGES | {"model.name": "lenet"}, 60),
}
SERVERS = {"plain": {"orthogonalise": 0}, "orthogonalised": {"whiten": 1}, "whitened too": {}}
TURNS = 3


def median_seconds(config: fs.Config) -> dict[str, float]:
    """The servers take turns, and the first turn compiles."""
    data, reuse = find_data(None, config), Cache(len(SERVERS))
    times: dict[str, list[float]] = {name: [] for name in SERVERS}
    for name in [*SERVERS] * (1 + TURNS):
        experiment = prepare(config.replace(method=SERVERS[name]), data, UserCode(), reuse)
        started = time.perf_counter()
        run(experiment, None)
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def main() -> None:
    set_up_jax()
    for model, (keys, updates) in MODELS.items():
        seconds = median_seconds(fs.load_config(None, keys | {"stop.updates": updates, "eval.every": 10**6}))
        ratios = ", ".join(f"{name} {each / seconds['plain']:.2f}" for name, each in seconds.items())
        print(f"{model}, {seconds['plain']:.1f} s: {ratios}", flush=True)


if __name__ == "__main__":
    main()
