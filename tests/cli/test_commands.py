import csv
import json
import subprocess
import sys

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.cli.arguments import parse
from fedjax_ssp.storage.tensorboard import TensorBoardWriter
from tests.helpers import BASE, BLOBS, ROOT, assert_same_run, flags, write


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("blobs.npz", **BLOBS)


SMALL = ["--data.source", "blobs.npz", *flags(BASE)]


@pytest.mark.slow
@pytest.mark.usefixtures("one_accelerator")
def test_with_no_arguments_it_learns_the_digits(tmp_path, capsys):
    assert main(["train"]) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    summary, printed = json.loads((folder / "summary.json").read_text()), capsys.readouterr()
    assert summary["accuracy"] >= 0.94 and summary["examples"] == 1797 and "100%" in printed.err
    assert all(word in printed.out for word in ("Accuracy", "Virtual time", "Utilisation", "Replacements kept"))
    assert {"config.toml", "metrics.csv", "events.jsonl", "checkpoints", "model", "report.html"} < {
        path.name for path in folder.iterdir()
    }


@pytest.mark.slow
def test_the_saved_config_repeats_the_run(tmp_path):
    assert main(["train", *SMALL, "--out", "first"]) == main(["train", "first/config.toml", "--out", "second"]) == 0
    assert_same_run(tmp_path / "first", tmp_path / "second")
    with (tmp_path / "first/metrics.csv").open() as file:
        assert [float(row["time"]) for row in csv.DictReader(file)] == [0, 1, 2, 3, 4, 5]


