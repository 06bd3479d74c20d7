"""Tunes and compares every method in each scenario, then prints the tables of docs/study.md. Run it again to go on."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fedjax_ssp as fs
from fedjax_ssp.cli.accelerators import set_up_jax
from fedjax_ssp.cli.display import progress_bar
from fedjax_ssp.config import read_toml
from fedjax_ssp.report.formatting import number
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.studies.comparison import compare
from fedjax_ssp.studies.standings import MANIFEST, Standings, median_and_range

CONFIGS = Path(__file__).parents[1] / "configs/study"
SEEDS = (0, 1, 2, 3, 4)
TARGETS = {"iid": 0.83, "dirichlet": 0.79, "by_speed": 0.76}
# The slowest job takes 1 s at the default five steps.
TRANSFER_SECONDS = {"fast": 0.02, "slow": 0.25}
MODEL_MEGABITS = 39_784 * 8 / 1e6


def scenarios() -> dict[str, fs.Config]:
    def scenario(task: str, keys: dict[str, Any]) -> fs.Config:
        return fs.load_config(CONFIGS / "methods.toml", read_toml(CONFIGS / task) | keys)

    found = {}
    for partition, target in TARGETS.items():
        for links, seconds in TRANSFER_SECONDS.items():
            mbps = MODEL_MEGABITS / seconds
            keys = {"data.partition": partition, "stop.accuracy": target}
            found[f"{partition}-{links}"] = scenario(
                "fashion.toml", keys | {"fleet.download_mbps": mbps, "fleet.upload_mbps": mbps}
            )
    return found | {"shakespeare": scenario("shakespeare.toml", {})}


def print_markdown(results: dict[str, Standings], figure: str, show: Callable[[float], str]) -> None:
    print(f"\n| {figure} | {' | '.join(results)} |\n|{'---|' * (len(results) + 1)}")
    for label in next(iter(results.values())).labels:
        cells = (median_and_range(standings.values(label, figure), show) for standings in results.values())
        print(f"| `{label}` | {' | '.join(cells)} |")


def main() -> None:
    parser, configs = argparse.ArgumentParser(description=__doc__), scenarios()
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--scenarios", nargs="*", choices=configs, default=list(configs), help="none: only print")
    options = parser.parse_args()
    set_up_jax()
    for name in options.scenarios:
        with progress_bar(name) as progress:
            compare(configs[name], None, UserCode(), None, SEEDS, options.out / name, progress)
    results = {name: Standings.read(options.out / name) for name in configs if (options.out / name / MANIFEST).exists()}
    if results:
        print_markdown(results, "time_to_target", number)
        print_markdown(results, "bytes_to_target", lambda count: number(count / 1e6))


if __name__ == "__main__":
    try:
        main()
    except fs.InputError as error:
        raise SystemExit(f"error: {error}") from None
