"""Small runs that use only released names. `python runs.py ARCHIVE` writes them with whichever version is installed.

The archive gets each run `stopped` with work in flight, and the logs and model of the same run `continued`.
"""

import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

import fedjax_ssp as fs
from fedjax_ssp.cli import main

STOPPED, CONTINUED = 2.77, 6
KEYS = {
    "data.source": "rows.csv",
    "model.name": "linear",
    "local.steps": 3,
    "local.batch_size": 4,
    "method.buffer": 3,
    "fleet.spread": 8,
    "fleet.latency_seconds": 0.02,
    "fleet.download_mbps": 0.04,
    "fleet.upload_mbps": 0.02,
    "eval.every": 1,
}
RUNS = {
    "gated": {"model.name": "mlp", "model.hidden": [4], "model.frozen": ["Dense_0"], "fleet.jitter": 0.2},
    "buffered": {"method.name": "ca2fl", "fleet.concurrency": 4},
    "round": {"method.name": "scaffold", "method.server_optimizer": "adam"},
    "server_judge": {"method.judge": "server", "data.validation_share": 0.2, "method.drift_correction": True},
    "serial_bf16": {"method.name": "fedasync", "runtime.executor": "serial"},
}
# Release 846cdc4 wrote these, by `python runs.py ARCHIVE transforms`. Their arrays have been renamed since.
TRANSFORMS = {
    "plus": {"method.name": "nowait_plus", "method.clip": 1, "compression.download": "eden"},
    "top_k": {
        "method.name": "fedbuff",
        "compression.upload": "topk",
        "compression.keep": 0.3,
        "runtime.executor": "serial",
    },
    "secure": {"privacy.secure_sum": 3},
}
COMPARISON = """
[compare]
methods = ["ssp", "fedadam"]
trials = 2
target = 0.6
settings.fedadam.method = { name = "fedavg", server_optimizer = "adam" }
search.fedadam.local.learning_rate = { low = 0.05, high = 0.5 }
"""


def module(name):
    return nn.Dense(3, param_dtype=jnp.bfloat16) if name.endswith("bf16") else None


def train(name, stop):
    """In the working folder, which holds `rows.csv`."""
    config = fs.load_config(None, KEYS | (RUNS | TRANSFORMS)[name] | {"stop.time": stop})
    return fs.train(module(name), config=config, out=f"stopped/{name}")


def compare(stop):
    flags = [word for key, value in KEYS.items() for word in (f"--{key}", str(value))]
    return main(["compare", "compare.toml", *flags, "--seeds", "0", "--stop.time", str(stop), "--out", "stopped/both"])


def flat_params(model):
    return {path: np.asarray(leaf, float) for path, leaf in flatten_dict(model.params, sep="/").items()}


def write_inputs():
    rng = np.random.default_rng(0)
    device, y = np.repeat(np.arange(5), (9, 14, 6, 22, 11)), rng.integers(3, size=62)
    x = (rng.normal(size=(3, 3))[y] * 2 + rng.normal(size=(62, 3))).round(2)
    rows = (f"{b},{a},{c},site {at},{'xyz'[label]}\n" for (a, b, c), at, label in zip(x, device, y, strict=True))
    Path("rows.csv").write_text("b,a,c,device,label\n" + "".join(rows))
    Path("compare.toml").write_text(COMPARISON)


def write_archive(archive, names):
    write_inputs()
    for name in names:
        train(name, STOPPED)
    assert names is TRANSFORMS or compare(STOPPED) == 0
    shutil.copytree("stopped", "kept", ignore=shutil.ignore_patterns("figures", "report.html", ".lock"))
    for name in names:
        model = train(name, CONTINUED).model
        logs = shutil.ignore_patterns("figures", "report.html", ".lock", "checkpoints", "model", "config.toml")
        shutil.copytree(f"stopped/{name}", f"continued/{name}", ignore=logs)
        np.savez(f"continued/{name}/params.npz", **flat_params(model))
    if names is RUNS:
        assert compare(CONTINUED) == 0
        shutil.copy("stopped/both/comparison.csv", "continued")
    for config in Path("kept").rglob("config.toml"):
        config.write_text(config.read_text().replace(str(Path.cwd()), os.path.relpath(".", config.parent)))
    with tarfile.open(archive, "w:xz") as file:
        for name in ("rows.csv", "compare.toml", "kept", "continued"):
            file.add(name, name.replace("kept", "stopped"))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_archive(target, TRANSFORMS if sys.argv[2:] else RUNS)
