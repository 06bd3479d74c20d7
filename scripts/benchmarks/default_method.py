"""What the default method costs the simulator: the wall time of a local step, as a multiple of `fedavg`'s."""

import argparse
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

STEPS_A_JOB = 5
IMAGES = {"data.source": "fashion_mnist", "local.steps": STEPS_A_JOB, "eval.every": 10**6, "eval.keep": "last"}
# Each with the default method's updates to time.
MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "small": ({"data.pool": 2, "model.hidden": [48]}, 1000),
    "large": ({}, 200),
    "lenet": ({"model.name": "lenet"}, 40),
}
METHODS = {
    "default": {},
    "whiten = 1": {"whiten": 1},
    "orthogonalise = 0": {"orthogonalise": 0},
    "steer = false": {"steer": False},
    "quorum = 1": {"quorum": 1},
    "fedavg": {"name": "fedavg"},
}
TURNS = 3


def measure(config: fs.Config) -> dict[str, tuple[float, float]]:
    """Return each method's median seconds for a step, and its accuracy. They take turns, and the first compiles."""
    data, reuse = find_data(None, config), Cache(len(METHODS))
    times: dict[str, list[float]] = {name: [] for name in METHODS}
    accuracy, steps = {}, 0
    for name in [*METHODS] * (1 + TURNS):
        # fedavg takes no extra steps, so it gets more updates. Scoring then weighs equally on all.
        stop = {"updates": steps // STEPS_A_JOB} if name == "fedavg" else {}
        experiment = prepare(config.replace(method=METHODS[name], stop=stop), data, UserCode(), reuse)
        started = time.perf_counter()
        last = run(experiment, None).metrics[-1]
        times[name].append((time.perf_counter() - started) / last["steps"])
        accuracy[name], steps = last["accuracy"], last["steps"]
    return {name: (statistics.median(each[1:]), accuracy[name]) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    set_up_jax()
    for model in parser.parse_args().models:
        keys, updates = MODELS[model]
        found = measure(fs.load_config(None, IMAGES | keys | {"stop.updates": updates}))
        for name, (seconds, accuracy) in found.items():
            ratio = seconds / found["fedavg"][0]
            print(f"{model}, {name}: {1e3 * seconds:.3f} ms a step, {ratio:.2f} times; accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
