"""Trains on a generated token file of many gigabytes, and reports the command's peak of resident memory."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VOCABULARY, PIECE = 4096, 2**22


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--folder", help="where the file is written; it should be on a disk")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        with (path := Path(folder, "tokens.bin")).open("wb") as file:
            piece = rng.integers(1, 4, PIECE, np.uint16).cumsum(dtype=np.uint16)  # each is one to three above the last
            while file.tell() < options.gigabytes * 1e9:
                ((piece + rng.integers(VOCABULARY, dtype=np.uint16)) % VOCABULARY).tofile(file)
        keys = {"data.source": path, "data.devices": 8, "model.name": "transformer", "method.name": "diloco"}
        keys |= {"local.steps": 20, "local.batch_size": 12, "stop.updates": 24, "eval.every": 1e9}
        flags = [str(word) for key, value in keys.items() for word in (f"--{key}", value)]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fedjax_ssp", "train", *flags, "--out", f"{folder}/run"], check=True)
        windows = json.loads(Path(folder, "run/summary.json").read_text())["examples"]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{windows:,} windows; {time.perf_counter() - started:.0f} s; a peak of {peak:.2f} GiB")


if __name__ == "__main__":
    main()
