"""Slips that would otherwise go unnoticed, or get misleading advice."""

import re
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from tests.helpers import BLOBS, DATA, write

SMALL = ["--data.source", "blobs.npz", "--model.name", "linear", "--stop.time", "2"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("blobs.npz", **BLOBS)
    write(tmp_path / "fleet.csv", "device,step_seconds\n" + "".join(f"{device},0.1\n" for device in range(5)))


def test_keys_with_no_effect_are_refused_together(capsys):
    keys = "--method.name fedavg --method.server_momentum 0.9 --method.deadline 9 --data.partition labels"
    assert main(["train", *SMALL, *keys.split(), "--fleet.table", "fleet.csv", "--fleet.upload_mbps", "1"]) == 2
    named = re.findall(r"(\S+): would have no effect", capsys.readouterr().err)
    assert named == ["data.partition", "fleet.upload_mbps", "method.server_momentum"]


@pytest.mark.slow
def test_the_config_of_a_run_from_python_says_what_it_lacks(capsys):
    fs.train(nn.Dense(3), DATA, fs.Config(stop={"time": 1}), out="run")
    assert main(["plan", "run/config.toml", *SMALL]) == 0
    assert "given these from Python: data, model." in capsys.readouterr().err


@pytest.mark.slow
def test_a_saved_config_keeps_every_device_of_a_larger_fleet_at_work():
    assert main(["train", *SMALL, "--out", "run"]) == 0
    assert fs.load_config("run/config.toml", {"data.devices": 100}).fleet.concurrency is None


@pytest.mark.slow
def test_other_data_is_named_before_the_keys_that_follow_from_it(capsys):
    assert main(["train", *SMALL, "--out", "run"]) == 0
    assert main(["train", *SMALL[2:], "--out", "run"]) == 2
    assert "other settings: data.source differs" in capsys.readouterr().err


@pytest.mark.slow
def test_reports_say_why_runs_stopped(capsys):
    write(Path("online.csv"), "device,online_from,online_until\n" + "".join(f"{device},0,1.5\n" for device in range(5)))
    leaving = [*SMALL, "--fleet.availability", "online.csv"]
    assert main(["train", *leaving, "--out", "run"]) == 1
    assert main(["compare", *leaving, "--methods", "asp", "--seeds", "0", "--out", "both"]) == 0
    for folder in ("run", "both"):
        assert "every device leaving for good" in Path(folder, "report.html").read_text(encoding="utf-8")


def test_arrays_may_have_capitals_and_unused_ones_are_named(capsys):
    arrays = {"X": BLOBS["x"], "Y": BLOBS["y"], "X_test": BLOBS["x_test"], "y_test": BLOBS["y_test"]}
    np.savez("mine.npz", **arrays, notes=[1])
    assert main(["plan", "--data.source", "mine.npz", "--stop.time", "1", "--model.name", "linear"]) == 0
    assert "the array notes is not used" in capsys.readouterr().err
    np.testing.assert_array_equal(fs.load_data(fs.Config(data={"source": "mine.npz"})).test.x, BLOBS["x_test"])
    np.savez("mine.npz", **arrays, devices=BLOBS["device"])
    assert main(["plan", "--data.source", "mine.npz"]) == 2 and "Did you mean device?" in capsys.readouterr().err


def test_many_whole_numbers_as_labels_need_a_task(capsys):
    write(Path("ages.csv"), "height,label\n" + "".join(f"{row},{row % 60}\n" for row in range(200)))
    assert main(["plan", "--data.source", "ages.csv"]) == 2
    assert "60 different labels among 200 examples. Set data.task" in capsys.readouterr().err


def test_one_hot_labels_are_refused(capsys):
    np.savez("blobs.npz", x=BLOBS["x"], y=np.eye(3)[BLOBS["y"]])
    assert main(["plan", *SMALL]) == 2
    assert "y looks one-hot" in capsys.readouterr().err


def test_plan_says_where_it_does_not_follow_the_stop(capsys):
    write(Path("online.csv"), "device,online_from,online_until\n" + "".join(f"{device},0,1.5\n" for device in range(5)))
    assert main(["plan", *SMALL, "--thresholds", "2"]) == 0
    assert not capsys.readouterr().err
    assert (
        main(["plan", *SMALL, "--thresholds", "2", "--fleet.availability", "online.csv", "--stop.accuracy", "1"]) == 0
    )
    said = capsys.readouterr().err
    assert "ignore stop.accuracy" in said and "2 of the 2 rows end early" in said


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("compare --seed 7", "--seeds"),
        ("train --steps 3", "Did you mean --local.steps?"),
        ("train --local.seed 3", "Did you mean --seed?"),
        ("train --data.source fleet.csv", "data.label_column"),
    ],
)
def test_advice_points_the_right_way(arguments, advice, capsys):
    assert main(arguments.split()) == 2
    assert advice in capsys.readouterr().err


def test_one_hidden_width_needs_no_list():
    assert fs.Config(model={"hidden": 32}).model.hidden == [32]
