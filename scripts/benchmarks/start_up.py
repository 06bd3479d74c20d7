"""Times the commands and the main public functions on a small input, each in a fresh process.

It leaves out the commands that run until they are stopped, and `fedscale`, which needs FedScale's files.
"""

import argparse
import os
import random
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from fedjax_ssp.cli.display import print_table

TABLE = "--data.source rows.csv --data.label_column ill"
SHORT = "--data.devices 4 --stop.updates 20"
TEXT = "--data.source text.txt --data.task next_token --model.name transformer --model.depth 1 --local.batch_size 2"
# In this order, since later ones read what earlier ones write.
COMMANDS = [
    "--help",
    "invite north --keys out/keys --url https://127.0.0.1:8443 --out out/north.inv",
    "revoke north --keys out/keys",
    "policy --keys out/site --forbid-column hiv",
    "approve --keys out/site --list",
    "audit --keys out/site",
    f"describe {TABLE} --out out/table",
    f"plan {TABLE} {SHORT}",
    f"measure {TABLE}",
    f"train {TABLE} {SHORT} --out out/run",
    f"compare {TABLE} {SHORT} --methods fedavg --seeds 0 --out out/all",
    "report out/run",
    "replay out/run",
    "predict out/run rows.csv",
    "evaluate out/run rows.csv",
    "export out/run --out out/model.onnx",
    "generate writer once --max-tokens 5",
]
PRELUDE = "import fedjax_ssp as fs; keys = {'data.source': 'rows.csv', 'data.label_column': 'ill'}; "
CALLS = [
    "fs.load_config(None, keys)",
    "fs.load_data(fs.load_config(None, keys))",
    "fs.describe(config=fs.load_config(None, keys))",
    "fs.train(config=fs.load_config(None, keys | {'data.devices': 4, 'stop.updates': 20}))",
    "fs.load_model('out/run')",
]


def command(line: str) -> list[str]:
    return ["-m", "fedjax_ssp", *line.split()]


def seconds(arguments: list[str], checkout: Path, folder: Path) -> tuple[float, float]:
    """Run Python in `folder`, and return its real time and its CPU time."""
    # As for a user, both Python's and JAX's compiled programs are cached.
    environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    cpu_before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{checkout}: {shlex.join(arguments)}\n{done.stderr}")
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before


def write_inputs(checkout: Path, folder: Path) -> None:
    draw = random.Random(0)
    rows = [f"{draw.randint(20, 80)},{draw.random():.2f},{draw.choice('fm')},{draw.choice('01')}\n" for _ in range(400)]
    folder.mkdir()
    (folder / "rows.csv").write_text("age,dose,sex,ill\n" + "".join(rows))
    (folder / "text.txt").write_text(" ".join(draw.choices(["once", "upon", "a", "time"], k=5000)))
    seconds(command(f"train {TEXT} --data.devices 2 --stop.updates 2 --out writer"), checkout, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout, to compare with")
    parser.add_argument("--turns", type=int, default=3, help="the median passes over the first, which fills the caches")
    options = parser.parse_args()
    checkouts = [Path(__file__).resolve().parents[2], *([options.other.resolve()] if options.other else [])]
    cases = {line.split()[0]: command(line) for line in COMMANDS}
    cases |= {call.partition("(")[0]: ["-c", PRELUDE + call] for call in CALLS}

    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        places = [(checkout, Path(scratch) / str(number)) for number, checkout in enumerate(checkouts)]
        for place in places:
            write_inputs(*place)
        for _ in range(options.turns):
            for _, folder in places:
                shutil.rmtree(folder / "out", ignore_errors=True)
                (folder / "out").mkdir()
            for name, arguments in cases.items():
                for place in places:
                    times[name, place].append(seconds(arguments, *place))

    rows = []
    for name in cases:
        figures = [statistics.median(part) for place in places for part in zip(*times[name, place], strict=True)]
        if options.other:
            figures += [figures[0] / figures[2], figures[1] / figures[3]]
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    compared = ["Other (s)", "Other's CPU (s)", "Ratio", "CPU ratio"] if options.other else []
    print_table(["", "Real (s)", "CPU (s)", *compared], rows)


if __name__ == "__main__":
    main()
