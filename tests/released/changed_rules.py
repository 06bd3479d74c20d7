"""Runs of format 2 under rules that have changed since. Release 846cdc4 wrote them.

With that release installed, `python -m tests.released.changed_rules ARCHIVE` writes them again; see `packing.py`.

The archive gets each run `stopped`, its model's answers then, and the parameters of the same run continued. It also
gets a served run, with the keys of its coordinator and its sites, and one site's privacy account.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fedjax_ssp as fs
from tests.released.packing import flat_params, pack, write_from_command_line

STOPPED, CONTINUED = 2.77, 5
KEYS = {"data.devices": 3, "model.name": "linear", "fleet.spread": 4, "fleet.upload_mbps": 0.02, "eval.every": 1}
IMAGES = {"data.source": "images.npz", "model.name": "resnet", "model.depth": 8, "model.width": 2}
RUNS = {
    "as_typed": {"data.source": "typed.tsv", "data.class_weights": "balanced", "model.name": "mlp", "model.hidden": 4},
    "counts": {"data.source": "counts.npz", "compression.upload": "eden"},
    "targets": {"data.source": "targets.npz", "data.standardise": True},
    "private": {"data.source": "counts.npz", "privacy.level": "example", "privacy.epsilon": 8},
    "frozen": IMAGES | {"model.norm": "batch", "model.frozen": ["BatchNorm_0"], "local.batch_size": 4},
}
SERVED = ["--model.name", "linear", "--method.name", "fedavg", "--keys", "keys", "--runtime.timeout", "20"]
SITES = ("east", "west")


def train(name, stop):
    return fs.train(config=fs.load_config(None, KEYS | RUNS[name] | {"stop.time": stop}), out=f"stopped/{name}")


def answers(name):
    model, source = fs.load_model(f"stopped/{name}"), RUNS[name]["data.source"]
    x = pd.read_csv(source, sep="\t", dtype=str).assign(dose="100") if name == "as_typed" else np.load(source)["x"]
    return model.probabilities(x) if model.classes else model.predict(x)


def serve(port, out, sites, *flags, invited=False):
    def start(*words):
        return subprocess.Popen([sys.executable, "-m", "fedjax_ssp", *words])

    where = ["--url", f"https://127.0.0.1:{port}"]
    parties = [start("serve", *SERVED, "--listen", f"127.0.0.1:{port}", "--out", out, *flags)]
    for name in sites:
        invitation = [f"{name}.invitation"] * invited
        parties.append(start("join", *invitation, "--keys", name, "--data", f"tables/{name}.csv", *where))
    try:
        return [party.wait(120) for party in parties]
    finally:
        for party in parties:
            party.kill()


def write_inputs():
    rng = np.random.default_rng(0)
    columns = {
        "patient_id": np.repeat(np.arange(30), 2),
        "weight": rng.choice(["70,5", "81,2", "64,0"], 60),
        "calories": rng.choice(["950", "1.200"], 60),
        "band": rng.choice(["18_25", "26_40"], 60),
        "saturation": rng.choice(["91%", "98%"], 60),
        "code": rng.choice(["0389", "389", "420"], 60),
        "genotype": rng.choice(["AA", "Aa", "aa", "XY"], 60),
        "dose": 50,
        "label": rng.choice(["died", "survived", "survived"], 60),
    }
    pd.DataFrame(columns).to_csv("typed.tsv", sep="\t", index=False)
    x = rng.integers(3, size=(60, 4), dtype=np.uint8)
    np.savez("counts.npz", x=x, y=1 + (x[:, 0] > 0))
    np.savez("targets.npz", x=x * 1.0, y=x[:, :2] * [1000.5, 0.5])
    np.savez("images.npz", x=rng.random((30, 4, 4, 1)), y=np.arange(30) % 2)
    Path("tables").mkdir()
    for name in SITES:
        a = rng.normal(size=60).round(2)
        rows = pd.DataFrame({"a": a, "ward": rng.choice(["Lung", "Heart"], 60), "label": np.where(a > 0.5, "a", "b")})
        rows.to_csv(f"tables/{name}.csv", index=False)


def write_archive(archive):
    write_inputs()
    for name in SITES:
        invite = ["invite", name, "--keys", "keys", "--url", "https://127.0.0.1:18443", "--out", f"{name}.invitation"]
        subprocess.run([sys.executable, "-m", "fedjax_ssp", *invite], check=True)
    private = ["--privacy.level", "example", "--privacy.epsilon", "8", "--data.ignore_columns", "ward"]
    assert not any(serve(18443, "private", SITES, *private, "--stop.updates", "4", invited=True))
    assert not any(serve(18443, "served", SITES, "--stop.updates", "4"))
    for name in RUNS:
        train(name, STOPPED)
    np.savez("answers.npz", **{name: answers(name) for name in RUNS})
    unneeded = shutil.ignore_patterns("figures", "report.html", ".*lock", "*.invitation", "model-until-*", "kept")
    shutil.copytree(".", "kept", ignore=unneeded)
    for name in RUNS:
        np.savez(f"kept/{name}.continued.npz", **flat_params(train(name, CONTINUED).model))
    assert not any(serve(18443, "served", SITES, "--stop.updates", "8"))
    np.savez("kept/served.continued.npz", **flat_params(fs.load_model("served")))
    pack("kept", archive)


if __name__ == "__main__":
    write_from_command_line(write_archive)