def test_flags_win_and_paths_start_from_the_files_folder(tmp_path):
    (tmp_path / "deep").mkdir()
    write(tmp_path / "deep/a.toml", '\ufeffseed = 3\r\n[data]\r\nsource = "x.csv"\r\n[local]\r\nsteps = 9\r\n')
    words = (
        "--seed 4 --local.epochs 2 --model.hidden 5 6 --method.drift_correction --local.optimizer_options momentum=0.9"
    )
    config = parse(["train", "deep/a.toml", *words.split()]).config
    assert (config.seed, config.data.source) == (4, str(tmp_path / "deep/x.csv"))
    assert (config.local.steps, config.local.epochs, config.local.optimizer_options) == (None, 2, {"momentum": 0.9})
    assert config.model.hidden == [5, 6] and config.method.drift_correction


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--method.treshold 2", "Did you mean --method.threshold"),
        ("typo.toml", "Did you mean method.threshold"),
        ("broken.toml", "broken.toml: not valid TOML"),
        ("absent.toml", "absent.toml"),
        ("--method.threshold 0", "method.threshold"),
        ("--method.name fedavgg", "Did you mean fedavg"),
        ("--local.learning_rate nan", "local.learning_rate"),
        ("--local.optimizer adamm", "local.optimizer"),
        ("--local.optimizer_options speed=3", "local.optimizer_options"),
        ("--local.schedule cosine", "local.schedule"),
        ("--local.steps 2 --local.epochs 2", "not both"),
        ("--model.name no.such:model", "model.name"),
        ("--model.name char_transformer --data.source blobs.npz", "needs text"),
        ("--data.devices 2000000", "data.devices"),
        ("--data.devices 7 --data.source blobs.npz", "names 5 devices"),
        ("--fleet.concurrency 5 --fleet.turn 2", "fleet.turn"),
        ("--stop.accuracy 95", "stop.accuracy"),
        ("--data.source absent.csv", "absent.csv does not exist"),
        ("--data.source ~nosuchuser/x.csv", "data.source: cannot use the path"),
        ("--data.source https://example.org/x.csv", "is a URL"),
        ("deep.toml", "nested"),
        ("huge.toml", "huge.toml: not valid TOML"),
        (f"--local.optimizer_options momentum={10**400}", "below 2^63"),
        (f"--seed {10**400}", "seed"),
        ("--fleet.latency_seconds 1e300", "fleet.latency_seconds"),
        ("--fleet.upload_mbps 1e-300", "fleet.upload_mbps"),
        ("--local.steps 1000000000", "local.steps"),
        ("--method.buffer 1000000000", "method.buffer"),
        ("--data.source blobs.npz --model.hidden 1000000 1000000", "of this machine's memory"),
        ("--data.source blobs.npz --model.name linear --eval.every 1e-9", "eval.every"),
        ("--data.source blobs.npz --model.name linear --fleet.slowest_step_seconds 1e-9 --stop.time 60", "jobs fit"),
    ],
)
def test_bad_input_exits_with_2_names_the_key_and_writes_nothing(words, message, tmp_path, capsys):
    write(tmp_path / "typo.toml", "[method]\ntreshold = 2\n")
    write(tmp_path / "broken.toml", "[method\n")
    write(tmp_path / "deep.toml", "[model]\noptions.a = " + "[" * 5000 + "]" * 5000)
    write(tmp_path / "huge.toml", "seed = " + "9" * 5000)
    assert main(["train", *words.split(), "--out", "run"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_control_codes_from_a_file_do_not_reach_the_terminal(tmp_path, capsys):
    assert main(["train", "--data.source", write(tmp_path / "a.csv", "\x1b]0;owned\x07a,b\n1,2\n")]) == 2
    said = capsys.readouterr().err
    assert r"\x1b]0;owned\x07a" in said and "\x1b]" not in said


@pytest.mark.slow
def test_a_fleet_that_never_returns_is_saved_and_exits_with_1(tmp_path, capsys):
    write(tmp_path / "online.csv", "device,online_from,online_until\n" + "".join(f"{at},0,2\n" for at in range(5)))
    assert main(["train", *SMALL, "--fleet.availability", "online.csv", "--out", "run"]) == 1
    assert "no device will ever be online" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/summary.json").read_text())["time"] == 2


def test_plan_foretells_the_run(tmp_path, capsys):
    assert main(["plan", *SMALL, "--thresholds", "3"]) == 0
    planned = next(line.split() for line in capsys.readouterr().out.splitlines() if "nowait_ssp" in line)
    main(["train", *SMALL, "--method.threshold", "3", "--out", "run"])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert planned[1:6] == [
        "3",
        "5",
        str(summary["updates"]),
        str(summary["extra_steps"]),
        f"{summary['utilisation']:.1%}",
    ]


@pytest.mark.slow
def test_predict_takes_raw_features_in_any_order_and_answers_with_the_users_labels(tmp_path, capsys):
    rows = "".join(f"{1e6 + at},{at % 3},{'=1+1' if at < 20 else '007'}\n" for at in range(40))
    write(tmp_path / "a.csv", "mass,noise,label\n" + rows)
    write(tmp_path / "new.csv", "Noise;Mass\n0;1000038,5\n1;1000001\n")
    assert main(["train", *flags(BASE), "--data.source", "a.csv", "--data.devices", "2", "--out", "run"]) == 0
    capsys.readouterr()
    assert main(["predict", "run", "new.csv"]) == 0
    assert capsys.readouterr().out.split() == ["prediction", "007", "'=1+1"]
    assert main(["predict", "run", "blobs.npz"]) == 2 and "shape" in capsys.readouterr().err


@pytest.mark.slow
def test_a_module_beside_the_config_is_found_again_and_a_table_needs_its_header(tmp_path, monkeypatch, capsys):
    (tmp_path / "trial").mkdir()
    write(tmp_path / "trial/beside.py", "import flax.linen as nn\ndef make(outputs): return nn.Dense(outputs)")
    write(tmp_path / "trial/a.toml", "")
    path_before = list(sys.path)
    assert main(["train", "trial/a.toml", *SMALL, "--model.name", "beside:make", "--out", "run"]) == 0
    monkeypatch.setattr(sys, "path", path_before)
    del sys.modules["beside"]
    np.savetxt("rows.csv", BLOBS["x"], delimiter=",")
    assert main(["predict", "run", "blobs.npz"]) == 0
    assert main(["predict", "run", "rows.csv"]) == 2 and "put a header line" in capsys.readouterr().err


def test_an_unknown_key_from_python_suggests_the_nearest():
    with pytest.raises(fs.InputError, match=r"Did you mean method\.threshold"):
        fs.Config(method={"treshold": 3})


@pytest.mark.slow
def test_measure_prints_a_step_time(capsys):
    assert main(["measure", *SMALL]) == 0
    assert float(capsys.readouterr().out.split()[2]) > 0


def test_tensorboard_gets_the_metrics(tmp_path):
    pytest.importorskip("tensorboardX")
    assert main(["train", *SMALL, "--eval.tensorboard", "--out", "run"]) == 0
    assert sum(path.read_bytes().count(b"accuracy") for path in (tmp_path / "run/tensorboard").iterdir()) == 6
    board = TensorBoardWriter(tmp_path / "killed", 0)
    board.show({"updates": 1, "accuracy": 0.5})
    assert b"accuracy" in next((tmp_path / "killed").iterdir()).read_bytes()  # before it is closed
    board.close()


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.toml")), ids=lambda path: path.name)
def test_a_shipped_config_is_valid(path):
    assert fs.load_config(path) != fs.Config()


def test_importing_the_library_starts_nothing_and_loads_nothing_heavy():
    heavy = "{'tensorflow', 'torch', 'ray', 'matplotlib', 'pandas'}"
    script = "import sys, jax; from fedjax_ssp import *; jax.config.update('jax_num_cpu_devices', 3)"
    script += f"; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "set()"
