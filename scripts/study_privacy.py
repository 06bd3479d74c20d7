"""Time and accuracy at equal epsilon for each device. Every entrant is tuned on the same grid, on validation data."""

import itertools
import statistics
from pathlib import Path
from typing import Any

import fedjax_ssp as fs
from fedjax_ssp import api
from fedjax_ssp.cache import Cache
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

CONFIG = Path(__file__).parents[1] / "configs/study/image.toml"
ENTRANTS: dict[str, dict[str, Any]] = {
    "nowait_plus": {"method.name": "nowait_plus"},
    "fedavg": {"method.name": "fedavg"},
    "fedbuff": {"method.name": "fedbuff"},
}
TARGETS = {1: 0.75, 3: 0.78, 8: 0.80}  # for each epsilon
RATES, STEPS = (0.25, 0.5, 1, 2, 4, 8), (150, 500)
TUNING_SEED, SEEDS = 1000, (0, 1, 2)
COMMON = {"privacy.level": "example", "local.batch_size": 64, "stop.time": 1e4, "stop.accuracy": None}
COMMON |= {"data.standardise": False}  # the means are secret


def main() -> None:
    set_up_jax()
    data, reuse = fs.load_data(fs.load_config(CONFIG)), Cache(size=100)

    def run(keys: dict[str, Any]) -> fs.Result:
        return api.run(prepare(fs.load_config(CONFIG, COMMON | keys), data, UserCode(), reuse), None)

    def accuracy_of(keys: dict[str, Any]) -> float:
        try:
            return run(keys).summary["accuracy"]
        except fs.RunError:  # it diverged
            return 0.0

    print("| Epsilon | Method | Rate | Steps | Accuracy | Seconds to the target | Seconds to the end |")
    for (epsilon, target), (label, own) in itertools.product(TARGETS.items(), ENTRANTS.items()):
        own = own | {"privacy.epsilon": epsilon}
        trials = [own | {"local.learning_rate": rate, "privacy.steps": steps} for rate in RATES for steps in STEPS]
        tuning = {"seed": TUNING_SEED, "eval.split": "validation", "eval.every": 1e4}
        best = max(trials, key=lambda keys: accuracy_of(keys | tuning))
        results = [run(best | {"seed": seed, "eval.every": 1}) for seed in SEEDS]
        reached = [
            next((row["time"] for row in one.metrics if row["accuracy"] >= target), float("inf")) for one in results
        ]
        accuracy, end = (statistics.median(one.summary[key] for one in results) for key in ("accuracy", "time"))
        cells = [epsilon, label, best["local.learning_rate"], best["privacy.steps"], f"{accuracy:.1%}"]
        print("|", " | ".join(map(str, [*cells, f"{statistics.median(reached):.0f}", f"{end:.0f}"])), "|", flush=True)


if __name__ == "__main__":
    main()
