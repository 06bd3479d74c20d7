"""Races nowait_plus against both DiLoCos on a text, to the loss that lockstep diloco ends at.

Each entrant gets the same number of trials, on validation data and a seed of their own. Results are kept in the
folder, so a study that is stopped goes on.
"""

import argparse
import contextlib
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fedjax_ssp as fs
from fedjax_ssp import api
from fedjax_ssp.cache import Cache
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.display import print_table
from fedjax_ssp.setup.experiment import prepare
from fedjax_ssp.setup.user_code import UserCode

Keys = dict[str, Any]
CONFIG = Path(__file__).parents[1] / "configs/diloco.toml"
TRIALS, TUNING_SEED, SEEDS = 9, 1000, (0, 1, 2)
# Each key's ladder. A search starts from an entrant's own values, and climbs one key at a time.
LADDERS: dict[str, list[Any]] = {
    "method.server_momentum": [0.0, 0.3, 0.5, 0.7, 0.8, 0.9],
    "local.learning_rate": [0.000625, 0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04],
    "local.steps": [3, 6, 12, 25, 50, 100, 200],
    "method.server_learning_rate": [0.35, 0.5, 0.7, 1.0, 1.4, 2.0],
}
COMMON = {"local.learning_rate": 0.0025, "local.steps": 25, "method.steer": False}  # the search chooses the rate
NESTEROV = {"method.server_momentum": 0.7, "method.server_learning_rate": 1.0}
EDEN = {"compression.upload": "eden", "compression.download": "eden"}
ENTRANTS: dict[str, Keys] = {
    "diloco": {"method.name": "diloco", **NESTEROV},
    "async_diloco": {"method.name": "async_diloco", "method.server_momentum": 0.5, "method.server_learning_rate": 0.7},
    "nowait_plus": {"method.name": "nowait_plus", "method.server_momentum": 0.5, "method.server_learning_rate": 1.0},
    "diloco, orthogonalised": {"method.name": "diloco", "method.orthogonalise": 1.5, **NESTEROV},
}


class Runs:
    def __init__(self, text: str, folder: Path) -> None:
        self._text, self._path, self._reuse = text, folder / "runs.json", Cache(size=16)
        self._saved = json.loads(self._path.read_text()) if self._path.exists() else {}
        self._data = fs.load_data(fs.load_config(CONFIG, {"data.source": text}))
        folder.mkdir(parents=True, exist_ok=True)

    def metrics(self, keys: Keys) -> list[Keys]:
        if (name := json.dumps(keys, sort_keys=True)) not in self._saved:
            config = fs.load_config(CONFIG, {"data.source": self._text} | keys)
            experiment, rows = prepare(config, self._data, UserCode(), self._reuse), list[Keys]()
            with contextlib.suppress(fs.RunError):  # the rows of a run that diverges are a result too
                api.run(experiment, None, api.Watchers(callback=rows.append))
            self._saved[name] = rows
            self._path.write_text(json.dumps(self._saved))
        return self._saved[name]


def reached(metrics: list[Keys], loss: float, column: str) -> float:
    """The column's value where the loss first falls so low, between two evaluations."""
    at = next((at for at, row in enumerate(metrics) if row["loss"] <= loss), None)
    if at is None:
        return math.inf
    rows = metrics[at], metrics[at - 1]
    values = [row["bytes_up"] + row["bytes_down"] if column == "bytes" else row[column] for row in rows]
    return float(np.interp(loss, [row["loss"] for row in rows], values))


def tuned(keys: Keys, cost: Callable[[Keys], Any]) -> Keys:
    best, tried = COMMON | keys, [COMMON | keys]
    while True:
        before = len(tried)
        for key, ladder in LADDERS.items():
            for direction in (1, -1):
                while 0 <= (rung := ladder.index(best[key]) + direction) < len(ladder) and len(tried) < TRIALS:
                    if (trial := best | {key: ladder[rung]}) in tried:
                        break
                    tried.append(trial)
                    if cost(trial) >= cost(best):
                        break
                    best = trial
        if len(tried) == before:
            return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--out", type=Path, default=Path("runs/diloco"))
    options = parser.parse_args()
    set_up_jax()
    runs = Runs(options.text, options.out)
    tuning: Keys = {"seed": TUNING_SEED, "eval.split": "validation", "data.validation_share": 0.02}

    chosen = {"diloco": tuned(ENTRANTS["diloco"], lambda keys: runs.metrics(keys | tuning)[-1]["loss"])}
    goal = runs.metrics(chosen["diloco"] | tuning)[-1]["loss"]

    def cost(keys: Keys) -> tuple[float, float]:
        metrics = runs.metrics(keys | tuning | {"stop.loss": goal})
        return reached(metrics, goal, "time"), metrics[-1]["loss"]

    chosen |= {name: tuned(keys, cost) for name, keys in ENTRANTS.items() if name != "diloco"}
    chosen |= {f"{name}, compressed": keys | EDEN for name, keys in chosen.items() if "," not in name}
    targets = {seed: runs.metrics(chosen["diloco"] | {"seed": seed})[-1]["loss"] for seed in SEEDS}
    print("diloco ends at", ", ".join(f"{loss:.3f}" for loss in targets.values()))

    table = []
    for name, keys in chosen.items():
        stops: dict[int, Keys] = {seed: {} if name == "diloco" else {"stop.loss": targets[seed]} for seed in SEEDS}
        curves = {seed: runs.metrics(keys | {"seed": seed} | stops[seed]) for seed in SEEDS}
        times, sizes = ([reached(curves[seed], targets[seed], one) for seed in SEEDS] for one in ("time", "bytes"))
        spread = f"{statistics.median(times):.0f} ({min(times):.0f} to {max(times):.0f})"
        table.append([name, spread, f"{statistics.median(sizes) / 1e6:.1f}", *(str(keys[key]) for key in LADDERS)])
    print_table(["", "Seconds", "MB", "Momentum", "Rate", "Steps", "Server rate"], table)


if __name__ == "__main__":
    main()
