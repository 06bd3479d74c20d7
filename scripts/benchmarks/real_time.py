"""Four unequal devices on Ray and the real clock, against the simulator's prediction from the measured fleet."""

import statistics
import tempfile
from pathlib import Path

import fedjax_ssp as fs
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.display import print_table

CONFIG = Path(__file__).parents[2] / "configs/four_devices.toml"
SEEDS = (0, 1, 2)


def seconds_to_target(method: str, seed: int) -> tuple[float, float]:
    """Real, and predicted."""
    keys = {"method.name": method, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        real = fs.train(config=fs.load_config(CONFIG, keys), out=folder)
        measured = {"runtime.engine": "simulator", "fleet.table": f"{folder}/measured_fleet.csv"}
        predicted = fs.train(config=fs.load_config(CONFIG, keys | measured))
    if {real.summary["stopped_by"], predicted.summary["stopped_by"]} != {"accuracy"}:
        raise SystemExit(f"{method}, seed {seed}: the target was not reached")
    return real.summary["time"], predicted.summary["time"]


def main() -> None:
    set_up_jax()
    times = {(method, seed): seconds_to_target(method, seed) for seed in SEEDS for method in ("ssp", "nowait_ssp")}
    rows = [
        [method, str(seed), f"{real:.1f}", f"{predicted:.1f}", f"{predicted / real - 1:+.0%}"]
        for (method, seed), (real, predicted) in sorted(times.items())
    ]
    print_table(["Method", "Seed", "Real (s)", "Predicted (s)", "Error"], rows)
    ratio = statistics.median(times["nowait_ssp", seed][0] / times["ssp", seed][0] for seed in SEEDS)
    print(f"nowait_ssp takes {ratio:.2f} of ssp's real time (median over the seeds).")


if __name__ == "__main__":
    main()
