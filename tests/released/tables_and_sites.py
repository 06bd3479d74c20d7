"""Models of tables, and sites' folders, in format 3. Release 74f7adc wrote them.

With that release installed, `python -m tests.released.tables_and_sites ARCHIVE` writes them again; see `packing.py`.

The archive holds:

- `stopped/NAME` for each of `RUNS`, its model's probabilities, and the parameters of the same run continued;
- the run `served`, likewise, with the keys of its coordinator in `keys`;
- the keys of the sites `east` and `west`. East has a policy, an audit log, a privacy account, and a decision on
  each of `STUDIES`.

All its private keys were made for this archive, and protect nothing.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat

import fedjax_ssp as fs
from tests.released.packing import flat_params, pack, write_from_command_line

STOPPED, CONTINUED = 4, 8  # updates
TRAINING = {"model.name": "linear", "method.name": "fedavg"}
NEWTON = {"method.name": "newton"}
RUNS = {
    "spss": TRAINING | {"data.source": "labelled.sav", "data.devices": 2},
    "categorical": TRAINING | {"data.devices": 2},
    "newton": NEWTON | {"data.source": "plain.csv"},
    "newton_spss": NEWTON | {"data.source": "labelled.sav"},
    "newton_categorical": NEWTON,
}
SITES = ("east", "west")
SERVED = TRAINING | {"runtime.timeout": 20}
ONLY_EAST = {"runtime.sites": "east"}
PRIVATE = SERVED | {"privacy.level": "example", "privacy.epsilon": 8, "data.features": "age", "stop.updates": STOPPED}
# Each with its command, its keys, and east's decision. `evaluate` is of the model in stopped/newton.
STUDIES = {
    "describe": (["describe"], {}, "approved"),
    "newton": (["serve"], NEWTON, "refused"),
    "train": (["serve"], PRIVATE, "approved"),
    "evaluate": (["evaluate", "stopped/newton"], {}, "refused"),
}
EASTS_POLICY = "--forbid-column hiv --rename years=age --recode smoking ex=former --convert dose=1000"
URL = "https://127.0.0.1:18443"
# The certificates hold from ten years before the archive was written, and are not due for renewal for ninety after.
LONG_LIVED = """
import datetime, sys
from fedjax_ssp.cli import main
from fedjax_ssp.net.trust import certificates
certificates._CLOCK_SKEW, certificates._VALID = datetime.timedelta(days=3650), datetime.timedelta(days=73000)
sys.exit(main(sys.argv[1:]))
"""


def categorical_frame():
    """Its levels are not in the order of the alphabet."""
    frame = pd.read_csv("plain.csv")
    return frame.assign(
        smoking=pd.Categorical(frame.smoking, ["never", "former", "current"], ordered=True),
        label=pd.Categorical(frame.label, ["well", "ill"]),
    )


def train(name, updates):
    keys = RUNS[name]
    if keys["method.name"] != "newton":
        keys = keys | {"stop.updates": updates}
    data = None if "data.source" in keys else fs.from_frame(categorical_frame())
    return fs.train(data=data, config=fs.load_config(None, keys), out=f"stopped/{name}")


def predict(folder, table):
    """Return what `predict --probabilities` prints."""
    return pd.read_csv(start("predict", folder, table, "--probabilities", stdout=subprocess.PIPE).stdout)


def patients(rng, rows):
    age = rng.normal(60, 10, rows).round()
    smoking = rng.choice(["never", "former", "current"], rows, p=[0.3, 0.5, 0.2])
    pain = rng.integers(0, 4, rows)
    risk = (age - 60) / 10 + (smoking == "current") + (pain - 2) / 2
    label = np.where(risk > rng.logistic(size=rows), "ill", "well")
    dose = np.where(np.arange(rows) < 3, np.nan, rng.integers(1, 40, rows) * 125)
    return pd.DataFrame({"age": age, "smoking": smoking, "pain": pain, "dose": dose, "label": label})


def write_inputs():
    rng = np.random.default_rng(0)
    frame = patients(rng, 150)
    frame.to_csv("plain.csv", index=False)
    labels = {"smoking": {1: "never", 2: "former", 3: "current"}, "label": {0: "well", 1: "ill"}}
    coded = frame.assign(
        **{column: frame[column].map({text: code for code, text in labels[column].items()}) for column in labels}
    )
    labels["pain"] = {0: "none", 1: "mild", 3: "worst"}  # a partly labelled column
    pyreadstat.write_sav(coded, "labelled.sav", variable_value_labels=labels)
    Path("tables").mkdir()
    patients(rng, 100).to_csv("tables/west.csv", index=False)
    east = patients(rng, 100).rename(columns={"age": "years"}).replace("former", "ex")
    east.assign(dose=east.dose / 1000, hiv=rng.integers(2, size=100)).to_csv("tables/east.csv", index=False)


def start(*words, **options):
    return subprocess.Popen([sys.executable, "-c", LONG_LIVED, *map(str, words)], **options)


def run(*words):
    assert start(*words).wait(300) == 0


def coordinate(command, keys, out):
    flags = [word for key, value in keys.items() for word in (f"--{key}", value)]
    return start(*command, *flags, "--keys", "keys", "--listen", URL.removeprefix("https://"), "--out", out)


def join(name, *flags):
    return start("join", f"{name}.invitation", "--keys", name, "--data", f"tables/{name}.csv", *flags)


def serve(updates):
    parties = [coordinate(["serve"], SERVED | {"stop.updates": updates}, "served"), *map(join, SITES)]
    assert not any(party.wait(300) for party in parties)


def waiting_study():
    for _ in range(300):
        for path in Path("east/studies").glob("*/study.json"):
            if json.loads(path.read_text())["state"] == "waiting":
                return path.parent.name
        time.sleep(1)
    raise TimeoutError


def decide_on_studies():
    east = join("east", "--stay", "--classes", "ill", "well")
    try:
        for kind, (command, keys, decision) in STUDIES.items():
            asking = coordinate(command, keys | ONLY_EAST, f"scratch/{kind}")
            refusal = ["--refuse"] if decision == "refused" else []
            run("approve", waiting_study(), "--keys", "east", *refusal)
            assert asking.wait(300) == (2 if refusal else 0)
    finally:
        east.terminate()
        east.wait()


def write_archive(archive):
    write_inputs()
    Path("expected").mkdir()
    for name in RUNS:
        model = train(name, STOPPED).model
        if "data.source" in RUNS[name]:
            predict(f"stopped/{name}", RUNS[name]["data.source"]).to_csv(f"expected/{name}.csv", index=False)
        else:
            np.save(f"expected/{name}.npy", model.probabilities(categorical_frame()))
    for name in SITES:
        run("invite", name, "--keys", "keys", "--url", URL, "--out", f"{name}.invitation")
    run("policy", "--keys", "east", *EASTS_POLICY.split())
    decide_on_studies()
    serve(STOPPED)
    for folder, table in (("served", "west"), ("east", "east")):
        predict(folder, f"tables/{table}.csv").to_csv(f"expected/{folder}.csv", index=False)
    unneeded = shutil.ignore_patterns("figures", "report.html", ".*lock", "*.invitation", "model-until-*", "scratch")
    shutil.copytree(".", "../kept", symlinks=True, ignore=unneeded)
    for name in RUNS:
        np.savez(f"../kept/expected/{name}.continued.npz", **flat_params(train(name, CONTINUED).model))
    serve(CONTINUED)
    np.savez("../kept/expected/served.continued.npz", **flat_params(fs.load_model("served")))
    pack("../kept", archive)


if __name__ == "__main__":
    write_from_command_line(write_archive)
